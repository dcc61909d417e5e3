"""Each fast path leaves a mark in the lowered code, so switching it off fails here."""

import functools
import gc
import re
import weakref

import chex
import jax
import jax.export
import jax.numpy as jnp
import pytest
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._deploy import latency
from bamsprod_optax._model.calls import Call
from tests.helpers import assert_equal, normal, signs
from tests.models import IMAGES, Scanned, net


def operations(model, shape, platform="cpu"):
    graph, state = (None, model) if isinstance(model, bo.FrozenModel) else nnx.split(model)
    function = jax.jit(lambda state, x: (nnx.merge(graph, state) if graph else state)(x))
    text = jax.export.export(function, platforms=[platform])(state, jnp.ones(shape)).mlir_module()
    return set(re.findall(r"stablehlo\.(\w+)", text))


def dense(inputs=64, outputs=8, **options):
    return bnn.pack_weights(bnn.BinaryLinear(inputs, outputs, **options, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("kernel_quantizer", [bo.ste_sign, bo.ternary])
@pytest.mark.parametrize(
    ("input_quantizer", "rows", "platform", "expected"),
    [
        (bo.ste_sign, 1, "cpu", {"popcnt"}),
        (bo.ste_sign, 64, "cpu", {"popcnt"}),
        (bo.ste_sign, 4, "tpu", {"popcnt"}),
        (bo.ste_sign, 4, "cuda", {"popcnt"}),
        (bo.ste_sign, 5, "tpu", {"dot_general"}),
        (None, 4, "cpu", set()),
        (None, 5, "cpu", {"dot_general"}),
        (None, 4, "cuda", set()),
        (None, 5, "cuda", {"dot_general"}),
    ],
)
def test_dense(kernel_quantizer, input_quantizer, rows, platform, expected):
    layer = dense(40, kernel_quantizer=kernel_quantizer, input_quantizer=input_quantizer)
    assert operations(layer, (rows, 40), platform) & {"popcnt", "dot_general"} == expected


@pytest.mark.parametrize(
    ("group_size", "rows", "platform", "expected"),
    [
        (None, 16, "cpu", []),
        (32, 16, "cpu", []),
        (None, 17, "cpu", ["i8"]),
        (32, 17, "cpu", ["f32"]),
        (None, 4, "tpu", []),
        (None, 5, "tpu", ["bf16"]),
        (None, 5, "cuda", ["f16"]),
        (32, 5, "cuda", ["f16", "f16"]),
    ],
)
def test_8_bit_inputs(group_size, rows, platform, expected):
    kernel = bo.PackedArray.quantize(normal(0, 64, 8), functools.partial(bo.ternary, group_size=group_size))
    function = jax.jit(functools.partial(bo.binary_dot, input_quantizer=bo.int8_per_token))
    text = jax.export.export(function, platforms=[platform])(jnp.ones((rows, 64)), kernel).mlir_module()
    assert re.findall(r"dot_general.*tensor<\d+x8x(\w+)>\) ->", text) == expected


@pytest.mark.parametrize(
    ("channels", "platform", "expected"),
    [(32, "cpu", "popcnt"), (31, "cpu", "convolution"), (32, "tpu", "convolution")],
)
def test_conv(channels, platform, expected):
    layer = bnn.pack_weights(bnn.BinaryConv(channels, 4, (3, 3), rngs=nnx.Rngs(0)))
    assert operations(layer, (1, 5, 5, channels), platform) & {"popcnt", "convolution"} == {expected}


@pytest.mark.slow
def test_einsum_attention_and_a_declared_input():
    def sign(x):
        return jnp.where(x < 0, -1.0, 1.0)

    sign.encoding, rngs = bo.Encoding("sign"), nnx.Rngs(0)
    for layer in (
        nnx.Einsum("...hd,fhd->...f", (3, 4, 16), rngs=rngs),
        nnx.LinearGeneral((4, 16), 3, axis=(-2, -1), rngs=rngs),
    ):
        packed = bnn.pack_weights(bnn.binarize(layer, input_quantizer=sign))
        assert operations(packed, (8, 4, 16)) & {"popcnt", "dot_general"} == {"popcnt"}


@pytest.mark.slow
def test_long_sums_loop_and_aligned_rows_are_spread():
    assert ["while" in operations(dense(inputs), (1, inputs)) for inputs in (2048, 4096)] == [False, True]
    widths = [
        re.findall(r"u32\[2,(\d+)\] = pad", str(jax.make_jaxpr(dense(64, 256))(jnp.ones((rows, 64)))))
        for rows in (4, 5)
    ]
    assert widths == [[], ["272"]]


def test_only_a_users_declaration_is_checked():
    class Own(bnn.RSign):
        def __call__(self, x):
            return super().__call__(x)

    checked = ["sign" in operations(dense(input_quantizer=cls(64)), (1, 64)) for cls in (bnn.RSign, Own)]
    assert checked == [False, True]


def test_leftover_rows_are_unpacked_one_at_a_time_where_they_fill_words():
    graph = jax.make_jaxpr(bnn.freeze(dense(35, 64)))(jnp.ones((1, 35)))
    assert "[192]" not in str(graph) and "f32[64]" in str(graph)


@pytest.mark.slow
def test_equal_kernels_share_one_measurement_in_branches_of_bounded_size():
    params, tx = {"binary_kernel": [jnp.ones((2, 2))] * 201}, bo.bamsprod(0.1)
    text = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params).as_text()
    # One branch has eight batches of 25 leaves, and the other has the last leaf.
    measurements = re.findall(
        r"call @_map_batch.*-> \(tensor<(\d+)xf32>, tensor<\1xf32>\)", text.split("func.func", 2)[2]
    )
    assert text.count("stablehlo.case") == 2 and sorted(measurements) == ["1"] + 8 * ["25"]


def test_the_band_is_measured_without_a_copy_of_the_kernel():
    params, tx = {"binary_kernel": jnp.ones((256, 256))}, bo.bamsprod(0.1)
    step = jax.jit(lambda state, params: tx.update(params, state, params)[1], donate_argnums=0)
    compiled = step.lower(tx.init(params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * 256


@pytest.mark.slow
def test_a_folded_norm_is_not_computed():
    assert "rsqrt" in operations(bnn.freeze(net()), IMAGES.shape)
    assert "rsqrt" not in operations(bnn.freeze(net(), IMAGES), IMAGES.shape)


@pytest.mark.parametrize("pack", [bnn.pack_weights, bnn.freeze])
@pytest.mark.slow
def test_a_stack_stays_packed_inside_scan(pack):
    packed = pack(Scanned(512, bo.ternary))
    assert operations(packed, (1, 512)) & {"while", "popcnt", "dot_general"} == {"while", "popcnt"}
    compiled = jax.jit(lambda model, x: model(x)).lower(packed, jnp.ones((1, 512))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 512 * 4  # One layer in float32.


def test_a_packed_product_is_one_node():
    graph = jax.make_jaxpr(bo.binary_dot)(jnp.ones((1, 64)), bo.PackedArray.quantize(jnp.ones((64, 2))))
    assert [equation.params.get("name") for equation in graph.eqns].count("packed_product") == 1


def test_a_usual_call_goes_straight_to_compiled_code_that_takes_only_the_stored_arrays(monkeypatch):
    frozen = bnn.freeze(net(), IMAGES)
    expected = frozen(IMAGES)
    assert "optimization_barrier" not in str(jax.make_jaxpr(frozen)(IMAGES))  # It guards the spare arrays.
    monkeypatch.delattr(Call, "of")
    assert_equal(frozen(IMAGES), expected)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has threads to wake")
def test_one_small_example_is_compiled_for_one_thread(monkeypatch):
    monkeypatch.setitem(latency._OPTIONS, "a_mark", True)
    frozen, x = bnn.freeze(dense(64, 512)), normal(0, 1, 2048, 64)
    expected = signs(x) @ dense(64, 512).kernel[...].unpack()
    with pytest.raises(jax.errors.JaxRuntimeError, match="a_mark"):
        frozen(x[:, 0])
    assert_equal(frozen(x), expected)
    assert_equal(frozen(x[0, :2]), expected[0, :2])


@pytest.mark.slow
def test_one_small_example_runs_under_any_transform():
    frozen, x = bnn.freeze(dense()), normal(0, 1, 64)
    results = frozen(x), jax.jit(lambda: frozen(x))(), jax.jit(lambda f: f(x))(frozen), jax.vmap(frozen)(x[None])[0]
    assert_equal(results, [signs(x) @ dense().kernel[...].unpack()] * 4)


def test_a_frozen_model_traces_once_for_each_kind_of_call_and_is_freed():
    chex.clear_trace_counter()
    counted = chex.assert_max_traces(lambda x: x, n=2)
    frozen = bnn.freeze(nnx.Sequential(counted, bnn.BinaryLinear(32, 2, rngs=nnx.Rngs(0))))
    for seed, rows in enumerate((1, 2, 1, 2)):
        frozen(normal(seed, rows, 32))
    program = weakref.ref(frozen._runner)
    del frozen
    gc.collect()
    assert program() is None
