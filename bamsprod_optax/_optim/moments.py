"""Arithmetic on gradients that the optimizers share."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike


def moment_dtype(leaf: ArrayLike) -> jnp.dtype:
    """At least float32: `eps` and squared gradients underflow in half precision."""
    dtype = jnp.result_type(leaf)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError("Complex parameters are not supported. Give them another optimizer with `optax.partition`.")
    return dtype if dtype == jnp.float64 else jnp.dtype(jnp.float32)


def zero_moments(params: optax.Params, dtype: DTypeLike | None = None) -> optax.Updates:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, dtype or moment_dtype(leaf)), params)


def unzip(params: optax.Params, triples: optax.Updates) -> list[optax.Updates]:
    """Unlike `jax.tree.transpose`, it takes a tree with no leaves."""
    return [jax.tree.map(lambda _, triple, index=index: triple[index], params, triples) for index in range(3)]


def sharded_alike(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """On an Explicit mesh, `where` refuses to mix a split array with a replicated one. XLA drops the zeros."""
    return x + jnp.zeros_like(y, x.dtype), y + jnp.zeros_like(x, y.dtype)


def value_at(hyperparameter: optax.ScalarOrSchedule, count: jax.Array) -> ArrayLike:
    return hyperparameter(count) if callable(hyperparameter) else hyperparameter


def average(old: jax.Array, new: ArrayLike, decay: ArrayLike) -> jax.Array:
    return jnp.asarray(decay, old.dtype) * old + jnp.asarray(1 - decay, old.dtype) * new


@jax.jit
def clip(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """`jnp.clip`, in fewer CPU instructions: only NaN in `x` passes."""
    x = jnp.where(low > x, low, x)
    return jnp.where(high < x, high, x)


@jax.jit
def bounded(gradient: jax.Array, like: jax.Array) -> jax.Array:
    """In the dtype of `like`, and small enough that squares can be summed: 2**48 in float32. Infinity gives NaN."""
    gradient = jnp.asarray(gradient, like.dtype)
    limit = jnp.asarray(2.0 ** (jnp.finfo(like.dtype).maxexp * 3 // 8), like.dtype)
    return clip(gradient, -limit, limit) + 0 * gradient
