"""Train 1-bit classifiers on pictures or tables, and evaluate, use and export them."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bamsprod_optax.training import _train, _use
from bamsprod_optax.training._augment import AUGMENTATIONS
from bamsprod_optax.training._data.pictures import LONGEST_SIDE
from bamsprod_optax.training._recipes import RECIPES

_DATA = "digits, fashion-mnist, mnist, a folder of pictures or idx files, a .csv or an .npz"
_CODE = "MODULE:FUNCTION"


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
    add("--recipe", choices=RECIPES, default="small", help="default: small")
    add("--model", metavar=_CODE, help="your own NNX model, from FUNCTION(shape, classes, rngs)")
    add("--float", action="store_true", help="the same net with real weights, and ReLU in place of each sign")
    add("--teacher", type=Path, metavar="RUN_OR_FILE", help="distil from this trained model")
    add("--teacher-model", metavar=_CODE, help="the teacher's --model, if it is not this run's")
    add = train.add_argument_group("training").add_argument
    add("--steps", type=_number(int, 1, 2**31), help="default: the recipe's")
    add("--batch-size", type=_number(int, 2), help="over all devices (default: the recipe's)")
    add("--learning-rate", type=_number(float, 0), help="use `bamsprod` at this rate, not `auto_muon`")
    add("--l", dest="learning_rate", type=_number(float, 0), help=argparse.SUPPRESS)  # --label would make it ambiguous
    add("--seed", type=_number(int, 0, 2**31), default=0, help="default: 0")
    add("--coordinator", metavar="HOST:PORT", help="process 0's address, to train on several processes")
    add("--processes", type=_number(int, 1), help="how many processes take part")
    add("--process-id", type=_number(int, 0), help="this process's number, from 0")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bamsprod", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a model; the same command resumes it")
    train.set_defaults(command=_train.train)
    _add_training_flags(train)

    evaluate = commands.add_parser("evaluate", help="print accuracy by class, and draw the confusion matrix")
    predict = commands.add_parser("predict", help="print each picture's or row's class and its probability")
    export = commands.add_parser("export", help="freeze a run's model into a file")
    either, moved = "a run's folder, or its .safetensors file", "for an unfinished or older run: where its data is now"
    for subparser, command, run, data in (
        (evaluate, _use.evaluate, either, f"{_DATA} (default: the run's test split)"),
        (predict, _use.predict, either, moved),
        (export, _use.export, "the run's folder", moved),
    ):
        subparser.set_defaults(command=command)
        subparser.add_argument("run", type=Path, help=run)
        subparser.add_argument("--data", help=data)
        subparser.add_argument("--model", metavar=_CODE, help="as in training, if it was your own model")
    evaluate.add_argument("--label", metavar="COLUMN", help="the classes' column in a .csv (default: as in training)")
    evaluate.add_argument("--frozen", type=Path, metavar="FILE", help="evaluate this exported .safetensors file")
    evaluate.add_argument("--plot", type=Path, metavar="FILE", help="default: confusion.png in the run's folder")
    predict.add_argument("inputs", type=Path, nargs="+", help="pictures, folders of them, .csv, .npy or .npz files")
    export.add_argument("file", type=Path, help="ends with .safetensors, .c, .onnx or .stablehlo")
    return parser


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        args.command(args)
    except BrokenPipeError:  # As after `| head`.
        os._exit(1)
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError) as error:
        raise SystemExit(f"bamsprod: {error}") from error
