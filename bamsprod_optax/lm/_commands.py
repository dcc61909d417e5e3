"""The commands, for a language model."""

import argparse
from pathlib import Path

import jax

from bamsprod_optax.lm import _files, _generation, _scores, _sources, _steps, _text
from bamsprod_optax.lm._train import BATCH_SIZE
from bamsprod_optax.training._report import as_text
from bamsprod_optax.training._run import Settings


def generate(args: argparse.Namespace) -> None:
    options = {name: vars(args)[name] for name in ("max_tokens", "temperature", "top_k", "seed")}
    pieces = _generation.generate(*_files.load(args.run), args.prompt, **options)
    print(args.prompt, end="", flush=True)
    for piece in pieces:  # A model repeats what it was trained on, codes that steer a terminal included.
        print("".join(as_text(char) if _is_control(char) else char for char in piece), end="", flush=True)
    print()


def _is_control(char: str) -> bool:
    return char not in "\n\t" and (char < " " or "\x7f" <= char < "\xa0")


def evaluate(args: argparse.Namespace) -> None:
    settings = Settings.read(args.run)
    text = _text.read(path := Path(args.data or settings.data))
    if _text.checksum(text) == settings.data_checksum:
        title, text = "Test", _text.split(text).test
    elif not args.data:
        raise ValueError(f"{path} has changed, so the run's test split is lost. Pass it or another text as --data.")
    elif not text:
        raise ValueError(f"{path} is empty. Pass a text as --data.")
    else:
        title = f"All of {path}"
    (config, tokenizer, params), mesh = _sources.open_source(args.run), _steps.all_devices()
    score = _steps.scorer(config, mesh, -(-BATCH_SIZE // jax.device_count()) * jax.device_count())
    print(_scores.line(title, score, _steps.place(params(), mesh), tokenizer, text))


def predict(args: argparse.Namespace) -> None:
    raise ValueError(f"{args.run} holds a language model. Use `bamsprod generate`.")


def export(args: argparse.Namespace) -> None:
    _files.export(*_files.load(args.run), args.file)
    size = sum(path.stat().st_size for path in (args.file.iterdir() if args.file.is_dir() else [args.file]))
    print(f"Wrote {args.file} ({size:,} bytes).")
