"""Regression: its loss, its scores and what the commands print."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from bamsprod_optax.training._messages import print_table, warn
from bamsprod_optax.training._tasks.supervised import plot


def _rmse(values: np.ndarray | float, labels: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values - labels.astype(float)))))


@dataclasses.dataclass(frozen=True)
class Regression:
    """The model's one output is in the label's units."""

    mean: float  # of the training labels
    deviation: float
    name, picture, outputs = "regression", "predictions.png", 1

    @classmethod
    def of(cls, labels: np.ndarray) -> "Regression":
        regression = cls(float(labels.mean(dtype=float)), float(labels.std(dtype=float)))
        if np.spacing(np.float32(abs(regression.mean))) > regression.deviation / 100:
            warn("the labels vary too little beside their size for float32 to resolve. Subtract their usual value.")
        return regression

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """The squared error, as a fraction of the labels' variance."""
        return ((outputs[:, 0] - labels) / self.deviation) ** 2

    def distillation_loss(self, outputs: jax.Array, teachers: jax.Array) -> jax.Array:
        return self.loss(outputs, teachers[:, 0])

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """As `predict` prints them. Where the labels' spread is small beside their size, that takes more digits."""
        digits = 4 + max(int(np.log10(abs(self.mean) / self.deviation + 1)), 1)
        return np.array([np.format_float_positional(x, digits, fractional=False, trim="-") for x in outputs[:, 0]])

    def validation_scores(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        rmse = _rmse(outputs[:, 0], labels)
        return {"validation_loss": (rmse / self.deviation) ** 2, "validation_rmse": rmse}

    def cells(self, outputs: np.ndarray) -> Iterator[tuple[object, ...]]:
        """What `predict` prints for each example: its value."""
        return zip(self.predictions(outputs))

    def print_labels(self, training: np.ndarray, test: np.ndarray) -> None:
        figures = np.min, np.mean, np.max, np.std
        rows = [
            (name, *(f"{f(np.float64(y)):.6g}" for f in figures))
            for name, y in (("training", training), ("test", test))
        ]
        print_table([("label", "least", "mean", "most", "deviation"), *rows])

    def print_details(self, outputs: np.ndarray, labels: np.ndarray) -> None:
        errors = np.abs(outputs[:, 0] - labels.astype(float))
        print(f"Absolute error: mean {errors.mean():.5g}, median {np.median(errors):.5g}, most {errors.max():.5g}")

    def draw(self, outputs: np.ndarray, labels: np.ndarray, path: Path) -> None:
        plot.predicted_against_true(labels, outputs[:, 0], path)
        print(f"Predictions drawn in {path}")

    def print_score(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Prints the test scores, and returns them. R² is NaN if the labels are all equal."""
        for title, values in (("Predicting the training mean", self.mean), ("Test", outputs[:, 0])):
            rmse, deviation = _rmse(values, labels), float(labels.std(dtype=float))
            r2 = 1 - (rmse / deviation) ** 2 if deviation else np.nan
            print(f"{title}: RMSE {rmse:.5g}, R² {f'{r2:.4f}' if deviation else 'undefined'}")
        return {"test_rmse": rmse, "test_r2": r2}
