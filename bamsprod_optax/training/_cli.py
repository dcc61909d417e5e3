"""Train 1-bit classifiers, regressors and language models, and evaluate, use and export them."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import math
import os
import re
import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import jax

from bamsprod_optax._checks import optional_import
from bamsprod_optax._runs.folder import claim
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training import _cluster, _devices, _optimizers
from bamsprod_optax.training._data.pictures import LONGEST_SIDE
from bamsprod_optax.training._messages import warn
from bamsprod_optax.training._options import LanguageOptions, Options, SupervisedOptions
from bamsprod_optax.training._tasks.supervised.augment import AUGMENTATIONS
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES

_DATA = "digits, fashion-mnist, mnist, a folder of pictures or idx files, a .csv, an .npz, or a text"
_CODE = "MODULE:FUNCTION"
_DECIMAL: dict[str, Any] = dict(choices=[".", ","], metavar="MARK", help="`.` or `,`, if a .csv does not show which")


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < most:
            raise argparse.ArgumentTypeError(f"{text} is not in [{least}, {most})")
        return kind(text)

    return number


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:x([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"{text} is not a size, such as 32 or 24x32")
    return int(match[1]), int(match[2] or match[1])


def _add_training_flags(train: argparse.ArgumentParser) -> None:
    train.add_argument("--out", type=Path, help="the run's folder (default: runs/RECIPE-DATA)")
    add = train.add_argument_group("data").add_argument
    columns = functools.partial(add, metavar="COLUMN", nargs="+", action="extend")
    add("--data", default="digits", help=f"{_DATA} (default: digits)")
    add("--task", choices=["classification", "regression"], help="default: regression if labels have decimals")
    add("--label", metavar="COLUMN", help="the column of a .csv to predict")
    columns("--ignore", help="columns to leave out")
    columns("--categorical", help="columns whose cells are categories as they are written, even numbers and NA")
    columns("--keep", help="columns to use although they only number the rows")
    columns("--ignore-label", metavar="TEXT", help="leave out the rows with these labels, such as NA")
    add("--decimal", **_DECIMAL)
    add("--size", type=_size, metavar="HxW", help=f"for pictures (default: their usual size, up to {LONGEST_SIDE})")
    add("--class-depth", type=int, choices=[1, 2], help="which level of folders holds the classes, if that is unclear")
    add("--augment", nargs="+", choices=[*AUGMENTATIONS, "none"], help="default: the recipe's")
    add = train.add_argument_group("model").add_argument
    add("--recipe", choices=[*RECIPES, "lm"], help="default: small, for a table table, and for windows conv1d")
    add("--model", metavar=_CODE, help="your own NNX model, from FUNCTION(shape, classes, rngs)")
    add("--float", dest="in_float", action="store_true", help="the same net with real weights, and ReLUs for signs")
    add("--real-weights", action="store_true", help="keep the signs of inputs, as the first of two steps; see --init")
    add("--init", type=Path, metavar="RUN", help="start from this run's weights")
    add("--teacher", type=Path, metavar="RUN_OR_FILE", help="distil from this trained model")
    add("--teacher-model", metavar=_CODE, help="the teacher's --model, if it is not this run's")
    add = train.add_argument_group("training").add_argument
    add("--steps", type=_number(int, 1, 2**31), help="a larger number goes on with a run (default: the recipe's)")
    add("--batch-size", type=_number(int, 2), help="over all devices (default: the recipe's)")
    add("--optimizer", choices=_optimizers.NAMES, help="default: auto_bamsprod, or with --learning-rate bamsprod")
    add("--rate-factor", type=_number(float, 1e-9), metavar="X", help="multiplies the rate that is found (default: 1)")
    add("--learning-rate", type=_number(float, 0), help="of the others (default: 0.01; for bop, its gamma, 0.001)")
    add("--seed", type=_number(int, 0, 2**31), default=0, help="default: 0")
    add("--dry-run", action="store_true", help="time a few steps, say how long the run would take, and save nothing")
    add("--coordinator", metavar="HOST:PORT", help="process 0's address, if no cluster manager gives it")
    add("--processes", type=_number(int, 1), help="how many processes take part; 1 trains alone in a cluster")
    add("--process-id", type=_number(int, 0), help="this process's number, from 0")


def _add_language_flags(train: argparse.ArgumentParser) -> None:
    add = train.add_argument_group("language models (--recipe lm)").add_argument
    size = functools.partial(add, type=_number(int, 1, 2**31), metavar="N")
    add("--weights", choices=["ternary", "binary"], help="default: ternary")
    size("--group-size", help="inputs that share a scale (default: a kernel, or with --pretrained a GGUF block)")
    size("--width", help="default: 256")
    size("--num-layers", help="default: 4")
    size("--num-heads", help="default: 4")
    size("--num-kv-heads", help="default: as many as --num-heads")
    size("--mlp-width", help="default: three times --width")
    size("--vocab-size", help="default: 2048")
    size("--context", help="the tokens in a training sequence (default: 128); --pretrained keeps a longer context")
    add("--pretrained", metavar="MODEL", help="quantize this Llama and distil from it: a name on the hub, or a folder")
    add("--bfloat16", action="store_true", help="multiply in bfloat16, for a GPU or TPU")
    add("--remat", action="store_true", help="recompute each block in the backward pass, to save memory")
    add("--no-gguf", action="store_true", help="allow a tokenizer that llama.cpp would run differently")


def _refuse_given(flags: dict[str, Any], is_language: bool) -> None:
    """Raises if any of these flags, which are the other kind of model's, was given."""
    kind = "a language model" if is_language else "this recipe, only to --recipe lm"
    if given := [name.removesuffix("_file").replace("_", "-") for name, value in flags.items() if value]:
        raise ValueError(f"--{given[0]} does not apply to {kind}. Leave it out.")


def _task_module(name: str, is_language: bool) -> ModuleType:
    kind, extra = ("language", "lm") if is_language else ("supervised", "train")
    return optional_import(f"bamsprod_optax.training._tasks.{kind}.{name}", extra)


def options_from(flags: dict[str, Any]) -> Options:
    """The parsed flags of `bamsprod train`, with types."""
    shared = dict(flags)
    supervised, language = (
        {field.name: shared.pop(field.name) for field in dataclasses.fields(kind)}
        for kind in (SupervisedOptions, LanguageOptions)
    )
    is_language = flags["recipe"] == "lm"
    _refuse_given(supervised if is_language else language, is_language)
    return Options(**shared, supervised=SupervisedOptions(**supervised), language=LanguageOptions(**language))


def _train(flags: dict[str, Any]) -> dict[str, Any]:
    options = options_from(flags)
    train = _task_module("train", options.recipe == "lm").train
    _cluster.join(options)
    with claim(options.folder) if jax.process_index() == 0 else contextlib.nullcontext():
        return train(options)


def _use_run(name: str, flags: dict[str, Any]) -> dict[str, Any]:
    run = flags["run"]
    is_language = name == "generate" or ((run / "settings.json").is_file() and bool(Settings.read(run).language))
    command = getattr(_task_module("commands", is_language), name)
    taken = {name: flags.pop(name) for name in inspect.signature(command).parameters}
    _refuse_given(flags, is_language)
    return command(**taken)


def _add_generation_flags(generate: argparse.ArgumentParser) -> None:
    add = generate.add_argument
    add("run", type=Path, help="a language model's run")
    add("--prompt", default="", metavar="TEXT", help="the text to continue")
    add("--max-tokens", type=_number(int, 0), default=200, metavar="N", help="default: 200")
    add("--temperature", type=_number(float, 0), default=0.8, help="0 takes the likeliest token (default: 0.8)")
    add("--top-k", type=_number(int, 0), default=40, metavar="K", help="draw from so many; 0 for all (default: 40)")
    add("--seed", type=_number(int, 0), default=0, help="default: 0")


def parser(kind: type[argparse.ArgumentParser] = argparse.ArgumentParser) -> argparse.ArgumentParser:
    root = kind("bamsprod", description=__doc__)
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a model; the same command resumes it")
    _add_training_flags(train)
    _add_language_flags(train)
    train.set_defaults(command=_train)

    evaluate = commands.add_parser("evaluate", help="print and draw a model's score on test data")
    predict = commands.add_parser("predict", help="print each example's class and its probability, or its value")
    export = commands.add_parser("export", help="freeze a run's model into a file")
    either, moved = "a run's folder, or its .safetensors file", "for an unfinished or older run: where its data is now"
    for subparser, command, run, data in (
        (evaluate, "evaluate", either, f"{_DATA} (default: the run's test split)"),
        (predict, "predict", either, moved),
        (export, "export", "the run's folder", moved),
    ):
        subparser.set_defaults(command=functools.partial(_use_run, command))
        subparser.add_argument("run", type=Path, help=run)
        subparser.add_argument("--data", help=data)
        subparser.add_argument("--model", metavar=_CODE, help="as in training, if it was your own model")
    evaluate.add_argument("--label", metavar="COLUMN", help="the labels' column in a .csv (default: as in training)")
    evaluate.add_argument("--frozen", type=Path, metavar="FILE", help="evaluate this exported .safetensors file")
    evaluate.add_argument("--plot", dest="plot_file", type=Path, metavar="FILE", help="default: in the run's folder")
    evaluate.add_argument("--decimal", **_DECIMAL)
    predict.add_argument("--decimal", **_DECIMAL)
    predict.add_argument("inputs", type=Path, nargs="+", help="pictures, folders of them, .csv, .npy or .npz files")
    export.add_argument(
        "file", type=Path, help=".safetensors, .c, .onnx or .stablehlo; for a language model, .gguf or a folder"
    )
    export.add_argument("--no-check", action="store_true", help="do not run the file first, as with no C compiler")

    generate = commands.add_parser("generate", help="stream text from a language model's packed weights")
    generate.set_defaults(command=functools.partial(_use_run, "generate"))
    _add_generation_flags(generate)
    return root


def _explain(error: Exception) -> str | None:
    """The message for an error that the user can mend, or `None` for a fault of ours, which needs its traceback."""
    cause = textwrap.shorten(str(error), 200)
    # Orbax and XLA pass on the system's words, in errors of several types.
    if re.search("No space left on device|Disk quota exceeded", str(error)):
        return "The disk is full. Free some space and repeat the command. Nothing that was saved before is lost."
    if "RESOURCE_EXHAUSTED" in cause or (isinstance(error, MemoryError) and "is free" not in cause):
        return f"Memory ran out ({cause}). Lower --batch-size, or choose a smaller model or less data."
    expected = OSError, ValueError, FloatingPointError, MemoryError, ModuleNotFoundError
    return str(error) if isinstance(error, expected) else None


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def run(argv: list[str]) -> dict[str, Any]:
    """`main` for a process that goes on afterwards. It returns the results, and raises."""
    flags = vars(parser(_RaisingParser).parse_args(argv))
    try:
        return flags.pop("command")(flags)
    except Exception as error:
        if (message := _explain(error)) and message != str(error):
            error.add_note(message)
        raise
    finally:
        _devices.return_freed_memory()


def main(argv: list[str] | None = None) -> None:
    _devices.share_one_heap()
    flags = vars(parser().parse_args(argv))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(message)
            flags.pop("command")(flags)
    except BrokenPipeError:  # As after `| head`.
        os._exit(1)
    except Exception as error:
        if message := _explain(error):
            raise SystemExit(f"bamsprod: {message}") from error
        raise
