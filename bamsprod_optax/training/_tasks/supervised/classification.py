"""Classification: its loss, its scores and what the commands print."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import optax

from bamsprod_optax import distillation_loss
from bamsprod_optax.training._data.labels import Classes
from bamsprod_optax.training._messages import listed, print_table, warn
from bamsprod_optax.training._tasks.losses import cross_entropy
from bamsprod_optax.training._tasks.supervised import plot

TEMPERATURE = 2.0


@dataclasses.dataclass(frozen=True)
class Classification:
    """The model's outputs are logits."""

    classes: Classes
    name, picture = "classification", "confusion.png"

    @property
    def outputs(self) -> int:
        return len(self.classes.names)

    def loss(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """`labels` are indices, or rows of probabilities."""
        if labels.ndim == logits.ndim:
            return optax.softmax_cross_entropy(logits, labels)
        return cross_entropy(logits, labels)

    def distillation_loss(self, logits: jax.Array, teachers: jax.Array) -> jax.Array:
        return distillation_loss(logits, teachers, TEMPERATURE)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """An output that no label uses gets none."""
        logits = np.where([name is None for name in self.classes.names], -np.inf, logits)
        values = np.exp(logits - logits.max(1, keepdims=True))
        return values / values.sum(1, keepdims=True)

    def predictions(self, logits: np.ndarray) -> np.ndarray:
        return self.probabilities(logits).argmax(1)

    def validation_scores(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        chances = self.probabilities(logits)[np.arange(len(labels)), labels].clip(1e-12)
        accuracy = np.mean(self.predictions(logits) == labels)
        return {"validation_loss": float(-np.log(chances).mean()), "validation_accuracy": float(accuracy)}

    def cells(self, logits: np.ndarray) -> Iterator[tuple[object, ...]]:
        """What `predict` prints for each example: its class, and that class's probability."""
        return ((self.classes.names[row.argmax()], f"{row.max():.4f}") for row in self.probabilities(logits))

    def print_labels(self, training: np.ndarray, test: np.ndarray) -> None:
        counts = (np.bincount(labels, minlength=self.outputs).tolist() for labels in (training, test))
        rows = [row for row in zip(self.classes.names, *counts, strict=True) if row[0] is not None]
        print_table([("class", "training", "test"), *rows])
        if unseen := [name for name, count, _ in rows if not count]:
            warn(f"there are no training examples of {listed(unseen)}. Add some, or check the classes' spelling.")

    def print_details(self, logits: np.ndarray, labels: np.ndarray) -> None:
        """Prints each class's accuracy."""
        right = labels[labels == self.predictions(logits)]
        counts, hits = (np.bincount(part, minlength=self.outputs) for part in (labels, right))
        rows = [(self.classes.names[i], counts[i], f"{hits[i] / counts[i]:.2%}") for i in np.flatnonzero(counts)]
        print_table([("class", "examples", "accuracy"), *rows], most=None)

    def draw(self, logits: np.ndarray, labels: np.ndarray, path: Path) -> None:
        plot.confusion(labels, self.predictions(logits), self.classes.names, path)
        print(f"Confusion matrix drawn in {path}")

    def print_score(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Prints the test score, and returns it."""
        print(f"Test accuracy: {(accuracy := np.mean(self.predictions(logits) == labels)):.2%}")
        return {"test_accuracy": float(accuracy)}
