"""A model's parameters as the tensors of a file: one for each layer, with the outputs first."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from bamsprod_optax import PackedArray
from bamsprod_optax.lm._config import Config
from bamsprod_optax.lm._llama import Llama, outline
from bamsprod_optax.nnx import pack_weights


class Name(NamedTuple):
    """Of a tensor, before `.weight`. A block's has a place for its number."""

    transformers: str
    gguf: str


NAMES = {
    "embed": Name("model.embed_tokens", "token_embd"),
    "attention_norm": Name("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
    "query": Name("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "key": Name("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "value": Name("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "out": Name("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "mlp_norm": Name("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    "gate": Name("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": Name("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "down": Name("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
    "norm": Name("model.norm", "output_norm"),
    "head": Name("lm_head", "output"),
}


class Tensor(NamedTuple):
    part: str  # a key of `NAMES`
    name: Name
    values: np.ndarray  # float32, after any quantizer
    quantized: bool


def for_inference(model: Llama) -> Llama:
    return model if model.config.weights == "float" else pack_weights(model)


def _names(part: str, config: Config) -> list[Name]:
    count = config.num_layers if "{}" in NAMES[part].gguf else 1
    return [Name(*(name.format(index) + ".weight" for name in NAMES[part])) for index in range(count)]


def _turned(part: str, values: np.ndarray) -> np.ndarray:
    return values if part == "embed" else values.T


_unpack = jax.jit(PackedArray.unpack)


def tensors(model: Llama) -> Iterator[Tensor]:
    for (*blocks, part, _), variable in nnx.to_flat_state(nnx.state(for_inference(model))):
        whole = jax.device_get(variable[...])
        for index, name in enumerate(_names(str(part), model.config)):
            one = jax.tree.map(functools.partial(np.take, indices=index, axis=0), whole) if blocks else whole
            quantized = isinstance(one, PackedArray)
            values = np.asarray(_unpack(one) if quantized else one, np.float32)
            if not np.isfinite(values).all():
                raise ValueError(f"{name.transformers} is not finite, so training diverged. Export an earlier model.")
            yield Tensor(str(part), name, np.ascontiguousarray(_turned(str(part), values)), quantized)


def gather(config: Config, read: Callable[[Name, tuple[int, ...]], np.ndarray]) -> Any:
    """Parameters in NumPy. `read` gives the tensor of that name, which must have that shape."""

    def parameter(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        *blocks, part, _ = (key.key for key in path if isinstance(key, jax.tree_util.DictKey))
        shape = like.shape[len(blocks) :]
        found = (read(name, shape if part == "embed" else shape[::-1]) for name in _names(part, config))
        return np.stack([_turned(part, values) for values in found], dtype=np.float32).reshape(like.shape)

    return jax.tree.map_with_path(parameter, outline(config)[1])
