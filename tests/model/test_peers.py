"""Against outputs recorded from Larq and Brevitas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, assert_equal, recorded, trajectory

RNGS = dict(use_bias=False, rngs=nnx.Rngs(0))


def results(first, norm, flatten, head, weights, x, cotangent):
    for variable, value in zip(
        (first.kernel, norm.scale, norm.bias, norm.mean, norm.var, head.kernel), weights, strict=True
    ):
        variable[...] = jnp.asarray(value)
    model = nnx.Sequential(first, norm, flatten, head)
    model.eval()
    grads, d_x = nnx.jit(nnx.grad(lambda model, x: (model(x) * cotangent).sum(), argnums=(0, 1)))(model, x)
    return model(x), bnn.freeze(model, x)(x), d_x, *(grads["layers"][i]["binary_kernel"][...] for i in (0, 3))


@pytest.mark.parametrize("network", ["dense", "conv"])
@pytest.mark.slow
def test_larq(network):
    theirs = recorded("larq", network)
    if network == "dense":
        first = bnn.BinaryLinear(12, 40, input_quantizer=None, **RNGS)
        head = bnn.BinaryLinear(40, 5, input_quantizer=bo.approx_sign, **RNGS)
    else:
        first = bnn.BinaryConv(3, 6, (3, 3), 2, pad_value=1, **RNGS)
        head = bnn.BinaryLinear(54, 5, input_quantizer=bo.swish_sign, **RNGS)
    norm = nnx.BatchNorm(first.out_features, epsilon=1e-3, rngs=nnx.Rngs(0))
    weights = [theirs[f"weight{index}"] for index in range(6)]
    ours = results(first, norm, lambda x: x.reshape(len(x), -1), head, weights, theirs["x"], theirs["cotangent"])
    assert_close(ours, [theirs[key] for key in ("y", "y", "d_x", "d_kernel", "d_head")], 1e-4)


def from_torch(weight):
    return np.transpose(weight, (*range(2, weight.ndim), 1, 0))


@pytest.mark.parametrize("network", ["dense", "conv"])
def test_brevitas(network):
    theirs = recorded("brevitas", network)
    options = dict(kernel_quantizer=functools.partial(bo.ste_sign, clip=None), **RNGS)
    if network == "dense":
        first, head = bnn.BinaryLinear(12, 40, **options), bnn.BinaryLinear(40, 5, **options)
    else:
        first, head = bnn.BinaryConv(3, 6, (3, 3), 2, padding=1, **options), bnn.BinaryLinear(54, 5, **options)
    norm = nnx.BatchNorm(first.out_features, rngs=nnx.Rngs(0))
    stats = [theirs[f"2.{name}"] for name in ("weight", "bias", "running_mean", "running_var")]
    weights = [from_torch(theirs["1.weight"]), *stats, from_torch(theirs["5.weight"])]
    x, d_x = (np.moveaxis(theirs[key], 1, -1) for key in ("x", "d_x"))
    ours = results(
        first, norm, lambda x: jnp.moveaxis(x, -1, 1).reshape(len(x), -1), head, weights, x, theirs["cotangent"]
    )
    assert_close(
        ours, [theirs["y"], theirs["y"], d_x, from_torch(theirs["d_kernel"]), from_torch(theirs["d_head"])], 1e-4
    )


def test_bop_flips_the_same_weights_as_larqs():
    theirs = recorded("larq", "bop")
    trees = jax.tree.map(lambda key: {"binary_kernel": theirs[key]}, ["start", "gradients"])
    assert np.count_nonzero(np.diff(theirs["weights"], axis=0)) > 50
    assert_equal(trajectory(bo.bop(0.01, 0.1, 0.05), *trees)[0]["binary_kernel"], theirs["weights"])
