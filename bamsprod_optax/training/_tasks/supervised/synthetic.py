"""More rows for a small table: mixtures of its own, labelled by a linear model and boosted trees.

On its own rows alone, a network takes noise and irrelevant columns for signal long before it matches the trees.
"""

import warnings
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import threadpoolctl
from scipy import optimize, sparse
from sklearn import base, dummy, ensemble, linear_model, preprocessing

from bamsprod_optax.training._data import bins
from bamsprod_optax.training._data.coding import Coding
from bamsprod_optax.training._data.examples import Split
from bamsprod_optax.training._tasks.supervised.description import Description

ROWS = 40_000
_MOST_SWAPPED = 0.4  # of a row's cells, which come from a second row
_FOLDS, _TREE_BINS, _PENALTIES = 3, 255, np.logspace(-2, 3, 11)
_SIGNIFICANT, _FLAG_SIZE = 4, 4  # in standard errors; a larger flag's weight is penalised less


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


def _beyond_cuts(rows: np.ndarray, coding: Coding) -> sparse.csc_array:
    """For each cut, a flag for the rows on its smaller side."""
    sides = (x[:, None] > np.float32(edges[1:-1]) for x, edges in zip(rows.T, coding.edges, strict=True))
    return sparse.hstack([sparse.csc_array(above ^ (above.mean(0) > 0.5)) for above in sides], "csc", float)


def _are_biased(flags: sparse.csc_array, errors: np.ndarray) -> np.ndarray:
    """Whether the errors of each flag's rows are biased beyond chance, and not through a few large ones alone."""
    counts, squared_sums = flags.T @ np.ones_like(errors), (flags.T @ errors) ** 2
    is_large = squared_sums > _SIGNIFICANT**2 * counts * errors.var(0)
    is_common = squared_sums > np.minimum(_SIGNIFICANT**2, 0.7 * counts) * (flags.T @ errors**2)
    return (is_large & is_common).any(1)


def _fit(model: Any, x: Any, targets: np.ndarray, fitted: np.ndarray) -> Callable[[Any], np.ndarray]:
    """Fits a model to some rows. The result gives quantities or probabilities, in the columns of `targets`."""
    if targets.shape[1] == 1:
        model = base.clone(model).fit(x[fitted], targets[fitted, 0])
        return lambda rows: model.predict(x[rows])[:, None]
    one_hot = np.unique(targets[fitted], axis=0)[::-1]  # These rows may lack some classes.
    model = (base.clone(model) if len(one_hot) > 1 else dummy.DummyClassifier()).fit(
        x[fitted], targets[fitted].argmax(1)
    )
    return lambda rows: model.predict_proba(x[rows]) @ one_hot


def _teachers(rows: np.ndarray, targets: np.ndarray, coding: Coding, seed: int) -> Callable:
    """A function from the rows to fit and those to label, to each teacher's outputs along the last axis."""
    numbers, flags = _linear_inputs(rows, coding), _beyond_cuts(rows, coding)
    binned, is_regression = _tree_inputs(rows, len(targets), coding), targets.shape[1] == 1
    linear = linear_model.RidgeCV(_PENALTIES) if is_regression else linear_model.LogisticRegression(max_iter=300)
    is_tiny = len(targets) < 200  # The trees pass over a category with under ten rows, but split on its index.
    trees = (ensemble.HistGradientBoostingRegressor if is_regression else ensemble.HistGradientBoostingClassifier)(
        max_features=0.4,
        min_samples_leaf=2 if is_tiny else 5,
        categorical_features=[0 < count < _TREE_BINS and not is_tiny for count in coding.category_counts],
        early_stopping=False,
        random_state=seed,
    )

    def teach(fitted: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        line = _fit(linear, numbers, targets, fitted)
        # On noisy data the trees get little weight, so the linear model needs the thresholds that it clearly misses.
        if (is_missed := _are_biased(flags[fitted], targets[fitted] - line(fitted))).any():
            line = _fit(linear, sparse.hstack([numbers, _FLAG_SIZE * flags[:, is_missed]], "csr"), targets, fitted)
        found = [line(wanted), _fit(trees, binned, targets, fitted)(wanted)]
        if is_regression:  # Trees that start from the linear model follow a tail.
            found.append(found[0] + _fit(trees, binned, targets - line(np.arange(len(targets))), fitted)(wanted))
        return np.stack(found, -1)

    return teach


def extend(real: Split, description: Description, seed: int) -> Split:
    """Appends synthetic rows. Classes become probabilities. Cross-validation weighs the teachers."""
    rows, order = np.concatenate([real.inputs, _mixed_rows(real.inputs, seed)]), np.arange(len(real.labels))
    coding, outputs = cast(Coding, description.preprocessing), description.task.outputs
    are_classes = bool(description.classes)
    targets = np.eye(outputs)[real.labels] if are_classes else real.labels[:, None].astype(float)
    teach = _teachers(rows, targets, coding, seed)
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
