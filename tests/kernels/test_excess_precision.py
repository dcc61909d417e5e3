"""On a GPU, XLA skips a cast to bfloat16 and back. A layer's scales and inputs must be rounded all the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._deploy.inlining import inline, widened
from bamsprod_optax._model import graph
from tests.helpers import assert_close, normal


def without_casts(function, *arguments):
    """Runs `function` with every bfloat16 value held as an unrounded float32."""
    jaxpr = graph.trace(function, *arguments)[0]
    return inline(jaxpr, list(map(widened, jax.tree.leaves(arguments))), {}, rounding=lambda x: x)[0]


@pytest.mark.parametrize("quantizer", [bo.ternary, bo.scaled_sign, bo.dorefa])
@pytest.mark.parametrize("kind", [bnn.BinaryLinear, functools.partial(bnn.BinaryConv, kernel_size=(1,))])
def test_an_inputs_scale(kind, quantizer):
    layer = kind(40, 3, input_quantizer=quantizer, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x = normal(0, 2, 5, 40).astype(jnp.bfloat16)
    assert_close(without_casts(layer, x), layer(x))


def test_a_kernels_scale():
    x, w = normal(0, 2, 40), normal(1, 40, 3).astype(jnp.bfloat16)
    product = functools.partial(bo.binary_dot, kernel_quantizer=bo.scaled_sign)
    assert_close(without_casts(product, x, w), product(x, bo.PackedArray.quantize(w, bo.scaled_sign)))


@pytest.fixture
def gpu_routines(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *operands, cuda, **others: cuda(*operands))
    yield
    jax.clear_caches()  # They hold traces of those routines.


@pytest.mark.usefixtures("gpu_routines")
@pytest.mark.slow
def test_a_packed_products_real_inputs_and_scales_of_groups():
    quantizer, x = functools.partial(bo.scaled_sign, group_size=32), normal(0, 1, 96)
    layer = bnn.BinaryLinear(
        96, 7, kernel_quantizer=quantizer, input_quantizer=None, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
    )
    packed = bnn.pack_weights(layer)
    inputs, kernel = (np.float32(each.astype(jnp.bfloat16)) for each in (x, packed.kernel[...].unpack()))
    assert_close(without_casts(packed, x), inputs @ kernel)
