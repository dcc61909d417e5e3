"""Pictures of a run and of its mistakes."""

import contextlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

MOST_CLASSES = 30
_SOFTWARE = "bamsprod"


def training(records: list[dict[str, Any]], path: Path) -> None:
    """Draws a run's log."""

    def series(key: str) -> tuple[list[int], np.ndarray]:
        return [record["step"] for record in records], np.array([record.get(key) for record in records], float)

    has_rate = "rate_factor" in records[-1]
    figure = Figure(figsize=(9, 8 if has_rate else 6), layout="constrained")
    rows = [["loss", "validation"], *[["rate", "rate"]] * has_rate, ["flips", "last"]]
    panels = figure.subplot_mosaic(rows, sharex=True)  # type: ignore[arg-type]
    loss, validation, flips, last = (panels[name] for name in ("loss", "validation", "flips", "last"))
    if has_rate:
        panels["rate"].plot(*series("found_factor"), "k--", label="found")
        panels["rate"].plot(*series("rate_factor"), "k.-", label="in force")
        panels["rate"].set(title="Learning rate of the binary kernels, as a factor", ylim=(0, None))
        panels["rate"].tick_params(labelbottom=True)
        panels["rate"].legend(fontsize="small")
    loss.plot(*series("loss"), "k.-")
    score, title = ("rmse", "RMSE") if "validation_rmse" in records[0] else ("accuracy", "accuracy")
    validation.plot(*series(f"validation_{score}"), "k.-")
    layers = [key.removesuffix("/flip_ratio") for key in records[0] if key.endswith("/flip_ratio")]
    for index, layer in enumerate(layers):
        flips.plot(*series(f"{layer}/flip_ratio"), f"C{index}.-", label=layer)
        if f"{layer}/band_lower" in records[0]:
            last.plot(*series(f"{layer}/band_lower"), f"C{index}-")
            last.plot(*series(f"{layer}/band_upper"), f"C{index}--")
            last.set(title="Band edges (upper dashed), over its level", xlabel="step", yscale="log")
        else:
            last.plot(*series(f"{layer}/never_flipped"), f"C{index}.-")
            last.set(title="Fraction of weights that never flipped", xlabel="step")
    loss.set(title="Training loss", yscale="log")
    validation.set(title=f"Validation {title}")
    flips.set(title="Fraction of weights flipped in a step", xlabel="step")
    flips.set_yscale("symlog", linthresh=1e-5)
    flips.set_ylim(bottom=0)
    if layers:
        flips.legend(fontsize="small")
    figure.savefig(path, dpi=90)


def may_write(path: Path) -> bool:
    """Whether `path` is free, or holds a picture that `evaluate` drew."""
    with contextlib.suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == _SOFTWARE
    return not path.exists()


def confusion(labels: np.ndarray, predicted: np.ndarray, names: Sequence[str | None], path: Path) -> None:
    """Draws the confusion matrix. Of many classes, it shows those that take part in the most mistakes."""
    present, wrong = np.union1d(labels, predicted), labels != predicted
    mistakes = np.bincount(np.concatenate([labels[wrong], predicted[wrong]]), minlength=len(names))[present]
    worst = np.argsort(-mistakes, kind="stable")[:MOST_CLASSES]
    shown = np.sort(present[worst])
    counts = np.array([np.bincount(predicted[labels == label], minlength=len(names)) for label in shown])
    counts, fractions = counts[:, shown], counts[:, shown] / counts.sum(1, keepdims=True).clip(1)

    side = 3.5 + 0.35 * len(shown)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1), label="Fraction of the true class", shrink=0.7
    )
    for row, column in np.argwhere(counts).tolist():
        colour = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize="small")
    ticks = [name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}" for name in (str(names[i]) for i in shown)]
    axes.set_xticks(range(len(shown)), ticks, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(shown)), ticks, parse_math=False)
    part = f", the {len(shown)} most confused of {len(present)} classes" if len(shown) < len(present) else ""
    axes.set(xlabel="Predicted", ylabel="True", title=f"Accuracy {1 - wrong.mean():.2%}{part}")
    _save(figure, path)


def predicted_against_true(labels: np.ndarray, predicted: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    axes.plot(labels, predicted, ".", alpha=float(np.clip(30 / len(labels) ** 0.5, 0.05, 0.7)))
    axes.axline((labels[0], labels[0]), slope=1, color="black", linewidth=1)
    axes.set(xlabel="True", ylabel="Predicted")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The printed table has every name in full.
        figure.savefig(path, dpi=90, metadata={"Software": _SOFTWARE} if path.suffix.lower() == ".png" else None)
