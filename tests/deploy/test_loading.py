"""`load` refuses a model that computes something else, whatever differs."""

import functools
import json
from typing import NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import linen as nn
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, assert_equal, normal
from tests.models import Wired, filled

X = normal(0, 5, 8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def between(function):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(8, 40, rngs=rngs), function, bnn.BinaryLinear(40, 3, input_quantizer=None, rngs=rngs)
    )


@pytest.mark.parametrize("sample", [(X,), ()])
def test_other_code_between_the_layers(path, sample):
    bnn.freeze(between(nnx.relu), *sample).save(path)
    assert_close(bnn.load(path, between(lambda x: jnp.maximum(x, 0)))(X), between(nnx.relu)(X), 1e-4)
    for other in (nnx.gelu, nnx.relu6, lambda x: 1.01 * nnx.relu(x), lambda x: nnx.relu(x)[..., ::-1]):
        with pytest.raises(ValueError, match="outputs differ from the saved model's.*check_outputs=False"):
            bnn.load(path, between(other))
    with pytest.raises(ValueError, match="outputs have the shapes"):
        bnn.load(path, between(lambda x: x[None]))
    assert_close(bnn.load(path, between(nnx.gelu), check_outputs=False)(X), between(nnx.gelu)(X), 1e-4)


def test_another_encoding_of_the_inputs(path):
    bnn.freeze(bnn.BinaryLinear(8, 3, input_quantizer=bo.ternary, rngs=nnx.Rngs(0))).save(path)
    with pytest.raises(ValueError, match="has input_encoding"):
        bnn.load(path, bnn.BinaryLinear(8, 3, input_quantizer=bo.scaled_sign, rngs=nnx.Rngs(0)))


@pytest.mark.slow
def test_a_linen_model_of_tokens_with_another_setting(path):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens, temperature):
            return bln.BinaryDense(5)(nn.Embed(10, 32)(tokens)) / temperature

    tokens = np.arange(6).reshape(2, 3)
    variables = Model().init(jax.random.key(0), tokens, 1)
    bln.export(Model(), variables, path, tokens, temperature=2)
    assert_close(bln.load(path, Model(), variables, tokens, temperature=2)(tokens), Model().apply(variables, tokens, 2))
    with pytest.raises(ValueError, match="outputs differ"):
        bln.load(path, Model(), variables, tokens, temperature=3)


@pytest.mark.slow
def test_the_file_holds_only_a_coarse_range_of_the_sample(path):
    def saved(sample):
        bnn.export(between(nnx.relu), path, sample)
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata()  # Its checksum covers the arrays.

    first, second = (np.float32([[low] * 8, [high] * 8]) for low, high in ((1.1, 6.3), (1.7, 6.9)))
    assert saved(first) == saved(second) and json.loads(saved(first)["fingerprint"])["ranges"] == [[[1] * 8, [7] * 8]]


@pytest.mark.slow
def test_a_change_that_only_a_few_rows_show(path):
    bnn.freeze(between(nnx.relu), X).save(path)
    with pytest.raises(ValueError, match="outputs differ"):
        bnn.load(path, between(lambda x: jnp.clip(x, 0, 300)))


@pytest.mark.parametrize(("low", "high"), [(0, 6e4), (1e9, 2e9), (0, 1e-6)])
@pytest.mark.slow
def test_changed_code_in_any_units(path, low, high):
    def model(width):
        rngs = nnx.Rngs(0)
        return nnx.Sequential(lambda x: (x - low) / width - 0.5, bnn.BinaryLinear(8, 4, rngs=rngs))

    bnn.export(model(high - low), path, np.random.default_rng(0).uniform(low, high, (64, 8)).astype(np.float32))
    bnn.load(path, model(high - low)).save(path)  # The range survives another save.
    with pytest.raises(ValueError, match="outputs differ"):
        bnn.load(path, model(0.9 * (high - low)))


@pytest.mark.parametrize("width", [3, 100])
@pytest.mark.slow
def test_a_masked_output_hides_no_change(path, width):
    def model(factor):
        layer = bnn.BinaryLinear(8, width, input_quantizer=None, rngs=nnx.Rngs(0))
        return nnx.Sequential(layer, lambda y: jnp.where(jnp.arange(width)[None] == 0, -1e7, factor * y))

    bnn.export(model(1), path, X)
    with pytest.raises(ValueError, match="outputs differ"):
        bnn.load(path, model(1.01))


@pytest.mark.slow
def test_outputs_in_large_units(path):
    bnn.export(between(lambda x: 1e12 * x), path, X)
    with pytest.raises(ValueError, match="outputs differ"):
        bnn.load(path, between(lambda x: 1.01e12 * x))


@pytest.mark.slow
def test_another_order_of_arithmetic_is_no_change(path):
    """The difference is 0 but for rounding, so the order decides its sign."""

    def model(total):
        def wiring(layer, norm, x):
            tie = total(x[:, :1], x[:, 1:2], x[:, 2:3]) - (x[:, :1] + x[:, 2:3]) - x[:, 1:2]
            return layer(jnp.concatenate([tie, x[:, 1:]], 1))

        return Wired(wiring)

    first, second = model(lambda a, b, c: (a + b) + c), model(lambda a, b, c: a + (b + c))
    bnn.export(first, path, X)
    assert (first(normal(0, 64, 8)) != second(normal(0, 64, 8))).any()
    bnn.load(path, second)


class Pair(NamedTuple):
    left: jax.Array
    right: jax.Array


def test_inputs_that_are_pytrees(path):
    def add(weight):
        return Wired(lambda layer, norm, x: layer(sum(jax.tree.leaves(x))) * weight)

    with pytest.warns(UserWarning, match="did not run on synthetic inputs"):
        bnn.freeze(Wired(lambda layer, norm, x: layer(x["a"]))).save(path)
    bnn.export(add(1), path, {"a": X, "b": [X, None]})
    with pytest.raises(ValueError, match="outputs differ"):
        bnn.load(path, add(2))
    bnn.export(add(1), path, Pair(X, X))
    with pytest.warns(UserWarning, match="not checked.*Give `load` a sample"):
        bnn.load(path, add(1))
    with pytest.raises(ValueError, match="outputs differ"):
        bnn.load(path, add(2), Pair(X, X))


def test_stablehlo_takes_pytrees_and_array_keywords(tmp_path):
    class Model(bnn.BinaryLinear):
        def __call__(self, x, train, *, shift, mode):
            return {mode: super().__call__(x["a"] + shift) * (not train)}

    model, shift = Model(8, 3, rngs=nnx.Rngs(0)), normal(1, 8)
    bnn.export(model, tmp_path / "model.stablehlo", {"a": X}, False, shift=shift, mode="y")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    assert_equal(exported.call({"a": X[:2]}, shift=-shift), model({"a": X[:2]}, False, shift=-shift, mode="y"))


@pytest.mark.parametrize(
    "other",
    [
        lambda layer, norm, x: norm(layer(x)),
        lambda layer, norm, x: bo.ste_sign(-norm(layer(x))),
        lambda layer, norm, x: bo.ste_sign(norm(layer(x).astype(jnp.bfloat16))),
        lambda layer, norm, x: bo.ste_sign(norm(layer(x))) + norm.bias[...],
        lambda layer, norm, x: layer(x),
    ],
)
def test_a_call_that_the_fold_does_not_fit(path, other):
    def wiring(layer, norm, x):
        return other(layer, norm, x) if x.ndim == 3 else bo.ste_sign(norm(layer(x)))

    model = Wired(wiring)
    nnx.update(model, filled(nnx.state(model)))
    model.eval()
    frozen = bnn.freeze(model, X)
    assert "norm/threshold" in frozen.arrays
    assert_close(frozen(X[None]), jax.jit(functools.partial(model))(X[None]))
    frozen.save(path)
    loaded = bnn.load(path, model)
    assert_equal(loaded(X[:1]), model(X[:1]))
    with pytest.raises(ValueError, match="holds only a threshold.*sample like this call"):
        loaded(X[None])
