"""What each binary layer of a model sees when it runs on a sample."""

import collections
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._model import batch_stats
from bamsprod_optax._model.batch_stats import Tally
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Kernel, Network
from bamsprod_optax._optim import layers
from bamsprod_optax._quant.activations import LSQModule
from bamsprod_optax._quant.encoding import Quantizer, outputs_last


def _quantized(quantizer: Quantizer | None, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`quantizer(x)`, and the fraction of `x` through which it passes no gradient."""
    value, slope = jax.jvp(quantizer or (lambda x: x), (x,), (jnp.ones_like(x),))
    return value, jnp.mean(jnp.abs(slope) < 1e-3)


def _stuck_fraction(quantizer: Quantizer | None, latent: jax.Array, kernel: Kernel | None) -> jax.Array:
    """The fraction of latent weights that get no gradient. LSQ clips some by design, and they move its step."""
    if isinstance(quantizer, LSQModule):
        return jnp.zeros(())
    return _quantized(quantizer, outputs_last(latent, kernel.contracted, kernel.as_matrix) if kernel else latent)[1]


def stack_of(network: Network, path: str) -> layers.Shape:
    """The leading axes on which a binary layer's kernel is stacked."""
    kernel = network.kernels[path]
    shape = network.shapes[kernel.name].shape
    depth = len(shape) - len(kernel.shape)
    return shape[:depth] if shape[depth:] == kernel.shape else ()


def _checksum(latent: jax.Array, stack: layers.Shape = ()) -> jax.Array:
    """Tells the layers of a stack apart. Sums of integers do not depend on their order."""
    bits = jax.lax.bitcast_convert_type(latent.astype(jnp.float32), jnp.uint32)
    return bits.sum(tuple(range(len(stack), bits.ndim)), jnp.uint32)


def _layer_with(checksum: int, network: Network, arrays: Arrays, path: str) -> str:
    """The layer of a stack that has this kernel, or the whole stack if that is not just one."""
    stack = stack_of(network, path) if path in network.kernels else ()
    if not stack:
        return path
    found = np.flatnonzero(np.asarray(_checksum(arrays[network.kernels[path].name], stack)) == checksum)
    return layers.names(path, stack)[found[0]] if len(found) == 1 else path


def observe(network: Network, arrays: Arrays, sample: Call) -> tuple[dict[str, dict[str, float]], dict[str, Tally]]:
    """Returns each binary layer's measured fractions, and the sample's batch statistics."""
    # `scan`, `vmap` and `shard_map` run one call in parts. Those with the same kernel are judged together.
    parts: dict[str, dict[tuple[int, int], list[Arrays]]] = {}
    sites = itertools.count()

    def keep(path: str, site: int, kernel: jax.Array, part: Arrays) -> np.bool:
        parts[path][site, int(kernel)].append(jax.device_get(part))
        return np.True_

    def observer(path: str, layer: Any, x: jax.Array, latent: jax.Array, y: jax.Array) -> jax.Array:
        x = jnp.asarray(x, float)
        signs, blocked = _quantized(layer.input_quantizer, x)
        rows = tuple(range(x.ndim - 1))
        stuck = _stuck_fraction(layer.kernel_quantizer, latent, network.kernels.get(path))
        part = dict(nan=jnp.isnan(x).mean(), blocked=blocked, stuck=stuck)
        part |= dict(low=signs.min(rows), high=signs.max(rows), binary=jnp.all(jnp.abs(signs) == 1))
        parts.setdefault(path, collections.defaultdict(list))
        # `nn.scan` refuses a callback with effects. A pure one runs because the layer's output depends on it.
        callback = functools.partial(keep, path, next(sites))
        operands = jax.lax.stop_gradient((_checksum(latent), part))
        kept = jax.pure_callback(callback, jax.ShapeDtypeStruct((), bool), *operands, vmap_method="sequential")
        return jnp.where(kept, y, jnp.zeros_like(y))

    def fractions(parts: list[Arrays]) -> dict[str, float]:
        whole = jax.tree.map(lambda *values: np.array(values, np.float64), *parts)
        constant = np.mean(whole["low"].min(0) == whole["high"].max(0)) * whole["binary"].all()
        return {name: whole[name].mean() for name in ("nan", "blocked", "stuck")} | {"constant": constant}

    @jax.jit
    def measure(arrays: Arrays, sample: Call) -> tuple[dict[str, Tally], list[jax.Array]]:
        # With the batch's own statistics, stale ones are not mistaken for another fault.
        outputs, state = network.apply(arrays, sample, observer, measure=True)
        return batch_stats.tallies(network, state), Call.of((outputs, state), {}).arrays

    fresh = jax.device_get(jax.block_until_ready(measure(arrays, sample))[0])
    calls = collections.defaultdict(list)
    for path, found in parts.items():
        for (_, checksum), call in found.items():
            calls[_layer_with(checksum, network, arrays, path)].append(fractions(call))
    # A layer may be called more than once. Its worst call counts.
    return {path: jax.tree.map(lambda *values: max(values), *found) for path, found in calls.items()}, fresh
