"""Train 1-bit classifiers and language models, and evaluate, use and export them."""

import argparse
import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from bamsprod_optax._checks import optional_import
from bamsprod_optax.training import _run, _train, _use
from bamsprod_optax.training._augment import AUGMENTATIONS
from bamsprod_optax.training._data.pictures import LONGEST_SIDE
from bamsprod_optax.training._recipes import RECIPES

_DATA = "digits, fashion-mnist, mnist, a folder of pictures or idx files, a .csv, an .npz, or a text"
_CODE = "MODULE:FUNCTION"
_FOR_CLASSIFIERS = "label", "ignore", "size", "augment", "model", "teacher", "teacher_model", "frozen", "plot"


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
    add("--data", default="digits", help=f"{_DATA} (default: digits)")
    add("--label", metavar="COLUMN", help="the column of a .csv that holds the classes")
    add("--ignore", metavar="COLUMN", nargs="+", action="extend", default=[], help="columns to leave out")
    add("--size", type=_size, metavar="HxW", help=f"for pictures (default: their usual size, up to {LONGEST_SIDE})")
    add("--augment", nargs="+", choices=[*AUGMENTATIONS, "none"], help="default: the recipe's")
    add = train.add_argument_group("model").add_argument
    add("--recipe", choices=[*RECIPES, "lm"], default="small", help="default: small")
    add("--model", metavar=_CODE, help="your own NNX model, from FUNCTION(shape, classes, rngs)")
    add("--float", action="store_true", help="the same net with real weights, and ReLU in place of each sign")
    add("--teacher", type=Path, metavar="RUN_OR_FILE", help="distil from this trained model")
    add("--teacher-model", metavar=_CODE, help="the teacher's --model, if it is not this run's")
    add = train.add_argument_group("training").add_argument
    add("--steps", type=_number(int, 1, 2**31), help="default: the recipe's")
    add("--batch-size", type=_number(int, 2), help="over all devices (default: the recipe's)")
    add("--learning-rate", type=_number(float, 0), help="use `bamsprod` at this rate, not `auto_bamsprod`")
    add("--seed", type=_number(int, 0, 2**31), default=0, help="default: 0")
    add("--coordinator", metavar="HOST:PORT", help="process 0's address, to train on several processes")
    add("--processes", type=_number(int, 1), help="how many processes take part")
    add("--process-id", type=_number(int, 0), help="this process's number, from 0")
    # Abbreviations that later flags would make ambiguous.
    add = functools.partial(add, help=argparse.SUPPRESS, default=argparse.SUPPRESS)
    add("--l", dest="learning_rate", type=_number(float, 0))
    add("--b", dest="batch_size", type=_number(int, 2))
    add("--r", "--re", dest="recipe", choices=RECIPES)
    add("--c", "--co", dest="coordinator")
    add("--m", dest="model")


def _add_language_flags(train: argparse.ArgumentParser) -> list[str]:
    """Returns their names."""
    add = train.add_argument_group("language models (--recipe lm)").add_argument
    size = functools.partial(add, type=_number(int, 1, 2**31), metavar="N")
    flags = [
        add("--weights", choices=["ternary", "binary"], help="default: ternary"),
        size("--group-size", help="inputs that share a scale (default: one scale for a kernel)"),
        size("--width", help="default: 256"),
        size("--num-layers", help="default: 4"),
        size("--num-heads", help="default: 4"),
        size("--num-kv-heads", help="default: as many as --num-heads"),
        size("--mlp-width", help="default: three times --width"),
        size("--vocab-size", help="default: 2048"),
        size("--context", help="in tokens (default: 128)"),
        add("--pretrained", metavar="MODEL", help="start and distil from this Llama: a name on the hub, or a folder"),
        add("--rate-factor", type=_number(float, 1e-9), metavar="X", help="of `auto_bamsprod` (default: 1)"),
        add("--bfloat16", action="store_true", help="multiply in bfloat16, for a GPU or TPU"),
        add("--remat", action="store_true", help="recompute each block in the backward pass, to save memory"),
        add("--no-gguf", action="store_true", help="allow a model that GGUF cannot hold"),
    ]
    return [flag.dest for flag in flags]


def _refuse(args: argparse.Namespace, flags: Sequence[str], kind: str) -> None:
    for name in flags:
        if vars(args).get(name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {kind}. Leave it out.")


def _language(module: str, args: argparse.Namespace) -> ModuleType:
    _refuse(args, _FOR_CLASSIFIERS, "a language model")
    return optional_import(f"bamsprod_optax.lm.{module}", "lm")


def _start_training(args: argparse.Namespace) -> None:
    if args.recipe != "lm":
        _refuse(args, args.language_flags, "a classifier, only to --recipe lm")
    train = _language("_train", args).train if args.recipe == "lm" else _train.train
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    elif args.processes is not None or args.process_id is not None:
        raise ValueError("--processes and --process-id need --coordinator, the HOST:PORT of process 0.")
    name = args.model.rpartition(":")[2] if args.model else args.recipe
    kind = "-float" if args.float else "-binary" * (args.weights == "binary")
    folder = args.out or Path("runs") / f"{name}-{Path(args.data).stem}{kind}"
    with _run.claim(folder) if jax.process_index() == 0 else contextlib.nullcontext():
        train(args, folder)


def _use_run(command: str, args: argparse.Namespace) -> None:
    is_run = (args.run / "settings.json").is_file()
    is_language = command == "generate" or (is_run and _run.Settings.read(args.run).language)
    getattr(_language("_commands", args) if is_language else _use, command)(args)


def _add_generation_flags(generate: argparse.ArgumentParser) -> None:
    add = generate.add_argument
    add("run", type=Path, help="a language model's run")
    add("--prompt", default="", metavar="TEXT", help="the text to continue")
    add("--max-tokens", type=_number(int, 0), default=200, metavar="N", help="default: 200")
    add("--temperature", type=_number(float, 0), default=0.8, help="0 takes the likeliest token (default: 0.8)")
    add("--top-k", type=_number(int, 0), default=40, metavar="K", help="draw from so many; 0 for all (default: 40)")
    add("--seed", type=_number(int, 0), default=0, help="default: 0")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bamsprod", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a model; the same command resumes it")
    _add_training_flags(train)
    train.set_defaults(command=_start_training, language_flags=_add_language_flags(train))

    evaluate = commands.add_parser("evaluate", help="print accuracy by class and draw it, or print bits per byte")
    predict = commands.add_parser("predict", help="print each picture's or row's class and its probability")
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
    evaluate.add_argument("--label", metavar="COLUMN", help="the classes' column in a .csv (default: as in training)")
    evaluate.add_argument("--frozen", type=Path, metavar="FILE", help="evaluate this exported .safetensors file")
    evaluate.add_argument("--plot", type=Path, metavar="FILE", help="default: confusion.png in the run's folder")
    predict.add_argument("inputs", type=Path, nargs="+", help="pictures, folders of them, .csv, .npy or .npz files")
    export.add_argument(
        "file", type=Path, help=".safetensors, .c, .onnx or .stablehlo; for a language model, .gguf or a folder"
    )

    generate = commands.add_parser("generate", help="stream text from a language model's packed weights")
    generate.set_defaults(command=functools.partial(_use_run, "generate"))
    _add_generation_flags(generate)
    return parser


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        args.command(args)
    except BrokenPipeError:  # As after `| head`.
        os._exit(1)
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError) as error:
        raise SystemExit(f"bamsprod: {error}") from error
