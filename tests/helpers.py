"""Small problems that several test files share."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import chex
import jax
import jax.export
import numpy as np
import optax
import pytest
from flax import nnx

FIXTURES = Path(__file__).parent / "fixtures"
COMMAND = "-m", "bamsprod_optax.training"


def recorded(peer, network):
    with np.load(FIXTURES / f"{peer}.npz") as file:
        return {key.split("/")[1]: file[key] for key in file if key.startswith(f"{network}/")}


def normal(seed, *shape):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def signs(x):
    return np.where(x >= 0, 1, -1).astype(np.float32)


def problem(steps=40, seed=0):
    """Mixed parameters, and gradients whose size differs from weight to weight, so that the band binds."""
    random = np.random.RandomState(seed)
    params = {"bias": random.normal(size=8) * 2, "layer": {"binary_kernel": random.uniform(-1, 1, (16, 8))}}
    grads = jax.tree.map(
        lambda p: (random.normal(size=(steps, *p.shape)) + 0.2) * np.exp(random.normal(size=p.shape)), params
    )
    return jax.tree.map(np.float32, (params, grads))


def step_with(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def trajectory(tx, params, grads, state=None):
    """The parameters after each step, and the last state."""

    def step(carry, grads):
        carry = step_with(tx)(*carry, grads)
        return carry, carry[0]

    (_, state), history = jax.lax.scan(step, (params, tx.init(params) if state is None else state), grads)
    return history, state


def row(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def final(tx, params, grads):
    return row(trajectory(tx, params, grads)[0], -1)


def _plain(tree):
    """Keeps every key, but not the difference between NNX's state and a dict, or a tuple and a list."""
    if isinstance(tree, nnx.Variable):
        return _plain(*jax.tree.leaves(tree))
    if isinstance(tree, Mapping):
        return {key: _plain(value) for key, value in tree.items()}
    if type(tree) in (tuple, list):
        return list(map(_plain, tree))
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def assert_close(actual, expected, atol=1e-5, rtol=0.0):
    """Chex's comparison, except that NaN is never close and shapes do not broadcast."""
    actual, expected = _plain(actual), _plain(expected)
    assert jax.tree.leaves(actual) and not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(actual))
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, atol=atol, rtol=rtol)


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0)


def run_as(platform, function, *arguments):
    """Runs the program that JAX writes for another platform, on this one."""
    unchecked = [jax.export.DisabledSafetyCheck.platform()]
    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
    with jax.default_matmul_precision(None):
        return jax.export.export(flat, platforms=[platform], disabled_checks=unchecked)(*leaves).call(*leaves)


def run(*arguments):
    """The command line, in this process."""
    from bamsprod_optax.training._cli import main

    main(list(map(str, arguments)))


def write_table(name, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def tiny_recipe():
    """A context in which `small` is narrow enough to commit, and a table's run is short."""
    from bamsprod_optax.training._tasks.supervised.recipes import RECIPES, Recipe, mlp

    small = Recipe(functools.partial(mlp, widths=(16,)), 20, 64)
    return mock.patch.dict(RECIPES, small=small, table=RECIPES["table"]._replace(steps=20, batch_size=64))


def run_tiny(*arguments):
    with tiny_recipe():
        run(*arguments)


@contextlib.contextmanager
def interrupted_after(step):
    """The run inside saves a checkpoint at `step`, and is stopped a dispatch later."""
    from bamsprod_optax._runs import checkpoints

    saves = iter([checkpoints.save])

    def save_once(*arguments, **trees):
        """On an accelerator the next dispatch may be the last, after which the loop saves without asking."""
        return next(saves, mock.Mock(side_effect=KeyboardInterrupt))(*arguments, **trees)

    def is_due(deadline, steps):
        if steps.start >= step:
            raise KeyboardInterrupt
        return steps.stop >= step

    with (
        mock.patch("bamsprod_optax.training._loop._is_due", is_due),
        mock.patch.object(checkpoints, "save", save_once),
        pytest.raises(KeyboardInterrupt),
    ):
        yield


def start(*arguments, devices=1):
    """A new Python process on `devices` simulated CPUs."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *map(str, arguments)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output
