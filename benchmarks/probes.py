"""Small runs that each show one way for an optimizer to go wrong. Tests bound them, and ablations report them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import bamsprod_optax as bo

PIXELS, LABELS = load_digits(return_X_y=True)
PIXELS = np.float32(PIXELS / 8 - 1)
Make = Callable[[int], optax.GradientTransformation]  # of the number of steps


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


FRESH = {
    "first": {"binary_kernel": normal(0, 64, 64) / 8, "bias": np.zeros(64, np.float32)},
    "second": {"binary_kernel": normal(1, 64, 64) / 8, "bias": np.zeros(64, np.float32)},
    "head": normal(2, 64, 10) / 8,
}


def logits(params: dict, x: jax.Array, quantizer: Callable = bo.scaled_sign) -> jax.Array:
    for layer in (params["first"], params["second"]):
        x = jax.nn.relu(x @ quantizer(layer["binary_kernel"]) + layer["bias"])
    return x @ params["head"]


def descend(tx: optax.GradientTransformation, loss: Callable, params: dict, steps: int) -> dict:
    """Minimizes `loss(params, step)`."""

    def step(carry: tuple, index: jax.Array) -> tuple:
        updates, state = tx.update(jax.grad(loss)(carry[0], index), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(steps))[0][0]


def fit(make: Make, params: dict, steps: int, odds: Callable = lambda _: 1, model: Callable = logits, seed: int = 0):
    """Trains on digits. `odds(step)` weighs the chance of each to be drawn."""

    def loss(params: dict, step: jax.Array) -> jax.Array:
        key, chances = jax.random.fold_in(jax.random.key(seed), step), jnp.ones(len(LABELS)) * odds(step)
        rows = jax.random.choice(key, len(LABELS), (32,), p=chances / chances.sum())
        x, y = jnp.asarray(PIXELS)[rows], jnp.asarray(LABELS)[rows]
        return optax.softmax_cross_entropy_with_integer_labels(model(params, x), y).mean()

    return descend(make(steps), loss, params, steps)


def accuracy(params: dict, rows: np.ndarray | None = None, model: Callable = logits) -> jax.Array:
    return (model(params, PIXELS).argmax(-1) == LABELS).mean(where=rows)


def adam(steps: int) -> optax.GradientTransformation:
    return optax.chain(optax.adam(optax.cosine_decay_schedule(0.01, steps)), bo.project_latent_weights())


@functools.cache
def converged() -> dict:
    """A classifier that knows every digit."""
    return fit(adam, FRESH, 1500)


def kept_accuracy(make: Make, runs: int = 17) -> jax.Array:
    """The converged classifier's accuracy after 300 more steps on only 100 digits. Runs take 17 such sets in turn."""
    start, parts = converged(), np.arange(len(LABELS)) // 100

    def run(index: jax.Array) -> jax.Array:
        return accuracy(fit(make, start, 300, lambda _: parts == index % 17, seed=index // 17))

    return jax.lax.map(run, jnp.arange(runs))


def rare_accuracy(make: Make, odds: Callable) -> jax.Array:
    """The mean accuracy of four runs on the digits from 5 up, each drawn `odds(step)` times as often as another."""

    def run(seed: jax.Array) -> jax.Array:
        return accuracy(
            fit(make, FRESH, 2000, lambda step: jnp.where(LABELS < 5, 1, odds(step)), seed=seed), LABELS >= 5
        )

    return jax.vmap(run)(jnp.arange(4)).mean()


def recovery(make: Make, start: int = 300) -> jax.Array:
    """The length of steps 800 to 900 after the gradients change size, over that in a steady run, for five changes."""
    params, time = {"binary_kernel": normal(0, 8, 8) / 3, "bias": np.zeros(64, np.float32)}, np.arange(start + 900)
    spells = [(1, 0), (1e-6, 400), (8, 900), (0.1, 900), (30, 20), (1e30, 1)]  # The factor, and how long it lasts.
    tx = make(100_000)

    def step(carry: tuple, gradient: jax.Array) -> tuple:
        updates, state = tx.update(
            {"binary_kernel": gradient[0].reshape(8, 8), "bias": gradient[1]}, carry[1], carry[0]
        )
        return (optax.apply_updates(carry[0], updates), state), optax.tree.norm(updates, 1)

    def late_steps(sizes: jax.Array) -> jax.Array:
        state = optax.tree.set(
            tx.init(params), estimate=jnp.float32(1)
        )  # Noise alone gives the finder nothing to find.
        return jax.lax.scan(step, (params, state), normal(1, len(time), 2, 64) * sizes[:, None, None])[1][-100:].mean()

    sizes = np.float32([np.where((time >= start) & (time < start + steps), factor, 1) for factor, steps in spells])
    lengths = jax.vmap(late_steps)(sizes)
    return lengths[1:] / lengths[0]


def bias_drift(make: Make) -> jax.Array:
    """How far the biases before a batch norm wander in 500 steps, at most. Their gradient is rounding error."""

    def model(params: dict, x: jax.Array) -> jax.Array:
        sums = x @ bo.scaled_sign(params["first"]["binary_kernel"]) + params["first"]["bias"]
        return jax.nn.relu(jax.nn.standardize(sums, 0)) @ params["head"]

    return jnp.abs(
        fit(make, {name: FRESH[name] for name in ("first", "head")}, 500, model=model)["first"]["bias"]
    ).max()


def relative_error(make: Make, scale: float = 100, shape: tuple[int, ...] = (16, 4)) -> jax.Array:
    """What is left of the squared distance between full-precision weights and a target, both of that scale."""

    def loss(params: dict, _: object = None) -> jax.Array:
        return jnp.mean((params["w"] / scale - normal(2, *shape)) ** 2) / 2

    return loss(descend(make(500), loss, {"w": scale * normal(0, *shape), "binary_kernel": normal(1, 4, 4) / 2}, 500))
