"""Numbers that show what training does to each binary kernel."""

import itertools
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers, masks
from bamsprod_optax._optim.band import WithBandState
from bamsprod_optax._optim.finder import FindLearningRateState, binary_factor
from bamsprod_optax._optim.schedule import ScaleByAutoScheduleState
from bamsprod_optax._optim.transforms import ScaleByBAMSProdState

FLIP_METRICS = "flip_ratio", "never_flipped", "oscillating"
_WEIGHT_METRICS, _BAND_METRICS = ("saturated", "quantization_error"), ("band_lower", "band_upper", "band_binds")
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
        masks.warn_if_none(params, masks.binary_flags(params, binary))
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
    return [state if isinstance(state, WithBandState) else state.nested() for state in found]


def measure_flips(history: jax.Array) -> layers.Results:
    """A layer's `FLIP_METRICS`, from the history that `track_flips` keeps."""
    marks = history & 1, history < _EVER_FLIPPED, lax.population_count(history & _RECENT_FLIPS) >= 2
    return (), list(map(layers.mean, marks))


def _measure_weights(weights: jax.Array) -> layers.Results:
    size = jnp.abs(weights).astype(jnp.float32)
    alpha = layers.mean(size).astype(size.dtype)
    error = jnp.sqrt(layers.mean(jnp.where(alpha == 0, 0, size / alpha - 1) ** 2))
    return (), [layers.mean(size >= 1 - 1e-6), error]  # The projection can land one ulp short.


def _measure_band(peak: jax.Array, level: jax.Array, lower: jax.Array, upper: jax.Array, correction: Any) -> Any:
    v_hat = peak.astype(level.dtype) / correction
    edges = [jnp.minimum(edge, OPEN) for edge in (jnp.where(level > 0, lower / level, 0), upper / level)]
    return (), [*edges, layers.mean((v_hat < lower) | (v_hat > upper))]


def _of_layers(
    keys: tuple[str, ...], rule: Callable, tree: Any, stack_of: dict[str, Any], vectors: Any = (), shared: Any = ()
) -> Iterator[tuple[str, jax.Array]]:
    """What `rule` measures in each layer of the leaves that `stack_of` names."""
    leaves = masks.by_name(tree)
    stacks, options = [stack_of.get(name, ()) for name in leaves], layers.only([name in stack_of for name in leaves])
    found = layers.map_layers(rule, stacks, [list(leaves.values())], vectors, shared, options)[1]
    for name, stack, places in zip(leaves, stacks, layers.places(stacks), strict=True):
        for layer, place in zip(layers.names(masks.layer_name(name), stack), places.flat, strict=True):
            yield from ((f"{layer}/{key}", x[place]) for key, x in zip(keys, found, strict=False) if name in stack_of)


def _rates(opt_state: optax.OptState | None) -> Iterator[tuple[str, jax.Array]]:
    """Each finder's factor, and its product with any schedule of ours that follows."""
    found = states(opt_state, FindLearningRateState | ScaleByAutoScheduleState)
    pairs: list[Any] = [
        pair for pair in itertools.pairwise([*found, None]) if isinstance(pair[0], FindLearningRateState)
    ]
    for suffix, (finder, after) in zip(layers.names("", (len(pairs),) * (len(pairs) != 1)), pairs, strict=True):
        yield f"found_factor{suffix}", (factor := binary_factor(finder.estimate[...]))
        if isinstance(after, ScaleByAutoScheduleState):
            yield f"rate_factor{suffix}", factor * after.factor[...]  # Indexing also unwraps an NNX variable.


def metrics(
    params: optax.Params,
    opt_state: optax.OptState | None = None,
    *,
    binary: masks.Mask = None,
    stacked: layers.Stacked = None,
) -> dict[str, jax.Array]:
    """Finite scalars for each binary kernel, keyed `layer/name`, and the rate. Safe under `jit` and sharding.

    | Name | Meaning | Needs |
    |---|---|---|
    | `saturated` | fraction of weights at ±1 or beyond | |
    | `quantization_error` | RMS of `w - alpha * sign(w)`, over `alpha` | |
    | `flip_ratio` | fraction that the last step flipped | `track_flips` |
    | `never_flipped` | fraction that no step has flipped | `track_flips` |
    | `oscillating` | fraction flipped twice or more in the last 15 steps | `track_flips` |
    | `band_lower`, `band_upper` | the band's edges, over its level; 1e12 when open | a band |
    | `band_binds` | fraction whose `v_hat` lies outside the edges | a band |
    | `found_factor`, with no layer | the factor found for binary kernels, at most 1 | `find_learning_rate` |
    | `rate_factor`, with no layer | the one in force: that times the schedule and `rate_factor=` | `auto_bamsprod` |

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
    flags, stacks = layers.of(params, binary, stacked, only_binary=True)
    masks.warn_if_none(params, flags)
    stack_of = dict(itertools.compress(zip(masks.leaf_names(params), stacks, strict=True), flags))
    found = dict([*_rates(opt_state), *_of_layers(_WEIGHT_METRICS, _measure_weights, params, stack_of)])
    for state in states(opt_state, TrackFlipsState):
        found.update(_of_layers(FLIP_METRICS, measure_flips, state.history, stack_of))
    for state in band_states(opt_state) if stack_of else ():
        band, moments = state.band, state.moments
        # An optimizer that was not told of the stacks has one band for each.
        told = stack_of if band.binary[...].dtype != bool else dict.fromkeys(stack_of, ())
        edges = [vector[...] for vector in (band.level, band.lower, band.upper)]
        found.update(
            _of_layers(_BAND_METRICS, _measure_band, moments.nu_max, told, edges, [moments.nu_correction[...]])
        )
    return found
