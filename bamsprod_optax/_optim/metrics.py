"""Numbers that show what training does to each binary kernel."""

from types import UnionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks
from bamsprod_optax._optim.transforms import ScaleByBAMSProdState

WINDOW = 15
_EVER = np.uint16(1 << WINDOW)
_RECENT = np.uint16(_EVER - 1)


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
        return history << 1 | history & _EVER | jnp.where(flipped, _EVER | 1, np.uint16(0))

    def update(
        updates: optax.Updates, state: TrackFlipsState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, TrackFlipsState]:
        _checks.needs_params(params, "track_flips")
        history = jax.tree.map(record, state.history, updates, params, masks.binary_mask(params, binary))
        return updates, TrackFlipsState(jnp.asarray(optax.safe_increment(state.count)), history)

    return optax.GradientTransformationExtraArgs(init, update)


def states(opt_state: optax.OptState | None, kind: type | UnionType) -> list[Any]:
    """The states of one kind, however deeply an optimizer nests them."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _mean(values: jax.Array) -> jax.Array:
    return values.astype(jnp.float32).sum() / max(values.size, 1)


def flip_metrics(history: jax.Array) -> dict[str, jax.Array]:
    return {
        "flip_ratio": _mean(history & 1),
        "never_flipped": _mean(history < _EVER),
        "oscillating": _mean(lax.population_count(history & _RECENT) >= 2),
    }


def _weight_metrics(weights: jax.Array) -> dict[str, jax.Array]:
    size = jnp.abs(weights).astype(jnp.float32)
    alpha = _mean(size)
    return {
        "saturated": _mean(size >= 1 - 1e-6),  # The projection can land one ulp short.
        "quantization_error": jnp.where(alpha == 0, 0, jnp.sqrt(_mean((size - alpha) ** 2)) / alpha),
    }


def _band_metrics(state: ScaleByBAMSProdState, index: int, peak: jax.Array) -> dict[str, jax.Array]:
    level, lower, upper = state.band.level[index], state.band.lower[index], state.band.upper[index]
    v_hat = peak.astype(level.dtype) / state.nu_correction[...]  # Indexing also unwraps an NNX variable.
    return {
        "band_lower": jnp.where(level > 0, lower / level, 0),
        "band_upper": upper / level,
        "band_binds": _mean((v_hat < lower) | (v_hat > upper)),
    }


def metrics(
    params: optax.Params, opt_state: optax.OptState | None = None, *, binary: masks.Mask = None
) -> dict[str, jax.Array]:
    """Scalars for each binary kernel, keyed `layer/name`. Safe under `jit` and sharding.

    | Name | Meaning | Needs |
    |---|---|---|
    | `saturated` | share of weights at ±1 or beyond | |
    | `quantization_error` | RMS of `w - alpha * sign(w)`, over `alpha` | |
    | `flip_ratio` | share that the last step flipped | `track_flips` |
    | `never_flipped` | share that no step has flipped | `track_flips` |
    | `oscillating` | share flipped twice or more in the last 15 steps | `track_flips` |
    | `band_lower`, `band_upper` | the band's edges, over the mean of `v_hat` | BAMSProd |
    | `band_binds` | share whose `v_hat` lies outside the edges | BAMSProd |

    Args:
        params: The parameters, as the optimizer sees them.
        opt_state: The optimizer's state; for an `nnx.Optimizer`, its `opt_state`.
        binary: Which leaves are binary; see `binary_mask`.

    Examples:
        >>> params = {"dense": {"binary_kernel": jnp.array([0.01, 1.0])}}
        >>> tx = optax.chain(bamsprod(0.1), track_flips())
        >>> updates, state = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), params)
        >>> print(metrics(optax.apply_updates(params, updates), state)["dense/flip_ratio"])
        0.5
    """
    flags = masks.binary_flags(params, binary)
    masks.warn_if_none(flags)
    found = {
        name: _weight_metrics(w) for (name, w), flag in zip(masks.by_name(params).items(), flags, strict=True) if flag
    }
    for state in states(opt_state, TrackFlipsState | ScaleByBAMSProdState):
        tracks = isinstance(state, TrackFlipsState)
        for index, (name, leaf) in enumerate(masks.by_name(state.history if tracks else state.nu_max).items()):
            if name in found:
                found[name] |= flip_metrics(leaf) if tracks else _band_metrics(state, index, leaf)
    return {f"{masks.layer_name(name)}/{key}": value for name, values in found.items() for key, value in values.items()}
