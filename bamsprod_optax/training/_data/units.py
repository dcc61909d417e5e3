"""The range of the inputs, how to normalise them, and whether other inputs are in the same units.

Each figure is given once for images, and for each column of a table.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bamsprod_optax.training._data.examples import Names, chunks, some, warn

Values = tuple[float, ...]
_STRAYS = 2  # distinct no-data values that are looked for at each end


class Units(NamedTuple):
    low: Values
    high: Values
    centre: Values
    spread: Values
    clip: bool  # whether the model holds its inputs to within two spreads of [low, high]


def _blocks(inputs: np.ndarray) -> Iterator[np.ndarray]:
    return (chunk if chunk.ndim == 2 else chunk.reshape(-1, 1) for chunk in chunks(inputs))


def _range(inputs: np.ndarray, above: float | np.ndarray = -np.inf, below: float | np.ndarray = np.inf) -> np.ndarray:
    """The least value over `above`, and the greatest under `below`."""
    found = np.array(
        [(np.where(x > above, x, np.inf).min(0), np.where(x < below, x, -np.inf).max(0)) for x in _blocks(inputs)],
        float,
    )
    return np.stack([found[:, 0].min(0), found[:, 1].max(0)])


def _moments(inputs: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of the values in [low, high]."""
    sums = np.zeros((3, len(low)))
    for x in _blocks(inputs):
        inside = (x >= low) & (x <= high)
        above = (x - low) * inside  # Measured from `low`, so that a large offset does not swamp the variance.
        sums += inside.sum(0), above.sum(0), np.square(above).sum(0)
    mean, square = sums[1:] / sums[0]
    return low + mean, np.sqrt(np.maximum(square - mean**2, 0))


def _without_strays(inputs: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """The range without its outermost values, where they lie over three times its width from it."""
    ranges, found = [whole], whole
    for _ in range(_STRAYS):
        ranges.append(_range(inputs, *ranges[-1]))
    for a, b in itertools.product(range(_STRAYS + 1), repeat=2):
        low, high = ranges[a][0], ranges[b][1]
        with np.errstate(invalid="ignore"):
            gap = np.minimum(low - ranges[a - 1][0] if a else np.inf, ranges[b - 1][1] - high if b else np.inf)
            narrower = (low < high) & (gap > 3 * (high - low)) & (high - low < found[1] - found[0])
        found = np.where(narrower, [low, high], found)
    return found


def _names(inputs: np.ndarray, columns: Names | None) -> list[str]:
    return [f"column {name!r}" for name in columns or range(inputs.shape[1])] if inputs.ndim == 2 else ["the images"]


def measure(inputs: np.ndarray, columns: Names | None, strays: bool = True) -> Units:
    """With `strays`, no-data values are named and left out."""
    whole = kept = _range(inputs)
    (mean, deviation), names = _moments(inputs, *whole), _names(inputs, columns)
    if strays and ((core := _without_strays(inputs, whole)) != whole).any():
        moments = _moments(inputs, *core)
        ruined = deviation > 3 * moments[1]
        kept, (mean, deviation) = np.where(ruined, core, whole), np.where(ruined, moments, (mean, deviation))
        for index in np.flatnonzero(ruined)[:10]:
            values = " and ".join(f"{value:.7g}" for value in whole[:, index] if value not in kept[:, index])
            warn(
                f"{values} in {names[index]} looks like a no-data value: the rest lies in [{kept[0, index]:.7g}, "
                f"{kept[1, index]:.7g}]. It is left out of the normalisation, and read as just outside that range."
            )
    # A power of two, and a centre on a coarse grid, keep sums of whole pixel values exact in any order.
    spread = 2.0 ** np.round(np.log2(np.where(deviation > 0, deviation, 1)))
    centre = np.round(8 * mean / spread) * spread / 8
    if (coarse := np.spacing(np.abs(centre).astype(np.float32)) > spread / 4).any():
        warn(f"float32 cannot resolve the changes in {some(np.array(names)[coarse])}. Subtract the usual value.")
    low, high, centres, spreads = (tuple(values.tolist()) for values in (*kept, centre, spread))
    return Units(low, high, centres, spreads, bool((kept != whole).any()))


def compare(inputs: np.ndarray, units: Units, columns: Names | None, what: object) -> None:
    """Warns of inputs that seem not to be in the units of the training data."""
    (least, most), (low, high, _, spread) = _range(inputs), np.array(units[:4])
    reach, sample = np.maximum(high - low, spread), inputs[:: -(-inputs.size // 2**20)]
    quantiles = (0.5, 0.5) if inputs.ndim == 2 else (0.02, 0.98)
    lower, upper = np.quantile(np.concatenate(list(_blocks(sample))), quantiles, 0)
    odd = (lower < low - reach / 2) | (upper > high + reach / 2)
    if not units.clip:
        odd |= (least < low - 10 * reach) | (most > high + 10 * reach)
    if inputs.ndim > 2 or len(inputs) >= 20:
        odd |= (least < most) & (most - least < spread / 4)
    for index in np.flatnonzero(odd)[:5]:
        warn(
            f"{what} seems to be in other units, or to hold a no-data value. For {_names(inputs, columns)[index]} it "
            f"spans [{least[index]:.7g}, {most[index]:.7g}], and the training data [{low[index]:.7g}, "
            f"{high[index]:.7g}]. Results on it cannot be trusted until it is converted."
        )


def black_and_white(units: Units) -> tuple[float, float]:
    """What a picture file's 0 and 255 become, for a model that was trained on arrays."""
    low, high = units.low[0], units.high[0]
    return next(((0.0, top) for top in (1.0, 255.0) if low >= 0 and top / 2 < high <= top), (low, high))
