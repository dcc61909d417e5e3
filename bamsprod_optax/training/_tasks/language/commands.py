"""`bamsprod generate`, `evaluate` and `export`, for a language model."""

import dataclasses
from pathlib import Path
from typing import Any

from bamsprod_optax import lm
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.lm import _gguf, _sources
from bamsprod_optax.training import _devices
from bamsprod_optax.training._messages import printable
from bamsprod_optax.training._tasks.language import text
from bamsprod_optax.training._tasks.language.task import print_score, scorer
from bamsprod_optax.training._tasks.language.train import BATCH_SIZE


def _is_control(char: str) -> bool:
    return char not in "\n\t" and (char < " " or "\x7f" <= char < "\xa0")


def generate(run: Path, prompt: str, max_tokens: int, temperature: float, top_k: int, seed: int) -> dict[str, Any]:
    pieces = lm.generate(*lm.load(run), prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, seed=seed)
    print(written := prompt, end="", flush=True)
    for piece in pieces:  # A model repeats what it was trained on, codes that steer a terminal included.
        print("".join(printable(char) if _is_control(char) else char for char in piece), end="", flush=True)
        written += piece
    print()
    return {"text": written}


def evaluate(run: Path, data: str | None) -> dict[str, Any]:
    settings = Settings.read(run)
    corpus = text.read(path := Path(data or settings.data))
    if not (is_runs_text := corpus.checksum == settings.data_checksum) and not data:
        raise ValueError(f"{path} has changed, so the run's test split is lost. Pass it or another text as --data.")
    if not corpus.length:
        raise ValueError(f"{path} is empty. Pass a text as --data.")
    (config, tokenizer, params, window), mesh = _sources.open_source(run), _devices.mesh_of_all()
    if is_runs_text:
        title, tokens, size = "Test", text.encode(tokenizer, [corpus.test]), len(corpus.test.encode())
    else:
        title, tokens, size = f"All of {path}", text.encode_file(tokenizer, corpus, corpus.length), corpus.size
    config = dataclasses.replace(config, context=window or config.context)
    score = scorer(config, mesh, -(-BATCH_SIZE // mesh.size) * mesh.size, text.start_tokens(tokenizer))
    return print_score(title, score, _devices.place(params(), mesh, split=True), tokens, size, "test")


def predict(run: Path, inputs: list[Path]) -> None:
    raise ValueError(f"{run} holds a language model. Use `bamsprod generate`.")


def export(run: Path, file: Path, data: str | None) -> dict[str, Any]:
    """A language model's run needs no data, so `data` is not read."""
    lm.export(*lm.load(run), file)
    size = sum(path.stat().st_size for path in (file.iterdir() if file.is_dir() else [file]))
    print(f"Wrote {file} ({size:,} bytes).")
    if file.is_file():
        print("Weights:", ", ".join(f"{count:,} in {name}" for name, count in _gguf.weights_by_type(file).items()))
    return {"file": file}
