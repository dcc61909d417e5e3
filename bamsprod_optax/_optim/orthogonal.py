"""Orthogonalization of each matrix's update, by Newton-Schulz steps on its blocks. docs/auto.md has the equations."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers, masks
from bamsprod_optax._optim.moments import average, denominator, moment_dtype, value_at

COEFFICIENTS, STEPS = (3.4445, -4.775, 2.0315), 3  # The coefficients are Muon's (Jordan et al., 2024).
BURST_DECAY, LARGEST_SQUARE = 0.98, 1e8
LARGEST_ASPECT = 16  # of a full-precision matrix. A longer one is taken for a table over a vocabulary.
FADE = 0.25  # the fraction of `max_burst` over which the orthogonal factor fades out


class OrthogonalizeState(NamedTuple):
    """The state of `orthogonalize`."""

    step: jax.Array  # Not `count`, which `optax.tree.get` must find once in a chain with a schedule.
    burst: jax.Array  # a moving average for each layer


# Between Gram matrices. Rounding to bfloat16 gives one of low rank negative eigenvalues, on which the steps diverge.
_matmul = functools.partial(jnp.matmul, precision="highest")


def _large_product(subscripts: str, first: jax.Array, second: jax.Array) -> jax.Array:
    """A product whose operands a GPU rounds to bfloat16, as a TPU does unasked. A precision set in JAX prevails."""
    product = functools.partial(jnp.einsum, subscripts, preferred_element_type=first.dtype)
    if first.dtype != jnp.float32 or jax.config.jax_default_matmul_precision:  # type: ignore[attr-defined]
        return product(first, second)

    def rounded(*operands: jax.Array) -> jax.Array:
        return product(*(operand.astype(jnp.bfloat16) for operand in operands))

    return jax.lax.platform_dependent(first, second, default=product, cuda=rounded, rocm=rounded)


def _newton_schulz(gram: jax.Array) -> jax.Array:
    """For the Gram matrix `u @ u.T`, of trace 1, a matrix `p` for which `p @ u` is nearly orthogonal."""
    (a, b, c), identity, square = COEFFICIENTS, jnp.eye(len(gram), dtype=gram.dtype), _matmul(gram, gram)
    # A closer bound on the largest eigenvalue than the trace, which saves steps.
    top = jnp.maximum(jnp.sqrt(jnp.linalg.norm(square)), jnp.finfo(gram.dtype).eps)
    gram = gram / top
    p = factor = a * identity + b * gram + c * square / top**2
    for _ in range(STEPS - 1):
        gram = _matmul(_matmul(factor, gram), factor)
        factor = a * identity + b * gram + _matmul(c * gram, gram)
        p = _matmul(factor, p)
    return p


def _blend(block: jax.Array, weight: jax.Array) -> jax.Array:
    """A mix of a wide block and its orthogonal factor, which first gets the block's norm."""
    gram = _large_product("ij,kj->ik", block, block)
    trace, identity = jnp.trace(gram), jnp.eye(len(gram), dtype=gram.dtype)
    # Near underflow a Gram matrix is no longer positive, and Newton-Schulz steps diverge on it.
    is_in_range = (trace > jnp.finfo(gram.dtype).tiny ** 0.75) & jnp.isfinite(trace)
    gram = jnp.where(is_in_range, gram / trace, identity / len(gram))
    p = _newton_schulz(gram)
    mixer = (1 - weight) * identity + weight * p / denominator((_matmul(p, gram) * p).sum(), 0.0)
    return _large_product("ij,jk->ik", mixer, block)


def _bursts(samples: jax.Array) -> jax.Array:
    """`mean(u**4) / mean(u**2)` of each layer, from its row of samples."""
    squares = jnp.minimum(jnp.square(samples), LARGEST_SQUARE)
    return jnp.where(squares.any(1), jnp.square(squares).sum(1) / squares.sum(1), 0)


def _orthogonalize_layer(block_size: int, update: jax.Array, weight: jax.Array) -> layers.Results:
    u = update.astype(moment_dtype(update))
    rows, columns = layers.matrix_shape(update.shape)
    wide, short = u.reshape(rows, columns) if rows <= columns else u.reshape(rows, columns).T, min(rows, columns)
    size = next((size for size in range(block_size, block_size // 4, -1) if short % size == 0), short)
    mixed = jax.vmap(_blend, (0, None))(wide.reshape(short // size, size, -1), weight.astype(u.dtype)).reshape(
        short, -1
    )
    mixed = (mixed if rows <= columns else mixed.T).reshape(update.shape).astype(update.dtype)
    return [jnp.where(u == 0, 0, mixed)], [layers.sample(u)]  # Mixing must not move a weight that has no gradient.


def orthogonalize(
    share: optax.ScalarOrSchedule = 1.0,
    *,
    max_burst: float | None = 1.4,
    block_size: int = 32,
    mask: masks.Mask = None,
    binary: masks.Mask = None,
    stacked: layers.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Evens out the singular values of each matrix's update, as Muon does, and keeps its norm and its zeros.

    A kernel is the matrix of its inputs against its outputs, so a conv is the dense layer on its patches. Vectors pass
    unchanged. Inside `shard_map`, each shard of a kernel is orthogonalized on its own.

    Args:
        share: The mixing weight of the orthogonal factor, or a schedule. The rest is the update as it came.
        max_burst: A layer passes unchanged while `mean(u**4) / mean(u**2)` of its updates averages this or more. After
            `scale_by_running_max` that is at most about 1, unless rare large gradients carry the update.
            Orthogonalizing would shrink those, and let common small ones win. `None` sets no limit.
        block_size: The matrix's shorter side is split into blocks of up to this size, which bounds the cost.
        mask: Which leaves to orthogonalize: a tree of bools, or a function such as `binary_mask`. By default, all
            but full-precision matrices that are over 16 times as long as wide, as word embeddings are.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: How many leading axes count layers; see `auto_bamsprod`.

    Examples:
        >>> updates, tx = jnp.diag(jnp.array([10.0, 1.0])), orthogonalize(max_burst=None)
        >>> [f"{x:.1f}" for x in jnp.diag(tx.update(updates, tx.init(updates))[0])]
        ['7.2', '7.0']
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
        return OrthogonalizeState(jnp.zeros((), jnp.int32), layers.zeros(layers.of(params, binary, stacked)[1]))

    def update(
        updates: optax.Updates, state: OrthogonalizeState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, OrthogonalizeState]:
        (leaves, structure), (flags, stacks) = jax.tree.flatten(updates), layers.of(updates, binary, stacked)
        sides = [
            sorted(layers.matrix_shape(jnp.shape(x)[len(stack) :])) for x, stack in zip(leaves, stacks, strict=True)
        ]
        if mask is None:
            chosen = [flag or long <= LARGEST_ASPECT * short for flag, (short, long) in zip(flags, sides, strict=True)]
        else:
            chosen = jax.tree.leaves(masks.resolve(updates, mask, "mask"))
        options = [(block_size,) if yes and short > 1 else None for yes, (short, _) in zip(chosen, sides, strict=True)]
        fade = jnp.clip((1 - state.burst / (jnp.inf if max_burst is None else max_burst)) / FADE, 0, 1)
        weights = jnp.asarray(value_at(share, state.step), float) * fade
        (leaves,), samples = layers.map_layers(
            _orthogonalize_layer, stacks, [leaves], [weights], (), options, batch_from=2
        )
        burst = average(state.burst, _bursts(*samples), BURST_DECAY) if samples else state.burst
        step = jnp.asarray(optax.safe_increment(state.step))
        return jax.tree.unflatten(structure, leaves), OrthogonalizeState(step, burst)

    return optax.GradientTransformationExtraArgs(init, update)
