"""Normalises pictures as a whole and sensor windows by channel, and notices data in other units."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax.training._data.bins import quantile_edges
from bamsprod_optax.training._data.coding import Values
from bamsprod_optax.training._data.examples import Shape, chunks
from bamsprod_optax.training._messages import warn

_OUTLYING = 8  # widths of the inner quantile bins


@dataclasses.dataclass(frozen=True)
class Units:
    """Each tuple has one value, or one for each channel of a window, or in version 1 each column of a table."""

    low: Values
    high: Values
    centre: Values
    spread: Values
    clip: bool = False  # Version 1: inputs are held to within two spreads of [low, high].
    compress: bool = False  # Beyond [low, high], inputs grow as a logarithm, so outliers cannot drown the rest.

    def _along(self, values: Values, ndim: int) -> float | np.ndarray:
        """The values in a shape that broadcasts over a batch."""
        return values[0] if len(values) == 1 else np.float32(values).reshape((1, -1) if ndim == 2 else (1, 1, -1, 1))

    def __call__(self, x: jax.Array) -> jax.Array:
        low, high, centre, spread = (self._along(each, x.ndim) for each in dataclasses.astuple(self)[:4])
        if self.compress:
            inside = jnp.clip(x, low, high)
            excess = jnp.clip((x - inside) / spread, -1e30, 1e30)
            return (inside - centre) / spread + jnp.sign(excess) * jnp.log1p(jnp.abs(excess))
        return ((jnp.clip(x, low - 2 * spread, high + 2 * spread) if self.clip else x) - centre) / spread

    def sample(self, count: int, shape: Shape) -> np.ndarray:
        """Synthetic inputs, on the grid that keeps the first layer's sums exact."""
        steps = np.random.RandomState(0).randint(-16, 17, (count, *shape))
        centre, spread = (self._along(each, steps.ndim) for each in (self.centre, self.spread))
        values = centre + spread * steps / 8
        if self.compress:
            values = np.clip(values, self._along(self.low, steps.ndim), self._along(self.high, steps.ndim))
        return values.astype(np.float32)

    def ranges(self) -> np.ndarray:
        """The least and the greatest value, and the spread."""
        return np.array([self.low, self.high, self.spread])

    def black_and_white(self) -> tuple[float, float]:
        """What a picture file's 0 and 255 become, for a model that was trained on arrays."""
        low, high = min(self.low), max(self.high)
        return next(((0.0, top) for top in (1.0, 255.0) if low >= 0 and top / 2 < high <= top), (low, high))


def _sampled_values(inputs: np.ndarray, groups: int) -> np.ndarray:
    """About a million values from all over the inputs, in one column for each group."""
    return np.asarray(inputs[:: -(-inputs.size // 2**20)], np.float32).reshape(-1, groups)


def _fences(values: np.ndarray) -> tuple[float, float]:
    """The limits beyond which a value would swamp the standard deviation, as a no-data code does."""
    edges = quantile_edges(values).astype(float)
    low, high = (edges[2], edges[-3]) if len(edges) > 8 else (-np.inf, np.inf)
    return low - _OUTLYING * (high - low), high + _OUTLYING * (high - low)


def measure(inputs: np.ndarray, by_channel: bool, robust: bool = True) -> Units:
    """Measures the training inputs. With `robust`, outliers count for neither the range nor the moments."""
    groups = inputs.shape[-2] if by_channel else 1
    sample = _sampled_values(inputs, groups)
    below, above = np.array([_fences(x) for x in sample.T]).T if robust else (-np.inf, np.inf)
    origin = np.median(sample, 0).astype(float)  # A large offset must not swamp the variance.
    sums, low, high = np.zeros((3, groups)), np.full(groups, np.inf), np.full(groups, -np.inf)
    for x in (chunk.reshape(-1, groups) for chunk in chunks(inputs)):
        inside = (x >= below) & (x <= above)
        offsets = (x - origin) * inside
        sums += inside.sum(0), offsets.sum(0), np.square(offsets).sum(0)
        low = np.minimum(low, x.min(0, where=inside, initial=np.inf))
        high = np.maximum(high, x.max(0, where=inside, initial=-np.inf))
    mean, square = sums[1:] / sums[0]
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    # A power of two, and a centre on a coarse grid, keep sums of whole pixel values exact in any order.
    spread = 2.0 ** np.round(np.log2(np.where(deviation > 0, deviation, 1)))
    centre = np.round(8 * (origin + mean) / spread) * spread / 8
    if (np.spacing(np.abs(centre).astype(np.float32)) > spread / 4).any():
        warn("the inputs vary too little beside their size for float32 to resolve. Subtract their usual value.")
    # A channel that is constant in training has no spread to go by, should it vary later.
    compress = bool(sums[0].sum() < inputs.size or (deviation == 0).any())
    lows, highs, centres, spreads = (tuple(values.tolist()) for values in (low, high, centre, spread))
    return Units(lows, highs, centres, spreads, compress=compress)


def warn_of_other_units(inputs: np.ndarray, ranges: np.ndarray, names: list[str], source: object) -> None:
    """Warns of inputs that mostly lie far outside the training range, or that fill only a sliver of it."""
    (low, high, spread), is_whole_picture = ranges, inputs.ndim > 2 and len(names) == 1
    for index, values in enumerate(_sampled_values(inputs, len(names)).T):
        if not len(values := values[~np.isnan(values)].astype(float)) or low[index] == high[index]:
            continue
        lower, upper = np.quantile(values, (0.02, 0.98) if is_whole_picture else (0.5, 0.5))
        margin = (high[index] - low[index]) / 2
        is_sliver = (is_whole_picture or len(np.unique(values)) >= 20) and 0 < np.ptp(values) < spread[index] / 4
        if lower < low[index] - margin or upper > high[index] + margin or is_sliver:
            return warn(
                f"{source} seems to be in other units. For {names[index]} it spans [{values.min():.7g}, "
                f"{values.max():.7g}], and the training data [{low[index]:.7g}, {high[index]:.7g}]. "
                "Results on it cannot be trusted until it is converted."
            )
