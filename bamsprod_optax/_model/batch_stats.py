"""Batch-norm statistics, measured afresh.

Under `Network.apply(..., measure=True)`, each batch norm uses the batch's own statistics and adds them to a
`Tally`. That is one more batch statistic of the model, so it follows the norm through `scan`, `vmap` and `jit`.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Network, join

# The names of a tally's variables, beside the norm's own.
TALLY = "bamsprod_size", "bamsprod_mean", "bamsprod_var"


class Tally(NamedTuple):
    """The count, mean and variance of the values that each channel has seen."""

    size: jax.Array
    mean: jax.Array
    var: jax.Array

    @staticmethod
    def empty(like: jax.Array) -> "Tally":
        return Tally(*[jnp.zeros_like(like, jnp.promote_types(like.dtype, jnp.float32))] * 3)

    def pool(self, other: "Tally") -> "Tally":
        """The statistics of both sets of values together."""
        size = self.size + other.size
        weight, gap = other.size / size.clip(1), other.mean - self.mean
        var = (1 - weight) * self.var + weight * other.var + weight * (1 - weight) * gap**2
        return Tally(size, self.mean + weight * gap, var)


def _is_bound(axis_name: Hashable) -> bool:
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return False
    return True


def observe(norm: Any, x: jax.Array, mask: jax.Array | None, tally: Tally) -> tuple[Tally, Tally]:
    """The statistics of one call of `norm`, and `tally` with them added."""
    features = np.lib.array_utils.normalize_axis_tuple(norm.axis, x.ndim)
    axes = tuple(axis for axis in range(x.ndim) if axis not in features)
    # An axis that the model does not bind itself splits the batch in training. Here the batch is whole.
    devices = tuple(filter(_is_bound, jax.tree.leaves(norm.axis_name)))
    x = jnp.asarray(x, tally.mean.dtype)

    def total(values: jax.Array) -> jax.Array:
        sums = (values if mask is None else jnp.where(mask, values, 0)).sum(axes, keepdims=True)
        return jax.lax.psum(sums, devices) if devices else sums

    size = total(jnp.ones_like(x))
    mean = total(x) / size.clip(1)
    batch = Tally(*(part.reshape(tally.mean.shape) for part in (size, mean, total((x - mean) ** 2) / size.clip(1))))
    return batch, tally.pool(batch)


def tallies(network: Network, state: Arrays) -> dict[str, Tally]:
    """Collects each norm's tally, by path, from the variables after a measuring call."""
    names = {path: [join(path, name) for name in TALLY] for path in network.norms}
    return {path: Tally(*(state[name] for name in parts)) for path, parts in names.items() if parts[0] in state}


def unmeasured(network: Network, arrays: Arrays, call: Call, measured: Mapping[str, Tally]) -> list[str]:
    """The norms whose statistics the model uses, but which measured nothing."""
    unused = [path for path in network.norms if path not in measured or not np.any(measured[path].size)]
    read = network.trace(arrays, call).read if unused else ()
    return [path for path in unused if join(path, "mean") in read]


def as_batches(data: Any) -> Iterator[tuple]:
    """Yields each batch as a tuple of inputs. One array, or one dict of arrays, is a single batch."""
    empty = True
    for batch in [data] if hasattr(data, "shape") or isinstance(data, Mapping) else data:
        inputs, empty = batch if isinstance(batch, tuple) else (batch,), False
        if Call.of(inputs, {}).examples == 0:
            raise ValueError("A batch is empty, so it has no statistics. Leave it out.")
        yield inputs
    if empty:
        raise ValueError("`batches` is empty. Pass an array of inputs, or an iterable of such arrays.")


def reestimate(network: Network, arrays: Arrays, batches: Iterable[Call]) -> Arrays:
    """Each batch norm's mean and variance over all its calls on all the batches, by name."""

    @jax.jit
    def measure(arrays: Arrays, call: Call) -> dict[str, Tally]:
        return tallies(network, network.apply(arrays, call, measure=True)[1])

    pooled: dict[str, Tally] = {}
    for call in batches:
        for path, tally in jax.tree.map(lambda x: np.asarray(x, np.float64), measure(arrays, call)).items():
            pooled[path] = pooled[path].pool(tally) if path in pooled else tally
    if missed := unmeasured(network, arrays, call, pooled):
        raise ValueError(
            f"The statistics of {missed} could not be measured, so nothing was changed. A norm must run Flax's "
            "`BatchNorm.__call__`, and the transforms around it must pass changed batch statistics out, as in training."
        )
    result = {}
    for path, tally in pooled.items():
        for name, value in ((join(path, "mean"), tally.mean), (join(path, "var"), tally.var)):
            if not np.isfinite(np.asarray(value)).all():
                raise ValueError(f"The input of {path!r} is not finite, so nothing was changed. Run `diagnose`.")
            old = arrays[name]
            place = old.sharding if getattr(old, "committed", False) else None
            result[name] = jax.device_put(np.where(tally.size > 0, value, old).astype(old.dtype), place)
    return result
