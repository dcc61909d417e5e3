"""Arithmetic on gradients that the optimizers share."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

EPS = 1e-16  # So small that the scale of the loss plays no part.


def moment_dtype(leaf: ArrayLike) -> jnp.dtype:
    """The dtype of a leaf's moments, at least float32: `eps` and squared gradients underflow in half precision."""
    dtype = jnp.result_type(leaf)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError("Complex parameters are not supported. Give them another optimizer with `optax.partition`.")
    return dtype if dtype == jnp.float64 else jnp.dtype(jnp.float32)


def zero_moments(params: optax.Params, dtype: DTypeLike | None = None) -> optax.Updates:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, dtype or moment_dtype(leaf)), params)


def unzip(params: optax.Params, triples: optax.Updates) -> list[optax.Updates]:
    """Turns a tree of triples into three trees. Unlike `jax.tree.transpose`, it takes a tree with no leaves."""
    return [jax.tree.map(lambda _, triple, index=index: triple[index], params, triples) for index in range(3)]


def sharded_alike(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives two arrays one sharding, as `where` demands on an Explicit mesh. XLA drops the added zeros."""
    return x + jnp.zeros_like(y, x.dtype), y + jnp.zeros_like(x, y.dtype)


def value_at(hyperparameter: optax.ScalarOrSchedule, count: jax.Array) -> ArrayLike:
    return hyperparameter(count) if callable(hyperparameter) else hyperparameter


def average(old: jax.Array, new: ArrayLike, decay: ArrayLike) -> jax.Array:
    """One step of an exponential moving average."""
    return jnp.asarray(decay, old.dtype) * old + jnp.asarray(1 - decay, old.dtype) * new


@jax.jit
def clip(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """`jnp.clip`, in fewer CPU instructions: only NaN in `x` passes."""
    x = jnp.where(low > x, low, x)
    return jnp.where(high < x, high, x)


@jax.jit
def bounded(gradient: jax.Array) -> jax.Array:
    """Clips a gradient so that its squares can be summed: to 2**48 in float32. Infinity gives NaN."""
    limit = jnp.asarray(2.0 ** (jnp.finfo(gradient.dtype).maxexp * 3 // 8), gradient.dtype)
    return clip(gradient, -limit, limit) + 0 * gradient


def denominator(square: jax.Array, eps: ArrayLike) -> jax.Array:
    """`sqrt(square) + eps`, which is positive even if `eps` is 0."""
    return jnp.sqrt(square) + jnp.maximum(jnp.asarray(eps, square.dtype), jnp.finfo(square.dtype).tiny ** 0.5)
