"""The link that orthogonalizes each binary kernel's update. docs/auto.md has the equations."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import batches, masks, newton_schulz, stacks
from bamsprod_optax._optim.moments import average, value_at
from bamsprod_optax._optim.stacks import Shape

BLOCK_SIZE = 64
BURST_DECAY, LARGEST_SQUARE = 0.98, 1e8
FADE_SHARE = 0.25  # of `max_burst`, over which the orthogonal factor fades out


class OrthogonalizeState(NamedTuple):
    """The state of `orthogonalize`."""

    step: jax.Array  # Not `count`, which `optax.tree.get` must find once in a chain with a schedule.
    burst: jax.Array | None  # a moving average per leaf, or per layer of a stack; `None` without `max_burst`


@functools.partial(jax.jit, static_argnames="stack")  # Equal batches are traced once.
def _burst(updates: Sequence[jax.Array], stack: Shape) -> jax.Array:
    """Each layer's `mean(u**4) / mean(u**2)`: the square of the entries that carry its update. Equal leaves only."""

    def measure(updates: Sequence[jax.Array]) -> jax.Array:
        squares, layers = (
            jnp.minimum(jnp.square(jnp.stack(updates).astype(float)), LARGEST_SQUARE),
            (len(updates), *stack),
        )
        second, fourth = stacks.mean(squares, layers), stacks.mean(jnp.square(squares), layers)
        return jnp.where(second > 0, fourth / second, 0).ravel()

    return stacks.on_every_device(measure, updates)


@functools.partial(jax.jit, static_argnames=("stack", "block_size"))
def _blend(
    updates: Sequence[jax.Array], weights: Sequence[jax.Array] | None, shares: jax.Array, stack: Shape, block_size: int
) -> list[jax.Array]:
    def blend(u: jax.Array, shares: jax.Array) -> jax.Array:
        # Blocks line up, and the plain share has a low rank. This keeps the spectral norm from growing with the width.
        scale = math.sqrt(min(block_size / min(u.shape[-2:]), 1))
        return scale * newton_schulz.blend(u, newton_schulz.block_count(u.shape[-2:], block_size), shares)

    return newton_schulz.on_matrices(blend, updates, weights, stack, shares)


def orthogonalize(
    share: optax.ScalarOrSchedule = 1.0,
    *,
    max_burst: float | None = None,
    block_size: int = BLOCK_SIZE,
    binary: masks.Mask = None,
    stacked: stacks.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Evens out the singular values of each binary kernel's update, as Muon does, and keeps about its norm.

    A kernel is the matrix of its last axis against all the others, so a conv is the dense layer on its patches.
    Other leaves pass unchanged. Inside `shard_map`, each shard of a kernel is orthogonalized on its own.

    Given `params`, it also turns inward the weights beyond [-1, 1] that get no gradient, which this mixing would hide
    from the projection. So it must come before the sign flip of the learning rate.

    Args:
        share: The weight of the orthogonal factor, or a schedule. The rest is the update as it came.
        max_burst: A layer passes unchanged while `mean(u**4) / mean(u**2)` of its updates averages this or more. After
            `scale_by_running_max` that is at most about 1, unless rare large gradients carry the update.
            Orthogonalizing would shrink those, and let common small ones win.
        block_size: The matrix's shorter side is split into blocks of up to this size, which bounds the cost.
            If that side is `n` times longer, the result is divided by `sqrt(n)`.
        binary: Which leaves to orthogonalize; see `binary_mask`.
        stacked: How many leading axes count layers; see `auto_bamsprod`.

    Examples:
        >>> updates, tx = {"binary_kernel": jnp.diag(jnp.array([10.0, 1.0]))}, orthogonalize()
        >>> [f"{x:.1f}" for x in jnp.diag(tx.update(updates, tx.init(updates))[0]["binary_kernel"])]
        ['7.5', '6.7']
    """
    _checks.in_range("share", share, 0, 1, closed_high=True)
    if max_burst is not None:
        _checks.in_range("max_burst", max_burst, 0, open_low=True)
    if not isinstance(block_size, int) or block_size < 2:
        raise ValueError(
            f"`block_size` is {block_size}, but must be a Python int of at least 2. "
            "Under `optax.inject_hyperparams`, pass `static_args='block_size'`."
        )

    def init(params: optax.Params) -> OrthogonalizeState:
        flags = masks.binary_flags(params, binary)
        masks.warn_if_none(flags)
        layers = stacks.offsets(stacks.stack_shapes(params, stacked, flags))[-1]
        burst = None if max_burst is None else jnp.zeros(max(layers, 1), float)
        return OrthogonalizeState(jnp.zeros((), jnp.int32), burst)

    def update(
        updates: optax.Updates, state: OrthogonalizeState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, OrthogonalizeState]:
        (leaves, structure), flags = jax.tree.flatten(updates), masks.binary_flags(updates, binary)
        shapes, weights = stacks.stack_shapes(updates, stacked, flags), jax.tree.leaves(params)
        groups = batches.group(
            {
                index: (jax.typeof(leaf), stack)
                for index, (leaf, stack) in enumerate(zip(leaves, shapes, strict=True))
                if flags[index] and stacks.is_matrix(jnp.shape(leaf)[len(stack) :]) and 0 not in stack
            }
        )
        shares, burst = jnp.full(stacks.offsets(shapes)[-1], value_at(share, state.step), float), state.burst
        if groups and burst is not None and max_burst is not None:
            stacks.check_length(burst, shapes, "burst")
            found = jnp.concatenate([_burst([leaves[i] for i in group], shapes[group[0]]) for group in groups])
            latest = jnp.zeros_like(burst).at[stacks.places(groups, shapes)].set(found)
            burst = average(burst, latest, BURST_DECAY)
            shares *= jnp.clip((1 - burst / max_burst) / FADE_SHARE, 0, 1)
        for group in groups:
            kernels = [weights[index] for index in group] if weights else None
            options = shares[stacks.places([group], shapes)], shapes[group[0]], block_size
            for index, result in zip(group, _blend([leaves[i] for i in group], kernels, *options), strict=True):
                leaves[index] = result
        step = jnp.asarray(optax.safe_increment(state.step))
        return jax.tree.unflatten(structure, leaves), OrthogonalizeState(step, burst)

    return optax.GradientTransformationExtraArgs(init, update)
