import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.deploy.exported import Wiring
from tests.helpers import assert_close, assert_equal, normal, signs
from tests.models import call

X, KEY = normal(0, 5, 7, 4), jax.random.key(0)
CHOICE = dict(where=lambda path, layer: path != "last", real_inputs=lambda path, layer: path == "first")


class Float(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
        self.middle = nnx.Conv(6, 3, (1,), rngs=rngs)

    def __call__(self, x):
        return self.last(self.middle(self.first(x)))


class Compact(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="last")(nn.Conv(3, (1,), name="middle")(nn.Dense(6, name="first")(x)))


class WithSetup(nn.Module):
    def setup(self):
        self.first, self.middle, self.last = nn.Dense(6), nn.remat(nn.Conv)(3, (1,)), nn.Dense(2)

    def encode(self, x):
        return self.middle(self.first(x))

    def __call__(self, x):
        return self.last(self.encode(x))


def by_hand(params):
    first, middle, last = (np.asarray(params[name]["kernel"]) for name in ("first", "middle", "last"))
    return signs(X @ signs(first)) @ signs(middle[0]) @ last


def test_nnx_keeps_weights_and_leaves_the_original():
    model = Float(nnx.Rngs(0))
    before, binary = call(model, X), bnn.binarize(model, **CHOICE)
    assert_close(call(binary, X), by_hand(nnx.to_pure_dict(nnx.state(model))))
    assert_equal(binary.middle.binary_kernel, model.middle.kernel)
    assert sum(jax.tree.leaves(bo.binary_mask(nnx.state(binary)))) == 2
    assert_equal(call(model, X), before)


@pytest.mark.parametrize("model", [Compact(), WithSetup()])
@pytest.mark.slow
def test_linen_keeps_weights_and_leaves_the_original(model):
    variables = model.init(KEY, X)
    before = model.apply(variables, X)
    binary, converted = bln.binarize(model, variables, X, **CHOICE)
    expected = by_hand(variables["params"])
    assert_close([jax.jit(binary.apply)(converted, X), bln.freeze(binary, converted, X)(X)], [expected] * 2)
    assert jax.tree.structure(binary.init(KEY, X)) == jax.tree.structure(converted)
    assert np.any(jax.grad(lambda v: binary.apply(v, X).sum())(converted)["params"]["first"]["binary_kernel"])
    assert_equal(model.apply(variables, X), before)


@pytest.mark.slow
def test_linen_converts_other_methods_too():
    binary, variables = bln.binarize(WithSetup(), WithSetup().init(KEY, X), X)
    assert set(np.unique(binary.apply(variables, X, method="encode"))) <= set(range(-6, 7, 2))


@pytest.mark.parametrize("quantizer", [bo.ste_sign, bo.ternary])
@pytest.mark.slow
def test_attention_projections(quantizer):
    options, x = dict(kernel_quantizer=quantizer, input_quantizer=None), normal(0, 1, 3, 32) / 4
    linen = nn.MultiHeadDotProductAttention(2)
    variables = linen.init(KEY, x)
    quantized = jax.tree.map(lambda p: quantizer(p) if p.ndim == 3 else p, variables)
    model = nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0))
    nnx.update(model, variables["params"])
    model, (binary, converted) = bnn.binarize(model, **options), bln.binarize(linen, variables, x, **options)
    outputs = call(model, x), binary.apply(converted, x), bnn.freeze(model)(x), bln.freeze(binary, converted, x)(x)
    assert_close(outputs, [linen.apply(quantized, x)] * 4, 1e-4)
    assert sum(jax.tree.leaves(bo.binary_mask(converted))) == 4


def with_values(params):
    """In eighths, so that sums are exact in any order."""
    return jax.tree.map(lambda like: jnp.asarray(np.round(normal(like.size, *like.shape) * 8) / 8), params)


def assert_is_flaxs_on_signs(linen, model, x, *arguments):
    """In both APIs, latent and packed."""
    variables = with_values(jax.eval_shape(lambda: linen.init(KEY, x, *arguments)))
    params = variables["params"]
    expected = linen.apply({"params": params | {"kernel": signs(params["kernel"])}}, signs(x), *arguments)
    nnx.update(model, params)
    model, (binary, converted) = bnn.binarize(model), bln.binarize(linen, variables, x, *arguments)
    packed = bnn.pack_weights(model), bln.pack_weights(binary, converted, x, *arguments)

    @jax.jit
    def outputs(models, trees):
        return [model(x, *arguments) for model in models] + [binary.apply(tree, x, *arguments) for tree in trees]

    assert_equal(outputs((model, packed[0]), (converted, packed[1])), [expected] * 4)


@pytest.mark.parametrize(
    ("equation", "shape", "kernel", "bias"),
    [
        ("btd,hdk->bthk", (2, 3, 32), (4, 32, 5), (4, 5)),
        ("btd,hdk->bkht", (2, 3, 32), (4, 32, 5), (5, 4)),
        ("...hk, khd -> ...d", (2, 3, 5, 8), (8, 5, 6), (6,)),
        ("ebd,edf->ebf", (3, 2, 33), (3, 33, 4), (3, 4)),
        ("...d,...df->...f", (2, 3, 8), (3, 8, 4), (3, 4)),
    ],
)
@pytest.mark.slow
def test_einsum(equation, shape, kernel, bias):
    model = nnx.Einsum(equation, kernel, bias, rngs=nnx.Rngs(0))
    assert_is_flaxs_on_signs(nn.Einsum(kernel, equation), model, normal(0, *shape))


def test_an_equation_given_in_the_call():
    model, linen = nnx.Einsum("bd,df->bf", (32, 32), rngs=nnx.Rngs(0)), nn.Einsum((32, 32), use_bias=False)
    assert_is_flaxs_on_signs(linen, model, normal(0, 2, 32), "bd,fd->bf")


@pytest.mark.slow
def test_general_layers_with_batch_axes():
    linen = nn.DenseGeneral((2, 3), axis=(-1, 1), batch_dims=(0,))
    model = nnx.LinearGeneral((7, 4), (2, 3), axis=(-1, 1), batch_axis={0: 5}, rngs=nnx.Rngs(0))
    assert_is_flaxs_on_signs(linen, model, X)
    ours, flaxs = bln.binarize(linen, linen.init(KEY, X), X)[0].init(KEY, X), linen.init(KEY, X)
    assert_equal(ours["params"]["binary_kernel"], flaxs["params"]["kernel"])


@pytest.mark.parametrize(
    ("given", "options"),
    [(jnp.float32, dict(dtype=jnp.bfloat16)), (jnp.bfloat16, dict(param_dtype=jnp.bfloat16)), (jnp.bfloat16, {})],
)
@pytest.mark.slow
def test_output_dtypes_are_kept(given, options):
    x, model, linen = X.astype(given), nnx.Linear(4, 2, **options, rngs=nnx.Rngs(0)), nn.Conv(2, (3,), **options)
    variables = linen.init(KEY, x)
    binary, converted = bln.binarize(linen, variables, x)
    assert bnn.binarize(model)(x).dtype == bnn.freeze(bnn.binarize(model))(x).dtype == model(x).dtype
    assert binary.apply(converted, x).dtype == linen.apply(variables, x).dtype


def test_a_kernel_that_cannot_be_converted_gets_a_warning():
    class Own(nnx.Module):
        def __init__(self):
            self.kernel = nnx.Param(jnp.ones((4, 4)))

        def __call__(self, x):
            return x @ self.kernel[...]

    model = nnx.Sequential(Own(), nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    with pytest.warns(UserWarning, match="cannot convert {'layers/0': 'Own'}"):
        bnn.binarize(model)
    linen = nn.Sequential([nn.ConvLocal(3, (1,)), nn.Dense(2)])
    with pytest.warns(UserWarning, match="cannot convert {'layers_0': 'ConvLocal'}"):
        bln.binarize(linen, linen.init(KEY, X), X)
    with warnings.catch_warnings(action="error", category=UserWarning):
        bnn.binarize(model, where=lambda path, layer: path == "layers/1")


@pytest.mark.slow
def test_conversions_do_not_share_a_trace_under_nn_jit():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jitted(name="inner")(x)

    jitted = nn.jit(Compact)
    variables = Outer().init(KEY, X)
    Outer().apply(variables, X)
    first, middle, last = (signs(variables["params"]["inner"][name]["kernel"]) for name in ("first", "middle", "last"))
    for quantizer, numpy in ((None, np.asarray), (bo.ste_sign, signs)):
        binary, converted = bln.binarize(Outer(), variables, X, input_quantizer=quantizer)
        assert_close(binary.apply(converted, X), numpy(numpy(numpy(X) @ first) @ middle[0]) @ last, 1e-4)


@pytest.mark.slow
def test_each_layer_gets_its_own_learned_sign():
    model = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2)))
    first, second = bnn.binarize(model, input_quantizer=bnn.RSign(4)).layers
    assert first.input_quantizer.threshold is not second.input_quantizer.threshold
    binary, variables = bln.binarize(Compact(), Compact().init(KEY, X), X, input_quantizer=bln.RSign())
    widths = [layer["input_quantizer"]["threshold"].size for _, layer in sorted(variables["params"].items())]
    assert widths == [4, 3, 6]
    assert_equal(binary.apply(variables, X), bln.freeze(binary, variables, X)(X))


def test_refusals():
    with pytest.raises(ValueError, match="nothing to convert.*'first'"):
        bnn.binarize(Float(nnx.Rngs(0)), where=lambda path, layer: path == "typo")
    with pytest.raises(TypeError, match="must be a function"):
        bnn.binarize(Float(nnx.Rngs(0)), where=["first"])
    with pytest.raises(TypeError, match="what `model.init` returns"):
        bln.binarize(Compact(), Compact().init(KEY, X)["params"], X)


def relu_net(*between):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Conv(4, 6, (3,), rngs=rngs), *between, nnx.Linear(6, 2, rngs=rngs))


def pool(x):
    return nnx.avg_pool(nnx.max_pool(x, (2,)), (2,))


@pytest.mark.parametrize(
    ("between", "sign"),
    [
        ([nnx.relu], bo.ste_sign),
        ([nnx.relu], bnn.RSign(6)),
        ([nnx.relu6, pool, nnx.Dropout(0.5, rngs=nnx.Rngs(0))], bo.xnor_sign),
        ([nnx.sigmoid, lambda x: jnp.concatenate([x[..., :3], x[..., 3:] ** 2], -1).mean(1)], bo.scaled_sign),
    ],
)
def test_a_sign_after_a_relu_is_refused(between, sign):
    last = f"layers/{len(between) + 1}"
    with pytest.raises(ValueError, match=f"{last}.*never negative.*ste_heaviside"):
        bnn.binarize(relu_net(*between), where=lambda path, _: path == last, input_quantizer=sign)


@pytest.mark.parametrize(
    ("between", "options"),
    [
        ([nnx.relu], dict(input_quantizer=bo.ste_heaviside)),
        ([nnx.relu], dict(input_quantizer=bo.dorefa)),
        ([nnx.relu], dict(real_inputs=lambda path, _: path == "layers/2")),
        ([nnx.relu, nnx.BatchNorm(6, rngs=nnx.Rngs(0))], {}),
        ([nnx.relu, lambda x: x - 0.5], {}),
        ([nnx.leaky_relu], {}),
    ],
)
def test_other_nets_stay_alive(between, options):
    assert bnn.binarize(relu_net(*between), **options)(X).std(0).mean() > 0.1


def test_a_relu_is_found_in_linen_and_across_the_rounds_of_a_scan():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.relu(nn.Dense(4)(x)), None

    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    with pytest.raises(ValueError, match="Dense_0.*never negative"):
        bln.binarize(model, model.init(KEY, X, None), X, None)


def test_a_model_that_no_usual_input_fits_needs_a_sample():
    model = nnx.Sequential(lambda pair: pair["a"], relu_net(nnx.relu))
    with pytest.raises(ValueError, match="Pass sample inputs"):
        bnn.binarize(model)
    with pytest.raises(ValueError, match="never negative"):
        bnn.binarize(model, {"a": X})


def test_a_factory_gives_each_layer_its_quantizers():
    def react(path, layer):
        return dict(input_quantizer=bnn.RSign(layer.in_features), kernel_quantizer=bnn.LearnedScale())

    model = Float(nnx.Rngs(0))
    binary = bnn.binarize(model, quantizers=react, **CHOICE)
    assert binary.first.input_quantizer is None and binary.middle.input_quantizer.threshold.shape == (6,)
    params = {name: dict(layer) for name, layer in nnx.to_pure_dict(nnx.state(model)).items()}
    options = dict(input_quantizer=bln.RSign(), kernel_quantizer=bln.LearnedScale())
    linen, variables = bln.binarize(Compact(), {"params": params}, X, quantizers=lambda *_: options, **CHOICE)
    first, middle, last = (np.asarray(params[name]["kernel"]) for name in ("first", "middle", "last"))
    first, middle = (signs(w) * np.abs(w).mean(0) for w in (first, middle[0]))
    assert_close([binary(X), linen.apply(variables, X)], [signs(X @ first) @ middle @ last] * 2)
    with pytest.raises(TypeError, match="`quantizers` returned"):
        bnn.binarize(model, quantizers=lambda path, layer: bo.ste_sign)


@pytest.mark.slow
def test_a_stack_gets_quantizer_variables_for_each_layer():
    stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
    run = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
    model = bnn.binarize(Wiring(run, stack), input_quantizer=bnn.RSign(4), kernel_quantizer=bnn.LearnedScale())
    x = X
    for w in np.asarray(stack.kernel[...]):
        x = signs(x) @ signs(w) * np.abs(w).mean(0)
    assert_close([model(X), bnn.pack_weights(model)(X), bnn.freeze(model, X)(X)], [x] * 3)
