"""Shapes, names, scales and dtypes that people's models have, and that must not spoil training."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from tests.helpers import assert_close, final, normal, signs, step_with, trajectory

every = pytest.mark.parametrize("tx", [bo.auto_bamsprod(200), bo.bamsprod(0.02)], ids=["auto_bamsprod", "bamsprod"])


def rms(x, axis=None):
    return np.sqrt(np.mean(np.square(x), axis))


def noise(params, steps=3):
    return jax.tree.map(lambda w: normal(7, steps, *w.shape), params)


def movement(tx, params, grads=None):
    return jax.tree.map(np.subtract, final(tx, params, grads or noise(params)), params)


def descend(tx, loss, params, batches):
    def step(carry, batch):
        return step_with(tx)(*carry, jax.grad(loss)(carry[0], batch)), None

    return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]


class Copier(nn.Module):
    """Gives each word's class, or with a tied head the word itself. The head starts at 0 if it is not tied."""

    std: float
    tied: bool

    @nn.compact
    def __call__(self, words):
        table = self.param("lookup", nn.initializers.normal(self.std), (600, 24))
        x = nn.LayerNorm()(bln.BinaryDense(24, input_quantizer=None)(table[words]))
        return x @ table.T if self.tied else nn.Dense(4, kernel_init=nn.initializers.zeros)(x)


@pytest.mark.parametrize(("std", "tied"), [(0.02, False), (1.0, False), (0.02, True), (0.2, True)])
@pytest.mark.slow
def test_an_embedding_learns_under_any_name(std, tied):
    model, words = Copier(std, tied), np.random.RandomState(0).randint(600, size=(300, 64))
    labels = jnp.arange(600) % (600 if tied else 4)

    def loss(params, words):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, words), labels[words]).mean()

    params = descend(bo.auto_bamsprod(300), loss, jax.jit(model.init)(jax.random.key(0), words[0]), words)
    assert np.mean(model.apply(params, jnp.arange(600)).argmax(-1) == labels) > 0.95


@pytest.mark.slow
def test_a_leafs_step_depends_on_no_name():
    table, kernel = normal(0, 50, 16) / 4, normal(1, 16, 16) / 4
    alone = movement(bo.auto_bamsprod(20), {"words": table, "binary_kernel": kernel})
    beside = movement(bo.auto_bamsprod(20), {"embedding": table, "binary_kernel": kernel})
    assert_close([alone["words"], alone["binary_kernel"]], [beside["embedding"], beside["binary_kernel"]], 1e-6)


@pytest.mark.parametrize("shape", [(3, 3, 16, 4), (7, 2, 32), (128, 4, 32), (4, 32, 128), (96, 3, 2, 16)])
@pytest.mark.slow
def test_convs_and_heads_step_like_the_flat_kernel(shape):
    inputs = shape[0] if shape[0] > 90 else np.prod(shape[:-1])
    w = np.float32(normal(0, *shape) / inputs**0.5)
    conv, dense = (
        movement(bo.auto_bamsprod(20), {"binary_kernel": x, "kernel": x}) for x in (w, w.reshape(inputs, -1))
    )
    for name in conv:
        assert rms(conv[name].ravel() - dense[name].ravel()) < 1e-4 * rms(dense[name])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.slow
def test_an_undeclared_stack_steps_about_as_its_layers_would(axis):
    params = {"binary_kernel": normal(0, 8, 32, 24) / 32**0.5, "kernel": normal(1, 8, 200, 24) / 200**0.5}
    params["scale"] = np.ones((8, 1, 24), np.float32)
    grads = jax.tree.map(lambda g: g * np.float32(np.logspace(0, -4, 8))[:, None, None], noise(params))
    declared = movement(bo.auto_bamsprod(20, stacked=1), params, grads)
    moved = (jax.tree.map(lambda x: np.moveaxis(x, -3, axis - 3), tree) for tree in (params, grads))
    for name, change in movement(bo.auto_bamsprod(20), *moved).items():
        ratios = rms(np.moveaxis(change, axis, 0), (1, 2)) / rms(declared[name], (1, 2))
        assert ratios.min() > 0.7 and ratios.max() < 1.5, name


@pytest.mark.parametrize("tx", [bo.auto_bamsprod(600), bo.bamsprod(0.02)])
@pytest.mark.parametrize("shape", [(16, 8), (40,)])
def test_weights_far_outside_the_window_learn(tx, shape):
    target, start = signs(normal(0, *shape)), 5 * normal(1, *shape)

    def loss(params, noise):
        return jnp.sum(bo.ste_sign(params["binary_kernel"]) * (noise / 2 - target))

    found = descend(tx, loss, {"binary_kernel": start}, normal(2, 600, *shape))
    assert np.mean(signs(found["binary_kernel"]) == target) > 0.97


@pytest.mark.slow
def test_weights_may_be_loaded_after_init():
    loaded = {"binary_kernel": normal(0, 64, 8) / 4, "kernel": normal(1, 64, 8) / 4}
    tx, grads = bo.auto_bamsprod(40), noise(loaded, 40)
    later = trajectory(tx, loaded, grads, tx.init(jax.tree.map(lambda w: w / 100, loaded)))
    assert_close(later, trajectory(tx, loaded, grads), 0)


@every
@pytest.mark.slow
def test_tiny_gradients_give_full_steps(tx):
    params = {"binary_kernel": normal(0, 16, 8) / 4, "kernel": normal(1, 16, 8) / 4, "bias": normal(2, 8)}
    small = jax.tree.map(lambda g: g * np.float32(1e-10), noise(params))
    assert_close(movement(tx, params, small), movement(tx, params), 2e-4)


@every
@pytest.mark.slow
def test_one_huge_gradient_freezes_no_leaf(tx):
    params = {"binary_kernel": np.full((16, 8), 0.2, np.float32), "bias": np.zeros(64, np.float32)}
    factors = np.ones((7, 200), np.float32)
    factors[[1, 2, 3, 4, 5, 6], [0, 0, 1, 1, 50, 50]] = [1e3, 1e30] * 3

    def late_step_lengths(factors):
        history, _ = trajectory(tx, params, jax.tree.map(lambda g: (g.T * factors).T, noise(params, 200)))
        return jax.tree.map(lambda w: jnp.abs(jnp.diff(w[100:], axis=0)).mean(), history)

    for calm, *spiked in jax.vmap(late_step_lengths)(factors).values():
        assert min(spiked) > 0.25 * calm


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "make",
    [functools.partial(bo.auto_bamsprod, 400, rate_factor=0.04)]
    + [functools.partial(tx, 2e-4) for tx in (bo.bamsprod, bo.bop)],
)
def test_a_half_precision_leaf_moves_as_a_float32_one(make, dtype):
    params = {"binary_kernel": np.zeros(2, np.float32), "half": jnp.array([1, 1, -1.5, 0], dtype)}
    params["full"] = np.float32(params["half"])
    grads = jax.tree.map(lambda w: jnp.tile(jnp.array([1, -1, 1, 1], w.dtype)[: len(w)], (400, 1)), params)
    found = final(make(), params, grads)
    assert np.abs(found["full"] - params["full"]).min() > 0.035
    assert_close(found["half"], found["full"], 2.5 * float(jnp.finfo(jnp.bfloat16).eps))
