"""Rounds one kernel, of shape (inputs, outputs), so that its outputs change little.

`gram` is `X.T @ X` for the inputs `X` that the rounded kernel will get. A change `D` of the kernel then changes its
outputs by a squared error of `trace(D.T @ gram @ D)`.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve

from bamsprod_optax.lm._scales import nearest_level

# Both are relative to the diagonal of `gram`, and keep the result from fitting the noise of a small sample.
RIDGE, DAMPING = 0.1, 0.2
_THRESHOLDS = 0.08, 0.7, 14  # A linspace of fractions of a group's largest weight, under which one becomes 0.
_ROWS_AT_ONCE = 32


def _damped(gram: jax.Array, strength: float) -> jax.Array:
    """Adds to the diagonal. The median stands in for the mean, which a few huge activations would dominate."""
    diagonal = jnp.diag(gram)
    floor = jnp.median(diagonal) + 1e-6 * diagonal.mean() + 1e-20  # Most inputs, or all, may be constantly 0.
    return gram + jnp.diag(strength * (diagonal + floor) / 2)


def compensate(kernel: jax.Array, gram: jax.Array, cross: jax.Array) -> jax.Array:
    """Changes a float kernel to make up for the errors of earlier layers.

    It is a ridge regression toward `kernel`. `cross` is `X.T @ Y`, for the outputs `Y` that the layer should give.
    """
    return kernel + cho_solve(cho_factor(_damped(gram, RIDGE)), cross - gram @ kernel)


def fit_scales(kernel: jax.Array, importance: jax.Array, group_size: int, weights: str) -> jax.Array:
    """The scales, (groups, outputs), with the least squared error when each input's is weighted by its `importance`."""
    magnitudes = jnp.abs(kernel).reshape(-1, group_size, kernel.shape[1])
    importance, largest = importance.reshape(-1, group_size, 1), magnitudes.max(1, keepdims=True)

    def best_for(threshold: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The best scale if the weights under the threshold become 0, and how much it lowers the error."""
        kept = (magnitudes >= threshold * largest) * importance
        scale = (kept * magnitudes).sum(1) / kept.sum(1)
        return scale, scale**2 * kept.sum(1)

    scales, gains = lax.map(best_for, jnp.linspace(*_THRESHOLDS) if weights == "ternary" else jnp.zeros(1))
    return jnp.maximum(jnp.take_along_axis(scales, gains.argmax(0)[None], 0)[0], 1e-12)


def round_with_feedback(kernel: jax.Array, gram: jax.Array, scales: jax.Array, weights: str) -> jax.Array:
    """Rounds row by row, and changes the remaining rows to cancel each error (GPTQ, Frantar et al., arXiv:2210.17323).

    `scales` has the kernel's shape. The rows with the largest inputs go first. It returns each weight as it was just
    before it was rounded, in units of its scale.
    """
    order, size = jnp.argsort(-jnp.diag(gram)), math.gcd(len(kernel), _ROWS_AT_ONCE)
    kernel, scales, gram = kernel[order], scales[order], gram[order][:, order]
    # With gram = U @ U.T for an upper triangular U, row j takes U[i, j] / U[j, j] of how far row i has moved.
    upper = jnp.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1]
    feedback = jnp.triu(upper / jnp.diag(upper), 1)

    def round_rows(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        columns = lax.dynamic_slice_in_dim(feedback, start, size, 1)
        rows, row_scales, within = (lax.dynamic_slice_in_dim(array, start, size) for array in (kernel, scales, columns))

        def round_row(adjusted: jax.Array, index: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            ratio = adjusted[index] / row_scales[index]
            error = rows[index] - row_scales[index] * nearest_level(ratio, weights)
            return adjusted + jnp.outer(within[index], error), (error, ratio)

        new_errors, ratios = lax.scan(round_row, rows + columns.T @ errors, jnp.arange(size))[1]
        return lax.dynamic_update_slice_in_dim(errors, new_errors, start, 0), ratios

    ratios = lax.scan(round_rows, jnp.zeros_like(kernel), jnp.arange(0, len(kernel), size))[1]
    return ratios.reshape(kernel.shape)[jnp.argsort(order)]


def round_kernel(
    kernel: jax.Array, gram: jax.Array, cross: jax.Array, group_size: int, weights: str
) -> tuple[jax.Array, jax.Array]:
    """Returns the weights in units of their scales, which round to the levels, and the scales."""
    with jax.default_matmul_precision("highest"):
        kernel, gram = compensate(kernel, gram, cross), _damped(gram, DAMPING)
        scales = fit_scales(kernel, jnp.diag(gram), group_size, weights)
        return round_with_feedback(kernel, gram, jnp.repeat(scales, group_size, 0), weights), scales
