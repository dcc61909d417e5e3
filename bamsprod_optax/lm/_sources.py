"""Where a trained model comes from: a run, a Hugging Face folder, or the hub."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
from tokenizers import Tokenizer

from bamsprod_optax._runs import checkpoints
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.lm import _transformers
from bamsprod_optax.lm._config import Config
from bamsprod_optax.lm._llama import outline


class Source(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    params: Callable[[], Any]  # It reads them into NumPy, so a model can be refused before that.


def texts(config: Config, tokenizer: Tokenizer) -> dict[str, str]:
    """What a checkpoint holds beside its arrays."""
    return {"model.json": json.dumps(dataclasses.asdict(config), indent=1), "tokenizer.json": tokenizer.to_str()}


def from_checkpoint(checkpoint: checkpoints.Checkpoint) -> Source:
    config = Config(**json.loads(str(checkpoint.text("model.json"))))

    def params() -> Any:
        like = checkpoints.on_one_device(outline(config)[1])
        return jax.device_get(*checkpoints.restore(checkpoint, params=like))

    return Source(config, Tokenizer.from_str(str(checkpoint.text("tokenizer.json"))), params)


def _from_run(folder: Path) -> Source:
    if not Settings.read(folder).language:
        raise ValueError(f"{folder} holds no language model. Name a run of `bamsprod train --recipe lm`.")
    return from_checkpoint(checkpoints.for_inference(folder))


def _folder(source: str | os.PathLike[str], *files: str) -> Path:
    """`source`, or where these files of that model on the hub are cached."""
    if (path := Path(source).expanduser()).is_dir():
        return path
    if not isinstance(source, str) or path.exists():
        raise FileNotFoundError(f"{source} is not a folder. Name a run, or a Hugging Face model's folder.")
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(files)))
    except Exception as error:  # Its errors share no narrower base.
        raise FileNotFoundError(
            f"{source} is not a folder, and the Hugging Face hub did not give it ({error}). "
            "Check the name and the connection. For a gated model, run `hf auth login`."
        ) from error


def open_source(source: str | os.PathLike[str]) -> Source:
    folder = _folder(source, "config.json", "tokenizer.json")
    if (folder / "settings.json").exists():
        return _from_run(folder)
    config, tokenizer = _transformers.read_config(folder), _transformers.read_tokenizer(folder)
    check_tokenizer(config, tokenizer)
    return Source(config, tokenizer, lambda: _transformers.read_weights(_folder(source, "model*.safetensors*"), config))


def check_tokenizer(config: Config, tokenizer: Tokenizer) -> None:
    if (size := max([*tokenizer.get_vocab().values(), config.bos_id, *config.eos_ids]) + 1) > config.vocab_size:
        raise ValueError(f"The tokenizer has {size} tokens, and the model {config.vocab_size}. Use the model's own.")
