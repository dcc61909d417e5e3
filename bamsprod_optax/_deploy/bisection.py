"""The search for each channel's threshold, for folded norms and for exported comparisons."""

from collections.abc import Callable

import numpy as np


def find_steps(is_set: Callable[[np.ndarray], np.ndarray], channels: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `first` and `flip` such that `is_set(n) == ((n >= first) != flip)` for every integer `|n| <= limit`.

    `is_set` takes one integer for each channel, and may change its answer only once along each.
    """
    low, high = np.full(channels, -limit, np.int64), np.full(channels, limit, np.int64)
    top = np.asarray(is_set(high))
    for _ in range((2 * limit).bit_length()):
        middle = (low + high) // 2
        reached = np.asarray(is_set(middle)) == top
        low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
    return high, ~top
