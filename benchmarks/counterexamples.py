"""The online problems on which Adam does not converge. Each has domain [-1, 1], start +1 and optimum -1."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax


class Problem(NamedTuple):
    gradient: Callable[[jax.Array, int], jax.Array]  # of the step and the number of weights
    b1: float
    b2: float


def _periodic(period: int, large: float, small: float) -> Callable[[jax.Array, int], jax.Array]:
    # The weights are out of phase, so that their sizes differ and the band closes.
    return lambda t, size: jnp.where((t + jnp.arange(size)) % period == 1, large, small)


def _random(t: jax.Array, size: int) -> jax.Array:
    return jnp.where(jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), t), 2 / 11, (size,)), 10.0, -1.0)


PROBLEMS = {
    "Theorem 2, C = 3": Problem(_periodic(3, 3.0, -1.0), 0.0, 0.1),
    "Theorem 3, C = 10": Problem(_random, 0.0, 0.1),
    "Theorem 2, C = 20": Problem(_periodic(20, 20.0, -1.0), 0.5, 0.5),
    "Reddi et al.": Problem(_periodic(101, 1010.0, -10.0), 0.9, 0.99),
}
MORE_PROBLEMS = {f"Theorem 2, C = {c}": Problem(_periodic(c, float(c), -1.0), 0.5, 0.5) for c in (5, 50)}


def play(tx, problem: Problem, shape: int | tuple[int, ...], steps: int):
    """The final weights and state, and the average regret per weight after each step."""

    def step(carry, t):
        params, state = carry
        gradient = problem.gradient(t, params["binary_kernel"].size).reshape(shape)
        regret = jnp.mean(gradient * (params["binary_kernel"] + 1))
        updates, state = tx.update({"binary_kernel": gradient}, state, params)
        return (optax.apply_updates(params, updates), state), regret

    params, times = {"binary_kernel": jnp.ones(shape)}, jnp.arange(1, steps + 1)
    (params, state), regrets = jax.lax.scan(step, (params, tx.init(params)), times)
    return params["binary_kernel"], state, jnp.cumsum(regrets) / times
