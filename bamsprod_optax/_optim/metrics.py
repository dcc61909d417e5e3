"""Numbers that show what training does to each binary kernel."""

import math
from collections.abc import Iterator
from types import UnionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks, stacks
from bamsprod_optax._optim.band import WithBandState
from bamsprod_optax._optim.stacks import Shape
from bamsprod_optax._optim.transforms import ScaleByBAMSProdState

Shares = dict[str, jax.Array]  # each with a value per layer of a stack

OPEN = 1e12  # stands for an infinite edge, which loggers refuse
WINDOW = 15
_EVER_FLIPPED = np.uint16(1 << WINDOW)
_RECENT_FLIPS = np.uint16(_EVER_FLIPPED - 1)


class TrackFlipsState(NamedTuple):
    """The state of `track_flips`."""

    count: jax.Array  # type: ignore[assignment]
    history: optax.Params  # per weight, bit `i` is a flip `i` steps ago, and the top bit any flip at all


def track_flips(binary: masks.Mask = None) -> optax.GradientTransformationExtraArgs:
    """Records sign flips for `metrics` and `diagnose`, in 2 bytes a parameter, and changes no update.

    It works with any optimizer. Chain it last, after the projection.

    Args:
        binary: Which leaves are binary; see `binary_mask`.
    """

    def init(params: optax.Params) -> TrackFlipsState:
        masks.warn_if_none(masks.binary_flags(params, binary))
        return TrackFlipsState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params, jnp.uint16))

    def record(history: jax.Array, change: jax.Array, weights: jax.Array, flag: bool) -> jax.Array:
        if not flag:
            return history
        flipped = (weights >= 0) != (optax.apply_updates(weights, change) >= 0)  # type: ignore[operator]
        return history << 1 | history & _EVER_FLIPPED | jnp.where(flipped, _EVER_FLIPPED | 1, np.uint16(0))

    def update(
        updates: optax.Updates, state: TrackFlipsState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, TrackFlipsState]:
        _checks.needs_params(params, "track_flips")
        history = jax.tree.map(record, state.history, updates, params, masks.binary_mask(params, binary))
        return updates, TrackFlipsState(jnp.asarray(optax.safe_increment(state.count)), history)

    return optax.GradientTransformationExtraArgs(init, update)


def states(opt_state: optax.OptState | None, kind: type | UnionType) -> list[Any]:
    """Returns the states of one kind, however deeply an optimizer nests them."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def band_states(opt_state: optax.OptState | None) -> list[WithBandState]:
    """The state of every band, whether `with_band` or `scale_by_bamsprod` holds it."""
    found = states(opt_state, ScaleByBAMSProdState | WithBandState)
    return [state if isinstance(state, WithBandState) else state.as_links() for state in found]


def flip_metrics(history: jax.Array, stack: Shape) -> Shares:
    """Returns each layer's shares of flipping weights, from the history that `track_flips` keeps."""
    return {
        "flip_ratio": stacks.mean(history & 1, stack),
        "never_flipped": stacks.mean(history < _EVER_FLIPPED, stack),
        "oscillating": stacks.mean(lax.population_count(history & _RECENT_FLIPS) >= 2, stack),
    }


def _weight_metrics(weights: jax.Array, stack: Shape) -> Shares:
    size = jnp.abs(weights).astype(jnp.float32)
    alpha = stacks.spread(stacks.mean(size, stack), stack, size)
    return {
        "saturated": stacks.mean(size >= 1 - 1e-6, stack),  # The projection can land one ulp short.
        "quantization_error": jnp.sqrt(stacks.mean(jnp.where(alpha == 0, 0, size / alpha - 1) ** 2, stack)),
    }


def _band_metrics(state: WithBandState, start: int, peak: jax.Array, stack: Shape) -> Shares:
    band, end = state.band, start + math.prod(stack)
    level, lower, upper = (vector[start:end] for vector in (band.level, band.lower, band.upper))
    v_hat = peak.astype(level.dtype) / state.moments.nu_correction[...]  # Indexing also unwraps an NNX variable.
    outside = (v_hat < stacks.spread(lower, stack, v_hat)) | (v_hat > stacks.spread(upper, stack, v_hat))
    return {
        "band_lower": jnp.minimum(jnp.where(level > 0, lower / level, 0), OPEN),
        "band_upper": jnp.minimum(upper / level, OPEN),
        "band_binds": stacks.mean(outside, stack),
    }


def _state_metrics(opt_state: optax.OptState | None, stack_of: dict[str, Shape]) -> Iterator[tuple[str, Shares]]:
    for state in states(opt_state, TrackFlipsState):
        for name, history in masks.by_name(state.history).items():
            if name in stack_of:
                yield name, flip_metrics(history, stack_of[name])
    for state in band_states(opt_state):
        peaks = masks.by_name(state.moments.nu_max)
        # An optimizer that was not told of the stacks has one band for each.
        shapes = [stack_of.get(name, ()) if state.band.binary[...].dtype != bool else () for name in peaks]
        if peaks.keys() & stack_of.keys():
            stacks.check_length(state.band.level, shapes, "band")
        for (name, peak), shape, start in zip(peaks.items(), shapes, stacks.offsets(shapes), strict=False):
            if name in stack_of:
                yield name, _band_metrics(state, start, peak, shape)


def metrics(
    params: optax.Params,
    opt_state: optax.OptState | None = None,
    *,
    binary: masks.Mask = None,
    stacked: stacks.Stacked = None,
) -> dict[str, jax.Array]:
    """Finite scalars for each binary kernel, keyed `layer/name`. Safe under `jit` and sharding.

    | Name | Meaning | Needs |
    |---|---|---|
    | `saturated` | share of weights at ±1 or beyond | |
    | `quantization_error` | RMS of `w - alpha * sign(w)`, over `alpha` | |
    | `flip_ratio` | share that the last step flipped | `track_flips` |
    | `never_flipped` | share that no step has flipped | `track_flips` |
    | `oscillating` | share flipped twice or more in the last 15 steps | `track_flips` |
    | `band_lower`, `band_upper` | the band's edges, over its level; 1e12 when open | a band |
    | `band_binds` | share whose `v_hat` lies outside the edges | a band |

    Args:
        params: The parameters, as the optimizer sees them.
        opt_state: The optimizer's state; for an `nnx.Optimizer`, its `opt_state`.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: As given to the optimizer. Each layer of a stack gets its own keys, such as `blocks/up[2]/saturated`.

    Examples:
        >>> params = {"dense": {"binary_kernel": jnp.array([0.01, 1.0])}}
        >>> tx = optax.chain(bamsprod(0.1), track_flips())
        >>> updates, state = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), params)
        >>> print(metrics(optax.apply_updates(params, updates), state)["dense/flip_ratio"])
        0.5
    """
    flags = masks.binary_flags(params, binary)
    masks.warn_if_none(flags)
    weights, shapes = masks.by_name(params), stacks.stack_shapes(params, stacked, flags)
    stack_of = {name: shape for name, shape, flag in zip(weights, shapes, flags, strict=True) if flag}

    def measure(weights: dict[str, jax.Array], opt_state: optax.OptState | None) -> dict[str, jax.Array]:
        found = {name: _weight_metrics(weights[name], stack) for name, stack in stack_of.items()}
        for name, values in _state_metrics(opt_state, stack_of):
            found[name] |= values
        return {
            f"{layer}/{key}": value.ravel()[index % value.size]
            for name, values in found.items()
            for index, layer in enumerate(stacks.names(masks.layer_name(name), stack_of[name]))
            for key, value in values.items()
        }

    return stacks.on_every_device(
        measure, weights, states(opt_state, TrackFlipsState | ScaleByBAMSProdState | WithBandState)
    )
