"""Hugging Face folders: Llama checkpoints are read, and ours are written with `transformers`' BitNet layers."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from tokenizers import Tokenizer

from bamsprod_optax.lm import _weights
from bamsprod_optax.lm._config import Config
from bamsprod_optax.lm._llama import Llama

_KEYS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "context": "max_position_embeddings",
    "tied": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
_FIXED = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_SCALING = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
# What `LlamaConfig` takes for a key that is left out.
_DEFAULTS: dict[str, Any] = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_PER_BYTE = 4  # ternary weights


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{path} cannot be read ({error}). Name a whole Hugging Face model, or a run.") from error


def read_config(folder: Path) -> Config:
    stored = _DEFAULTS | _read_json(path := folder / "config.json")
    rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}  # `transformers` 5, and before
    stored |= {"rope_type": rope.get("type", "default")} | rope
    is_scaled = stored["rope_type"] == "llama3"
    known = {"quantization_config": None, "rope_type": "llama3" if is_scaled else "default", "partial_rotary_factor": 1}
    for key, value in (_FIXED | known).items():
        if stored.get(key, value) != value:
            raise ValueError(f"{path} has the {key} {stored[key]!r}. Choose a float Llama, whose {key} is {value!r}.")
    needed = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"
    if missing := [key for key in (*needed, *_SCALING * is_scaled) if key not in stored]:
        raise ValueError(f"{path} has no {missing[0]}. Name a whole Llama checkpoint.")
    ends = [] if stored["eos_token_id"] is None else np.ravel(stored["eos_token_id"]).tolist()
    return Config(
        **{ours: stored[theirs] for ours, theirs in _KEYS.items() if stored.get(theirs) is not None},
        weights="float",
        rope_scaling=tuple(stored[key] for key in _SCALING * is_scaled),
        bos_id=next(token for token in (stored["bos_token_id"], *ends, 0) if token is not None),
        eos_ids=tuple(ends),
    )


def read_tokenizer(folder: Path) -> Tokenizer:
    spec = _read_json(folder / "tokenizer.json") | {"truncation": None, "padding": None}  # Both would change a text.
    try:
        return Tokenizer.from_str(json.dumps(spec))
    except Exception as error:  # `tokenizers` raises the base class.
        raise ValueError(f"{folder / 'tokenizer.json'} is damaged ({error}). Copy it again.") from error


def read_weights(folder: Path, config: Config) -> Any:
    index, stored = folder / "model.safetensors.index.json", dict[str, np.ndarray]()
    for name in sorted(set(_read_json(index)["weight_map"].values())) if index.exists() else ["model.safetensors"]:
        try:
            stored |= safetensors.numpy.load_file(folder / name)
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"{folder / name} cannot be read ({error}). Save the model as safetensors.") from error
    if config.tied and np.array_equal(stored.get("lm_head.weight", ()), stored.get("model.embed_tokens.weight", 0)):
        del stored["lm_head.weight"]

    def mismatch(problem: str) -> ValueError:
        return ValueError(f"The weights in {folder} do not fit its config.json: {problem}. Use files of one model.")

    def read(name: _weights.Name, shape: tuple[int, ...]) -> np.ndarray:
        if (values := stored.pop(name.transformers, None)) is None or values.shape != shape:
            raise mismatch(f"there is no {name.transformers} of shape {shape}")
        return values

    params = _weights.gather(config, read)
    if unused := [name for name in stored if not name.endswith("rotary_emb.inv_freq")]:
        raise mismatch(f"it has no place for {min(unused)}")
    return params


def _is_packed(config: Config) -> bool:
    """`bitlinear` has one scale for a kernel, and four outputs in a byte."""
    outputs = *config._inputs.values(), config.num_kv_heads * config.head_dim
    return config.group_size is None and not any(size % _PER_BYTE for size in outputs)


def _stored(tensor: _weights.Tensor, config: Config) -> dict[str, np.ndarray]:
    name, values = tensor.name.transformers, tensor.values
    if not tensor.quantized:
        return {name: values}
    if not _is_packed(config):  # `autobitlinear` takes the quantized values as floats, and rounds its inputs.
        return {name: values, f"{name}_scale": np.ones(1, np.float32)}
    quarters = (np.sign(values) + 1).astype(np.uint8).reshape(_PER_BYTE, -1, values.shape[1])
    packed = np.bitwise_or.reduce(quarters << np.arange(0, 8, 2, dtype=np.uint8)[:, None, None])
    return {
        name: packed,
        f"{name}_scale": np.full(1, 1 / (np.abs(values).max() or 1), np.float32),
    }  # It divides by this.


def _described(config: Config) -> dict[str, Any]:
    described = _FIXED | {theirs: getattr(config, ours) for ours, theirs in _KEYS.items()}
    described |= {"architectures": ["LlamaForCausalLM"], "torch_dtype": "float32"}
    described |= {"bos_token_id": config.bos_id, "eos_token_id": list(config.eos_ids) or None}
    if config.rope_scaling:
        described["rope_scaling"] = {"rope_type": "llama3", **dict(zip(_SCALING, config.rope_scaling, strict=True))}
    if config.weights != "float":
        described["quantization_config"] = {
            "quant_method": "bitnet",
            "linear_class": "bitlinear" if _is_packed(config) else "autobitlinear",
            "quantization_mode": "offline",
            "modules_to_not_convert": ["lm_head"],
        }
    return described


def write(folder: Path, model: Llama, tokenizer: Tokenizer) -> None:
    config = model.config
    arrays = {name: array for tensor in _weights.tensors(model) for name, array in _stored(tensor, config).items()}
    ends = zip(("bos_token", "eos_token"), (config.bos_id, *config.eos_ids), strict=False)
    usage = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    usage |= {key: tokenizer.id_to_token(token) for key, token in ends}
    folder.mkdir()
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    for name, contents in (("config.json", _described(config)), ("tokenizer_config.json", usage)):
        (folder / name).write_text(json.dumps(contents, indent=2) + "\n")
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # `safetensors` lets only the owner read.
