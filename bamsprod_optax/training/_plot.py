"""One picture of a run."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def plot(records: list[dict[str, Any]], path: Path) -> None:
    def series(key: str) -> tuple[list[int], np.ndarray]:
        return [record["step"] for record in records], np.array([record[key] for record in records], float)

    figure = Figure(figsize=(9, 6), layout="constrained")
    (loss, accuracy), (flips, last) = figure.subplots(2, 2, sharex=True)
    loss.plot(*series("loss"), "k.-")
    accuracy.plot(*series("validation_accuracy"), "k.-")
    layers = [key.removesuffix("/flip_ratio") for key in records[0] if key.endswith("/flip_ratio")]
    for index, layer in enumerate(layers):
        flips.plot(*series(f"{layer}/flip_ratio"), f"C{index}.-", label=layer)
        if f"{layer}/band_lower" in records[0]:
            last.plot(*series(f"{layer}/band_lower"), f"C{index}-")
            last.plot(*series(f"{layer}/band_upper"), f"C{index}--")
            last.set(title="Band edges (upper dashed), over its level", xlabel="step", yscale="log")
        else:
            last.plot(*series(f"{layer}/never_flipped"), f"C{index}.-")
            last.set(title="Share of weights that never flipped", xlabel="step")
    loss.set(title="Training loss", yscale="log")
    accuracy.set(title="Validation accuracy")
    flips.set(title="Share of weights flipped in a step", xlabel="step")
    flips.set_yscale("symlog", linthresh=1e-5)
    flips.set_ylim(bottom=0)
    flips.legend(fontsize="small")
    figure.savefig(path, dpi=90)
