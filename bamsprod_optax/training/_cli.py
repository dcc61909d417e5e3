"""Train, evaluate and export 1-bit image classifiers."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training import _loop, _plot, _run
from bamsprod_optax.training._data import Dataset, load_data
from bamsprod_optax.training._recipes import RECIPES


def _train(args: argparse.Namespace) -> None:
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    elif args.processes is not None or args.process_id is not None:
        raise ValueError("--processes and --process-id need --coordinator, the HOST:PORT of process 0.")
    data, recipe = load_data(args.data), RECIPES[args.recipe]
    folder = args.out or Path("runs") / f"{args.recipe}-{Path(args.data).stem}"
    rate = args.learning_rate
    if rate is None and (folder / "settings.json").exists():  # A run keeps the optimizer that it began with.
        rate = _run.Settings.read(folder).learning_rate
    settings = _run.Settings(
        recipe=args.recipe,
        data=data.source,
        data_checksum=data.checksum(),
        steps=args.steps or recipe.steps,
        batch_size=args.batch_size or recipe.batch_size,
        learning_rate=rate,
        seed=args.seed,
    )
    model = _loop.train(settings, data, folder)
    if jax.process_index() == 0:
        if records := _run.read_log(folder):
            _plot.plot(records, folder / "training.png")
        print(bnn.summary(model, data.test.images[:1]))
        print(f"Run saved in {folder}")
        print(f"Test accuracy: {_loop.accuracy(model, data.test):.2%}")


def _open(args: argparse.Namespace) -> tuple[Any, Dataset]:
    settings = _run.Settings.read(args.run)
    data = load_data(args.data or settings.data)
    model, step = _loop.trained_model(settings, data, args.run)
    if step < settings.steps:
        print(f"The run is unfinished: this is step {step} of {settings.steps}.")
    return model, data


def _evaluate(args: argparse.Namespace) -> None:
    model, data = _open(args)
    if args.frozen:
        frozen = bnn.load(args.frozen, model)
        same = _loop.predict(frozen, data.test.images) == _loop.predict(model, data.test.images)
        print(f"Same prediction as the trained model: {same.sum()} of {same.size}")
        model = frozen
    print(f"Test accuracy: {_loop.accuracy(model, data.test):.2%}")


def _export(args: argparse.Namespace) -> None:
    model, data = _open(args)
    sample = data.train.images[:16]
    bnn.export(model, args.file, sample)
    print(f"Wrote {args.file} ({args.file.stat().st_size:,} bytes), and checked it on {len(sample)} images.")


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < most:
            raise argparse.ArgumentTypeError(f"{text} is not in [{least}, {most})")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bamsprod", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a recipe; the same command resumes it")
    train.set_defaults(command=_train)
    train.add_argument("--recipe", choices=RECIPES, default="small", help="default: small")
    train.add_argument("--data", default="digits", help="digits (default), fashion-mnist, mnist, a folder or an .npz")
    train.add_argument("--out", type=Path, help="the run's folder (default: runs/RECIPE-DATA)")
    train.add_argument("--steps", type=_number(int, 1, 2**31), help="default: the recipe's")
    train.add_argument("--batch-size", type=_number(int, 2), help="over all devices (default: the recipe's)")
    train.add_argument("--learning-rate", type=_number(float, 0), help="use `bamsprod` at this rate, not `auto_muon`")
    train.add_argument("--seed", type=_number(int, 0, 2**31), default=0, help="default: 0")
    train.add_argument("--coordinator", metavar="HOST:PORT", help="process 0's address, to train on several processes")
    train.add_argument("--processes", type=_number(int, 1), help="how many processes take part")
    train.add_argument("--process-id", type=_number(int, 0), help="this process's number, from 0")

    evaluate = commands.add_parser("evaluate", help="print a run's test accuracy")
    export = commands.add_parser("export", help="freeze a run's model into a file")
    for subparser, command in ((evaluate, _evaluate), (export, _export)):
        subparser.set_defaults(command=command)
        subparser.add_argument("run", type=Path, help="the run's folder")
        subparser.add_argument("--data", help="where the run's data is now, if it has moved")
    evaluate.add_argument("--frozen", type=Path, metavar="FILE", help="evaluate this exported .safetensors file")
    export.add_argument("file", type=Path, help="ends with .safetensors, .stablehlo or .onnx")
    return parser


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        args.command(args)
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError) as error:
        raise SystemExit(f"bamsprod: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit("bamsprod: interrupted. The same command resumes from the last checkpoint.") from None
