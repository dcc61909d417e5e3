"""A program written against a release, and what it pickled, keep working."""

import json
import pickle

import flax
import jax
import numpy as np
import pytest

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._cli import _parser
from tests import signatures
from tests.helpers import FIXTURES, assert_close, row, trajectory
from tests.test_stored import GRADS, OPTIMIZERS, SAVED_AT

V1 = FIXTURES / "v1"
PUBLIC = json.loads((V1 / "public.json").read_text())
# CHANGELOG.md has the reasons and the upgrade step.
CHANGED = {
    ("bamsprod_optax.bamsprod", "eps"): "1e-16",
    ("bamsprod_optax.scale_by_bamsprod", "eps"): "1e-16",
    ("bamsprod_optax.scale_by_bamsprod", "learning_rate"): "required",
}


@pytest.fixture(scope="module")
def functions():
    return signatures.functions()


def test_every_call_still_binds(functions):
    def positional(parameters):
        flaxs = "parent", "name", "preferred_element_type"  # Their places depend on the release of Flax.
        return [name for name, kind, _ in parameters if kind == "POSITIONAL_OR_KEYWORD" and name not in flaxs]

    for name, old in PUBLIC["functions"].items():
        new = functions[name]
        old = [(parameter, kind, CHANGED.get((name, parameter), default)) for parameter, kind, default in old]
        assert positional(new)[: len(positional(old))] == positional(old), name
        defaults = {parameter: default for parameter, kind, default in new if not kind.startswith("VAR")}
        for parameter, kind, default in old:
            assert kind.startswith("VAR") or defaults.pop(parameter) == default, (name, parameter)
        passed_on = any(kind == "VAR_POSITIONAL" for _, kind, _ in old) and name.endswith("__init__")
        assert passed_on or "required" not in defaults.values(), name


def test_every_flag_remains():
    # With no rate, a new run uses `auto_bamsprod`. `test_stored.py` checks that an older one resumes at its own.
    assert set(PUBLIC["flags"]) - set(signatures.flags()) == {"train --learning-rate=0.01"}
    assert "train --learning-rate=None" in signatures.flags()


@pytest.mark.parametrize("recipe", PUBLIC["recipes"])
def test_recipes_keep_their_shapes(recipe):
    assert signatures.recipe_shapes(recipe) == PUBLIC["recipes"][recipe]


def test_pickled_optimizer_states_resume():
    expected = np.load(V1 / "expected.npz")
    for name, (params, state) in pickle.loads((V1 / "optimizers.pickle").read_bytes()).items():
        history, _ = trajectory(OPTIMIZERS[name], params, row(GRADS, slice(SAVED_AT, None)), state)
        assert_close(history["layer"]["binary_kernel"][-1], expected[name], 1e-4)


def test_pickled_layers_run():
    # Flax 0.12 stores a module otherwise, and cannot read its own older pickles.
    path = V1 / f"layers-flax-{'0.11.2' if flax.__version__.startswith('0.11.') else '0.12.12'}.pickle"
    stored = pickle.loads(path.read_bytes())
    x, (model, y), (linen, variables, linen_y) = stored["x"], stored["nnx"], stored["linen"]
    assert_close([model(x), bnn.freeze(model, x)(x), linen.apply(variables, x)], [y, y, linen_y], 1e-4)
    model.layers[-1].input_quantizer = bo.ste_sign  # The same values.
    assert_close(jax.jit(lambda model: model(x))(model), y, 1e-4)


def test_every_abbreviated_flag_keeps_its_meaning():
    released = [flag.split()[1].split("=")[0] for flag in PUBLIC["flags"] if flag.startswith("train --")]
    for flag in set(released) - {"--help"}:
        value = "mlp" if flag == "--recipe" else "4"
        shortest = next(flag[:n] for n in range(3, 20) if sum(other.startswith(flag[:n]) for other in released) == 1)
        assert _parser().parse_args(["train", shortest, value]) == _parser().parse_args(["train", flag, value])
