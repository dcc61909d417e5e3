"""The arithmetic of orthogonalization: blocks of a matrix, and Newton-Schulz steps. docs/auto.md has the equations."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bamsprod_optax._optim import stacks
from bamsprod_optax._optim.moments import bounded, denominator, moment_dtype
from bamsprod_optax._optim.projection import is_stranded
from bamsprod_optax._optim.stacks import Shape
from bamsprod_optax._quant import sharding

COEFFICIENTS = 3.4445, -4.775, 2.0315  # Muon's (Jordan et al., 2024)


def _identity_like(matrices: jax.Array) -> jax.Array:
    return jax.lax.broadcast_to_rank(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.ndim)


def _inner(first: jax.Array, second: jax.Array) -> jax.Array:
    """The Frobenius inner product of each pair of matrices."""
    return (first * second).sum((-2, -1), keepdims=True)


def _bfloat16_matmul(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.matmul(first.astype(jnp.bfloat16), second.astype(jnp.bfloat16), preferred_element_type=first.dtype)


def _matmul(first: jax.Array, second: jax.Array) -> jax.Array:
    """A product whose operands a GPU rounds to bfloat16, as a TPU does unasked. A precision set in JAX prevails."""
    if first.dtype != jnp.float32 or jax.config.jax_default_matmul_precision:  # type: ignore[attr-defined]
        return first @ second
    return jax.lax.platform_dependent(first, second, default=jnp.matmul, cuda=_bfloat16_matmul, rocm=_bfloat16_matmul)


def _newton_schulz(gram: jax.Array) -> jax.Array:
    """For the Gram matrix `u @ u.T`, of trace 1, the matrix `p` for which `p @ u` is `u` after two steps."""
    (a, b, c), identity, square = COEFFICIENTS, _identity_like(gram), _matmul(gram, gram)
    # A closer bound on the largest eigenvalue than the trace, which saves Newton-Schulz steps.
    top = jnp.maximum(jnp.sqrt(jnp.sqrt(_inner(square, square))), jnp.finfo(gram.dtype).eps)
    gram, square = gram / top, square / top**2
    first = a * identity + b * gram + c * square
    gram = _matmul(_matmul(first, gram), first)
    return _matmul(a * identity + b * gram + _matmul(c * gram, gram), first) / jnp.sqrt(top)


def block_count(matrix: Shape, block_size: int) -> int:
    """Into how many equal blocks the shorter side splits. A side with no divisor near `block_size` stays whole."""
    short = min(matrix)
    return next((short // size for size in range(block_size, block_size // 4, -1) if short % size == 0), 1)


def _precondition(u: jax.Array, blocks: int, factor: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """Multiplies each block by the small matrix `factor(gram / trace, trace)`, from its Gram matrix."""
    wide = u.shape[-2] <= u.shape[-1]

    def multiply(block: jax.Array) -> jax.Array:
        gram = _matmul(block, block.mT) if wide else _matmul(block.mT, block)
        trace = _inner(gram, _identity_like(gram))
        # Near underflow a Gram matrix is no longer positive, and Newton-Schulz steps diverge on it.
        vanishes = trace < jnp.finfo(u.dtype).tiny ** 0.75
        trace = jnp.where(vanishes, 1, trace)
        matrix = jnp.where(vanishes, 0, factor(gram / trace, trace))
        return _matmul(matrix, block) if wide else _matmul(block, matrix)

    if blocks == 1:
        return multiply(u)
    if wide:
        return multiply(u.reshape(*u.shape[:-2], blocks, -1, u.shape[-1])).reshape(u.shape)
    return multiply(u.reshape(*u.shape[:-1], blocks, -1).swapaxes(-2, -3)).swapaxes(-2, -3).reshape(u.shape)


def orthogonal_factor(u: jax.Array, blocks: int, eps: ArrayLike) -> jax.Array:
    """Each block of the matrices `u`, with its larger singular values brought near 1."""
    return _precondition(u, blocks, lambda gram, trace: _newton_schulz(gram) / denominator(trace, eps))


def blend(u: jax.Array, blocks: int, shares: jax.Array) -> jax.Array:
    """A mix of each block and its orthogonal factor, which first gets that block's norm. Each matrix has a share."""

    def factor(gram: jax.Array, _: jax.Array) -> jax.Array:
        p, share = _newton_schulz(gram), stacks.spread(shares, shares.shape, gram)
        return (1 - share) * _identity_like(p) + share * p / denominator(_inner(_matmul(p, gram), p), 0.0)

    return _precondition(u, blocks, factor)


def on_matrices(
    function: Callable[..., jax.Array],
    updates: Sequence[jax.Array],
    weights: Sequence[jax.Array] | None,
    stack: Shape,
    *arguments: jax.Array,
) -> list[jax.Array]:
    """Calls `function` on the updates of equal kernels, as one batch of matrices, and on `arguments`.

    The direction of a stranded weight becomes the weight itself, so that it shrinks until it gets a gradient again.
    """
    shape = updates[0].shape

    def as_matrices(leaves: Sequence[jax.Array]) -> jax.Array:
        return jnp.stack(leaves).reshape(-1, *stacks.as_matrix(shape[len(stack) :]))

    def apply(
        updates: Sequence[jax.Array], weights: Sequence[jax.Array] | None, *arguments: jax.Array
    ) -> list[jax.Array]:
        u = as_matrices(updates)
        result = function(wide := bounded(u.astype(moment_dtype(u))), *arguments).astype(u.dtype)
        if weights is not None:
            w = as_matrices(weights).astype(u.dtype)
            result = jnp.where(is_stranded(w, u) & (_inner(wide, wide) > 0), w, result)
        return list(jnp.unstack(result.reshape(-1, *shape)))

    return sharding.with_auto_axes(apply, updates, weights, *arguments, result=lambda own: own)
