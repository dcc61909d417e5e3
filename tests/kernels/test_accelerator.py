"""The programs that JAX writes for GPUs and TPUs, run here against NumPy."""

import functools
import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._kernels.attention import causal_attention
from tests.helpers import assert_close, assert_equal, normal, run_as, signs
from tests.optim import reference
from tests.quant.test_tokens_and_groups import grouped, int8, quantized

INPUTS = {"sign": (bo.ste_sign, signs), "int8": (bo.int8_per_token, int8), "real": (None, np.float64)}


def lowered(platform, function, *arguments):
    with jax.default_matmul_precision(None):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("platform", "name", "size", "inputs", "rows"),
    [
        ("cuda", "ternary", 48, "real", 5),
        ("cuda", "ternary", None, "sign", 4),
        ("cuda", "scaled_sign", None, "sign", 1),
        ("cuda", "ternary", None, "int8", 2),
        ("cuda", "scaled_sign", 48, "sign", 3),
        ("cuda", "ternary", 144, "real", 1),
        ("cuda", "scaled_sign", None, "real", 150),
        ("cuda", "ternary", None, "int8", 16),
        ("tpu", "ternary", 16, "real", 5),
        ("tpu", "scaled_sign", None, "sign", 5),
    ],
)
def test_packed_products(platform, name, size, inputs, rows):
    x, w = normal(0, rows, 144), normal(1, 144, 3)  # The last word is half full.
    x *= np.float32([1e20, 1e-20 if inputs == "real" else 1, 0, 1, 1])[np.arange(rows) % 5, None]
    w *= np.float32([1e-9, 1, 1e9] if size and name != "ternary" else [1])
    (quantizer, formula), values = INPUTS[inputs], np.float64(quantized(w, name, size))
    product = functools.partial(bo.binary_dot, input_quantizer=quantizer)
    broken, kernel = np.where(np.arange(144) == 5, np.nan, x[::-1]), bo.PackedArray.quantize(w, grouped(name, size))
    found, spoiled = run_as(
        platform, lambda *both: jax.lax.map(lambda x: product(x, kernel), jnp.stack(both)), x, broken
    )
    unit = np.abs(formula(x)) @ np.abs(values) + 1e-38
    assert_close(np.float64(found) / unit, formula(x) @ values / unit, 1e-6 if platform == "cuda" else 2e-5)
    assert np.isnan(spoiled).all()


@pytest.mark.parametrize(("platform", "rows"), [("cuda", 1), ("cuda", 5), ("tpu", 5)])
@pytest.mark.parametrize("quantizer", [bo.int8_per_token, bo.ste_sign])
@pytest.mark.slow
def test_sums_stay_exact(platform, rows, quantizer):
    """They are odd and beyond 2,048, so that neither half precision holds them."""
    layer = bnn.BinaryLinear(4099, 1, input_quantizer=quantizer, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.ones((4099, 1))
    x, packed = np.full((rows, 4099), 127, np.float32), bnn.pack_weights(layer)
    expected = np.full((rows, 1), 4099 * (127 if quantizer is bo.int8_per_token else 1))
    assert_equal(run_as(platform, lambda x: [layer(x), packed(x)], x), [expected] * 2)


@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"])
@pytest.mark.slow
def test_a_kernel_sharded_by_its_inputs(kind, rows):
    x, w = normal(0, rows, 128), normal(1, 128, 4)
    axis_type = AxisType.Auto if kind == "shard_map" else kind
    mesh = jax.make_mesh((4,), ("model",), (axis_type,), devices=jax.devices("cpu")[:4])
    product = functools.partial(
        bo.binary_dot, input_quantizer=None, out_sharding=P() if kind == AxisType.Explicit else None
    )
    if kind == "shard_map":
        product = jax.shard_map(
            lambda x, w, own=product: jax.lax.psum(own(x, w), "model"),
            in_specs=(P(None, "model"), P("model")),
            out_specs=P(),
        )
    with jax.set_mesh(mesh):
        kernel = bo.PackedArray.quantize(jax.device_put(w, NamedSharding(mesh, P("model"))), grouped("ternary", 32))
        found = run_as("cuda", product, jax.device_put(x, NamedSharding(mesh, P(None, "model"))), kernel)
    assert_close(found, x @ quantized(w, "ternary", 32), 1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_no_layer_asks_for_the_highest_precision(platform):
    options = dict(kernel_quantizer=grouped("ternary", 4), rngs=nnx.Rngs(0))
    by_channel = functools.partial(bo.scaled_sign, per_channel=True)
    convs = (bnn.BinaryConv(8, 8, (3,), pad_value=1, input_quantizer=q, **options) for q in (bo.ternary, by_channel))
    model = nnx.Sequential(bnn.BinaryLinear(8, 8, input_quantizer=bo.int8_per_token, **options), *convs)
    text = lowered(platform, jax.value_and_grad(lambda x: model(x).sum()), normal(0, 2, 5, 8))
    assert "dot_general" in text and "HIGHEST" not in text


def test_a_gpu_orthogonalizes_in_bfloat16_unless_a_precision_is_set():
    params, tx = {"binary_kernel": normal(0, 64, 48)}, bo.auto_bamsprod(100)

    def operand_types(text):
        return set(re.findall(r"dot_general.*x(\w+)>\) ->", text))

    arguments = params, jax.eval_shape(tx.init, params), params
    assert [operand_types(lowered(platform, tx.update, *arguments)) for platform in ("cuda", "cpu")] == [
        {"bf16", "f32"},
        {"f32"},
    ]
    with jax.default_matmul_precision("float32"):
        assert operand_types(jax.jit(tx.update).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()) == {
            "f32"
        }


@pytest.mark.parametrize("rank", [48, 4, 1])
def test_orthogonalizing_in_bfloat16_is_close_to_float64(rank):
    grads, tx = {"binary_kernel": normal(0, 64, rank) @ normal(1, rank, 48)}, bo.orthogonalize(max_burst=None)
    found = run_as("cuda", lambda g: tx.update(g, tx.init(g), g)[0], grads)["binary_kernel"]
    expected = reference.blend(np.float64(grads["binary_kernel"]), 1)
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < (0.06 if rank == 48 else 0.15)


def test_rounding_to_bfloat16_never_makes_a_low_rank_update_diverge():
    updates = normal(0, 2000, 3, 1) @ normal(1, 2000, 1, 48) + 1e-3 * normal(2, 2000, 3, 48)
    tx = bo.orthogonalize(max_burst=None, stacked=1, binary=True)
    found = run_as("cuda", lambda u: tx.update(u, tx.init(u))[0], updates)
    assert_close(np.linalg.norm(found, axis=(1, 2)) / np.linalg.norm(updates, axis=(1, 2)), np.ones(2000), 0.2)


@pytest.mark.parametrize(("length", "start"), [(7, 3), (601, 0)])
@pytest.mark.slow
def test_attention_and_its_gradient_agree_with_jax(length, start):
    query, key, value = normal(0, 2, length, 4, 8), *normal(1, 2, 2, length + 2 * start, 2, 8)
    positions = start + np.arange(length)
    mask = (positions[:, None] >= np.arange(key.shape[1]))[None, None]

    def with_gradients(attend):
        result, backward = jax.vjp(attend, query, key, value)
        return result, backward(query)

    ours = jax.jit(lambda: with_gradients(functools.partial(causal_attention, positions=positions)))()
    assert_close(
        ours, jax.jit(lambda: with_gradients(functools.partial(jax.nn.dot_product_attention, mask=mask)))(), 1e-4
    )
