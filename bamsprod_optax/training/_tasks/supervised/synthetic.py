"""More rows for a small table: mixtures of its own, labelled by a linear model and boosted trees.

On its own rows alone, a network takes noise and irrelevant columns for signal long before it matches the trees.
"""

import warnings
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import threadpoolctl
from scipy import optimize, sparse
from sklearn import ensemble, linear_model, preprocessing

from bamsprod_optax.training._data import bins
from bamsprod_optax.training._data.coding import Coding
from bamsprod_optax.training._data.examples import Split
from bamsprod_optax.training._tasks.supervised.description import Description

ROWS = 40_000
_MOST_SWAPPED = 0.4  # of a row's cells, which come from a second row
_FOLDS, _TREE_BINS = 3, 255


def _mixed_rows(inputs: np.ndarray, seed: int) -> np.ndarray:
    random = np.random.RandomState(seed)
    first, second = inputs[random.randint(len(inputs), size=(2, ROWS))]
    return np.where(random.uniform(size=first.shape) < random.uniform(0, _MOST_SWAPPED, (ROWS, 1)), second, first)


def _linear_inputs(rows: np.ndarray, coding: Coding) -> sparse.csr_array:
    """Standardized numbers, and a flag for each category and for each column's missing and clipped values."""
    low, high, *_ = np.array(coding.shortcut, np.float32).T
    kinds = np.select([np.array(coding.category_counts) > 0, np.isnan(rows), rows < low, rows > high], [rows, 1, 2, 3])
    numbers = sparse.csr_array(np.asarray(coding.standardized(rows)))
    return sparse.hstack([numbers, preprocessing.OneHotEncoder().fit_transform(kinds)], "csr", float)


def _tree_inputs(rows: np.ndarray, real: int, coding: Coding) -> np.ndarray:
    """Each number's bin, or -1 if it is missing. The trees' own quantiles would miss a cut near a column's end."""
    columns = []
    for x, edges in zip(rows.T, coding.edges, strict=True):
        if edges and len(present := x[:real][~np.isnan(x[:real])]):
            cuts = np.union1d(bins.quantile_edges(present, _TREE_BINS - bins.BINS)[1:-1], np.float32(edges[1:-1]))
            x = np.where(np.isnan(x), np.nan, np.searchsorted(cuts, x))
        columns.append(np.nan_to_num(x, nan=-1))
    return np.stack(columns, 1)


def _teachers(rows: np.ndarray, labels: np.ndarray, coding: Coding, outputs: int, seed: int) -> Callable:
    """A function from the rows to fit and those to label, to each teacher's outputs along the last axis."""
    for_linear, for_trees = _linear_inputs(rows, coding), _tree_inputs(rows, len(labels), coding)
    options: dict[str, Any] = {
        "max_features": 0.4,
        "min_samples_leaf": 5,
        "early_stopping": False,
        "random_state": seed,
    }
    options["categorical_features"] = [0 < count < _TREE_BINS for count in coding.category_counts]

    def regress(fitted: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """A linear model, trees, and trees that start from the linear model and so follow a tail."""

        def boosted(start: np.ndarray) -> np.ndarray:
            trees = ensemble.HistGradientBoostingRegressor(**options)
            trees.fit(for_trees[fitted], labels[fitted] - start[fitted])
            return start[wanted] + trees.predict(for_trees[wanted])

        ridge = linear_model.RidgeCV(np.logspace(-2, 3, 11))
        linear = ridge.fit(for_linear[fitted], labels[fitted]).predict(for_linear)
        return np.stack([linear[wanted], boosted(0 * linear), boosted(linear)], -1)[:, None]

    def classify(fitted: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        one_hot = np.eye(outputs)[np.unique(labels[fitted])]  # These rows may lack some classes.

        def probabilities(model: Any, x: np.ndarray) -> np.ndarray:
            if len(one_hot) == 1:
                return one_hot.repeat(len(wanted), 0)
            return model.fit(x[fitted], labels[fitted]).predict_proba(x[wanted]) @ one_hot

        linear, trees = (
            linear_model.LogisticRegression(max_iter=300),
            ensemble.HistGradientBoostingClassifier(**options),
        )
        return np.stack([probabilities(linear, for_linear), probabilities(trees, for_trees)], -1)

    return classify if labels.dtype.kind == "i" else regress


def extend(real: Split, description: Description, seed: int) -> Split:
    """Appends synthetic rows. Classes become probabilities. Cross-validation weighs the teachers."""
    rows, order = np.concatenate([real.inputs, _mixed_rows(real.inputs, seed)]), np.arange(len(real.labels))
    coding, outputs = cast(Coding, description.preprocessing), description.task.outputs
    are_classes = bool(description.classes)
    targets = np.eye(outputs)[real.labels] if are_classes else real.labels[:, None].astype(float)
    teach = _teachers(rows, real.labels if are_classes else targets[:, 0], coding, outputs, seed)
    # A linear model that has not converged merely gets less weight. More threads gain little, and stall a busy machine.
    with warnings.catch_warnings(action="ignore"), threadpoolctl.threadpool_limits(1):
        held_out = np.concatenate([teach(np.delete(order, fold), fold) for fold in np.array_split(order, _FOLDS)])
        taught = teach(order, np.arange(len(order), len(rows)))
    # Once they are scaled to sum to 1, these weights give the least squared error of any such blend.
    errors = (held_out - targets[..., None]).reshape(targets.size, -1)
    errors /= np.linalg.norm(errors) or 1
    weights = optimize.nnls(np.vstack([errors, np.ones(errors.shape[1])]), np.append(0 * targets, 1))[0]
    targets = np.concatenate([targets, taught @ weights / weights.sum()], dtype=np.float32)
    return Split(rows, targets if are_classes else targets[:, 0])
