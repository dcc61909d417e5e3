"""Where a column of numbers is cut into bins."""

import numpy as np

BINS = 16
_FEWEST_ROWS = 3  # on each side of a decision tree's cut, and of a code
_MOST_CLASSES = 100  # The cost of a classification tree grows with them.


def quantile_edges(values: np.ndarray, bins: int = BINS) -> np.ndarray:
    """Returns the least value, up to `bins - 1` cuts that lie between distinct values, and the greatest value.

    The bins hold equal numbers of rows, except that a frequent value counts for one bin at most.
    """
    distinct, counts = np.unique(values, return_counts=True)
    below = np.arange(len(distinct) - 1)
    if len(distinct) > bins:
        weights = counts.astype(float)
        for _ in range(100):
            weights = np.minimum(counts, weights.sum() / bins)
        fractions = np.cumsum(weights) / weights.sum()
        below = np.unique(np.searchsorted(fractions[:-2], np.arange(1, bins) / bins - 1e-9))
    return _edges_above(distinct, below)


def _edges_above(distinct: np.ndarray, below: np.ndarray) -> np.ndarray:
    cuts = (distinct[below] / 2 + distinct[below + 1] / 2).astype(np.float32)
    cuts = np.where(cuts < distinct[below + 1], cuts, distinct[below])  # Neighbouring floats have none between them.
    return np.concatenate([distinct[:1], cuts, distinct[-1:]])


def supervised_edges(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """As `quantile_edges`, but up to half of the cuts are those of a decision tree on this column alone.

    So a cut can lie anywhere, however few rows are beyond it. Labels that are integers are classes.
    """
    from sklearn import tree  # It takes a second to import, and only training on a table needs it.

    distinct, ranks = np.unique(values, return_inverse=True)  # A tree takes values closer than 1e-7 as equal.
    if len(distinct) <= BINS:
        return quantile_edges(values)
    size = {"max_leaf_nodes": BINS // 2 + 1, "min_samples_leaf": _FEWEST_ROWS, "random_state": 0}
    if labels.dtype.kind == "i" and labels.max() < _MOST_CLASSES:
        fitted = tree.DecisionTreeClassifier(criterion="entropy", **size).fit(ranks[:, None], labels).tree_
    else:
        scaled = (labels - labels.mean(dtype=float)) / (labels.std(dtype=float) or 1)
        fitted = tree.DecisionTreeRegressor(**size).fit(ranks[:, None], scaled).tree_
    below = fitted.threshold[fitted.feature >= 0].astype(int)
    cuts = quantile_edges(values, BINS - len(below))[1:-1]
    return _edges_above(distinct, np.union1d(below, np.searchsorted(distinct, cuts, "right") - 1))


def _without_low_codes(distinct: np.ndarray, is_repeated: np.ndarray) -> float:
    gaps = np.diff(distinct)[: min(len(distinct) // 2, max(len(distinct) - 3, 0))]
    beyond_the_range = gaps > distinct[-1] - distinct[1 : len(gaps) + 1]
    beyond_the_quartiles = gaps > np.ptp(np.quantile(distinct, (0.25, 0.75)))
    is_code = beyond_the_range | (beyond_the_quartiles & np.logical_and.accumulate(is_repeated[: len(gaps)]))
    return distinct[np.flatnonzero(is_code).max(initial=-1) + 1]


def inner_range(values: np.ndarray) -> tuple[float, float]:
    """The range without codes such as -999.

    They lie further from the other values than those are wide. If they repeat, as a long tail's values do not, the
    distance between the quartiles is far enough.
    """
    distinct, counts = np.unique(values.astype(float), return_counts=True)
    is_repeated = counts >= _FEWEST_ROWS
    return _without_low_codes(distinct, is_repeated), -_without_low_codes(-distinct[::-1], is_repeated[::-1])
