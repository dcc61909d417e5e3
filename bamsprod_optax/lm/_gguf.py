"""GGUF files, for llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers import Tokenizer

from bamsprod_optax import _saving
from bamsprod_optax.lm import _weights
from bamsprod_optax.lm._config import Config
from bamsprod_optax.lm._llama import Llama

_Type = gguf.GGMLQuantizationType
_TYPES = {"ternary": _Type.TQ2_0, "binary": _Type.Q1_0, "float": _Type.F16}
# llama.cpp does not read how a tokenizer splits words. It is told the name of a rule that it knows.
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_RULES = {"gpt-2": [_BYTES], "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES]}
_UNUSUAL_BPE = "dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges"


def _rule(tokenizer: Tokenizer, config: Config) -> str | None:
    spec = json.loads(tokenizer.to_str())
    splitter, model = spec["pre_tokenizer"] or {}, spec["model"]
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for step in splitter.get("pretokenizers", [splitter])
    ]
    is_plain = model["type"] == "BPE" and not spec["normalizer"] and not any(map(model.get, _UNUSUAL_BPE))
    is_plain &= tokenizer.encode("").ids in ([], [config.bos_id])
    return next((name for name, known in _RULES.items() if steps == known and is_plain), None)


def why_unsupported(config: Config, tokenizer: Tokenizer | None = None) -> str | None:
    """Why GGUF cannot hold this model, if it cannot."""
    kind = _TYPES[config.weights]
    block = gguf.GGML_QUANT_SIZES[kind][0]
    for name, size in (config._inputs | {"group size": config.group_size or block}).items():
        if size % block:
            return f"GGUF's {kind.name} holds blocks of {block} weights, and the {name}, {size}, is no multiple of that"
    if config.rope_scaling:
        return "Our GGUF files cannot hold a scaled RoPE"
    if tokenizer and not _rule(tokenizer, config):
        return "Our GGUF files can hold only byte-level BPE tokenizers that split words as GPT-2's or SmolLM's does"
    return None


def _sign_blocks(values: np.ndarray) -> np.ndarray:
    """`Q1_0`, which `gguf` cannot pack: a float16 scale, and 128 signs from the least significant bit up."""
    blocks = values.reshape(len(values), -1, gguf.GGML_QUANT_SIZES[_Type.Q1_0][0])
    scales = np.abs(blocks[..., :1]).astype("<f2").view(np.uint8)
    return np.concatenate([scales, np.packbits(blocks >= 0, -1, bitorder="little")], -1).reshape(len(values), -1)


def _add_tensor(writer: gguf.GGUFWriter, tensor: _weights.Tensor, config: Config) -> None:
    values = tensor.values
    kind = _TYPES[config.weights] if tensor.quantized else _Type.F16 if values.ndim > 1 else _Type.F32
    if kind != _Type.F32 and np.abs(values).max() > np.finfo(np.float16).max:
        raise ValueError(f"{tensor.name.gguf} has values too large for GGUF's float16. Export a Hugging Face folder.")
    if tensor.part in ("query", "key"):  # llama.cpp's RoPE pairs neighbours, and ours a head's two halves.
        values = values.reshape(-1, 2, config.head_dim // 2, config.width).swapaxes(1, 2).reshape(values.shape)
    stored = _sign_blocks(values) if kind == _Type.Q1_0 else gguf.quantize(values, kind)
    writer.add_tensor(tensor.name.gguf, stored, raw_dtype=kind)


def _add_shape(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_TYPES[config.weights].name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, config: Config) -> None:
    added: dict[int, Any] = tokenizer.get_added_tokens_decoder()
    tokens = [tokenizer.id_to_token(index) for index in range(config.vocab_size)]

    def kind(index: int) -> gguf.TokenType:
        if index in added:
            return gguf.TokenType.CONTROL if added[index].special else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.UNUSED if tokens[index] is None else gguf.TokenType.NORMAL

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(_rule(tokenizer, config)))
    writer.add_token_list([token or f"[unused {index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(list(map(kind, range(len(tokens)))))
    merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    writer.add_token_merges(merges or ["<none> <none>"])  # llama.cpp demands the list, and `gguf` drops an empty one.
    writer.add_bos_token_id(config.bos_id)
    writer.add_add_bos_token(bool(tokenizer.encode("").ids))
    for add, token in zip((writer.add_eos_token_id, writer.add_eot_token_id), config.eos_ids, strict=False):
        add(token)


def is_ours(path: Path) -> bool:
    """Whether `write` made this file."""
    start = _saving.first_bytes(path)
    return start.startswith(b"GGUF") and _saving.PRODUCER.encode() in start


def write(path: Path, model: Llama, tokenizer: Tokenizer) -> None:
    config = model.config
    if problem := why_unsupported(config, tokenizer):
        raise ValueError(f"{problem}. Export a Hugging Face folder instead.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_quantized_by(_saving.PRODUCER)  # Early, where `is_ours` looks.
    _add_shape(writer, config)
    _add_tokenizer(writer, tokenizer, config)
    for tensor in _weights.tensors(model):
        _add_tensor(writer, tensor, config)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
