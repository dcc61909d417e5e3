"""Optimizer states that a release wrote must open in every later one."""

import pickle

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import bamsprod_optax as bo
from tests.helpers import FIXTURES, assert_close, problem, row, trajectory

PARAMS, GRADS = problem()
SAVED_AT = 21
OPTIMIZERS = {
    "bamsprod": optax.chain(bo.bamsprod(0.3), bo.track_flips()),
    "bop": bo.bop(0.01, 0.1, 0.05),
    "bop2": bo.bop2(0.01, 0.1, 0.05),
    "stacked": bo.bamsprod(0.3, stacked={"layer": 1}),
    "auto_muon": bo.auto_muon(50),
    "anytime": bo.auto_muon(),
    "auto_bamsprod": bo.auto_bamsprod(50),
    "anytime_bamsprod": bo.auto_bamsprod(mu_dtype="bfloat16"),
    "banded_adam": optax.chain(bo.with_band(optax.scale_by_adam(), 0.3), optax.scale(-0.3)),
}


@pytest.mark.parametrize("version", ["v1", "v3", "v6"])
def test_optimizer_state_resumes(version):
    expected = np.load(FIXTURES / version / "expected.npz")
    fresh = {name: (PARAMS, tx.init(PARAMS)) for name, tx in OPTIMIZERS.items() if name in expected}
    with ocp.StandardCheckpointer() as checkpointer:
        carries = checkpointer.restore(FIXTURES / version / "optimizers", jax.device_put(fresh, jax.devices()[0]))
    for name, (params, state) in carries.items():
        history, _ = trajectory(OPTIMIZERS[name], params, row(GRADS, slice(SAVED_AT, None)), state)
        assert_close(history["layer"]["binary_kernel"][-1], expected[name], 1e-4)


def test_pickled_optimizer_states_resume():
    expected = np.load(FIXTURES / "v1" / "expected.npz")
    for name, (params, state) in pickle.loads((FIXTURES / "v1" / "optimizers.pickle").read_bytes()).items():
        history, _ = trajectory(OPTIMIZERS[name], params, row(GRADS, slice(SAVED_AT, None)), state)
        assert_close(history["layer"]["binary_kernel"][-1], expected[name], 1e-4)
