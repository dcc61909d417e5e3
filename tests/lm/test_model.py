"""The decoder: with and without its cache, and over devices."""

import dataclasses
import gc
import weakref
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh

from bamsprod_optax import auto_bamsprod, lm
from bamsprod_optax import nnx as bnn
from bamsprod_optax.lm import _generation, _llama
from bamsprod_optax.training import _devices, _loop
from bamsprod_optax.training._tasks.language.task import LanguageTask, scorer
from benchmarks.lm import sharding
from tests.helpers import assert_close, normal

TOKENS = np.random.RandomState(0).randint(50, size=(8, 13))
logits = nnx.jit(lambda model, tokens: model(tokens))


def tiny(**changes):
    return lm.Config(**dict(vocab_size=56, width=32, num_layers=2, num_kv_heads=2, context=12) | changes)


def build(config):
    return nnx.jit(lambda: lm.Llama(config, rngs=nnx.Rngs(0)))()


def assert_same_logits(actual, expected, tolerance=1e-4):
    """Now and then, rounding moves an input to the next 8-bit level, and that text's logits with it."""
    assert_close(actual, expected, 0.2)
    assert np.median(np.abs(actual - expected).reshape(len(actual), -1).max(1)) < tolerance


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 1e-4),
        (dict(weights="binary", group_size=32), 1e-4),
        (dict(bfloat16=True), 0.1),
        (dict(group_size="gguf", learned_scales=True, int8_inputs=False), 1e-4),
    ],
)
def test_packed_weights_with_a_cache_give_the_training_models_logits(changes, tolerance):
    model = build(tiny(**changes))
    packed, cache, found = bnn.pack_weights(model), model.init_cache(5), []
    decode = nnx.jit(lambda model, tokens, cache: model.decode(tokens, cache))
    for tokens in np.split(TOKENS[:5], range(8, 13), 1):
        part, cache = decode(packed, tokens, cache)
        found.append(part)
    assert_same_logits(np.concatenate(found[:-1], 1), logits(model, TOKENS[:5, :12]), tolerance)
    assert np.isnan(found[-1]).all()  # The 13th token has no room.
    with pytest.raises(ValueError, match="holds only 12"):
        packed.decode(tokens, cache)


def test_sampling_reads_one_token_at_a_time_from_bits_and_goes_on_past_the_context(monkeypatch):
    model, calls, decode = build(tiny(context=6, eos_ids=())), [], _generation._decode

    def spy(graph, weights, tokens, cache):
        calls.append((len(tokens), any(leaf.dtype == np.uint32 for leaf in jax.tree.leaves(weights))))
        return decode(graph, weights, tokens, cache)

    monkeypatch.setattr(_generation, "_decode", spy)
    text = [1, 2, 3, *_generation.sample(model, [1, 2, 3], 8, temperature=0, top_k=0, seed=0)]
    assert calls == [(1, True)] * 12
    assert logits(model, np.array([text[:6], text[4:10]]))[:, 2:].argmax(-1).ravel().tolist() == text[3:]


@pytest.mark.slow
def test_generation_packs_once_and_compiles_twice_for_any_prompt(monkeypatch):
    model, decode, shapes = build(tiny(context=4096, num_layers=1, eos_ids=())), _generation._decode, set()

    def spy(graph, weights, tokens, cache):
        shapes.add((tokens.shape, cache.past[0].shape[2]))
        return decode(graph, weights, tokens, cache)

    def first_token(length):
        return next(_generation.sample(model, TOKENS.ravel()[:length].tolist(), length, 0, 0, 0))

    def assert_likeliest(lengths):
        expected = logits(model, TOKENS.reshape(1, -1))[0, np.array(lengths) - 1].argmax(-1)
        assert list(map(first_token, lengths)) == expected.tolist()

    monkeypatch.setattr(_generation, "_decode", spy)
    monkeypatch.setattr(_generation, "for_inference", pack := mock.Mock(wraps=_generation.for_inference))
    assert_likeliest([3, 16, 37, 100])
    assert shapes == {((1,), 512), ((16,), 512)} and pack.call_count == 1
    model.blocks.down.kernel[...] *= -30
    assert_likeliest([3, 37])
    assert pack.call_count == 2
    references = weakref.ref(model), weakref.ref(model.embed.embedding[...])
    model = None
    pack.reset_mock()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_draws_follow_the_softmax_and_stop_at_the_end(monkeypatch):
    model = build(tiny(weights="float", vocab_size=4, eos_ids=(3,)))
    monkeypatch.setattr(_generation, "_decode", lambda *arguments: (np.log([0.1, 0.2, 0.6, 0.05]), arguments[-1]))
    drawn = list(_generation.sample(model, [0], 1000, temperature=0.5, top_k=2, seed=0))
    assert_close(np.bincount(drawn) / 1000, np.array([0, 0.1, 0.9]), 0.03)
    assert len(list(_generation.sample(model, [0], 1000, temperature=1, top_k=0, seed=0))) < 200


def two_steps(config, devices):
    mesh, losses = Mesh(np.array(jax.devices("cpu")[:devices]), "batch"), []
    task = LanguageTask(config, mesh, None, 8)
    shapes = _loop.state_shapes(task, tx := auto_bamsprod(20, rate_factor=2, stacked=task.stacked), mesh)
    state, step = _loop._start(task, tx, shapes, None)[0], _loop.make_step(task.loss, tx, shapes)
    for _ in range(2):
        state, loss = step(state, _devices.put(TOKENS, _devices.by_rows(mesh)), 0, None)
        losses.append(loss)
    return state, losses


@pytest.mark.slow
def test_eight_devices_with_remat_train_as_one_does_without():
    (one, expected), (eight, losses) = two_steps(tiny(), 1), two_steps(tiny(remat=True), 8)
    assert_close(losses, expected, 2e-3)
    assert losses[1] < losses[0] - 0.05
    ours, theirs = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(x.params)]) for x in (eight, one))
    assert np.mean(np.abs(ours - theirs) < 2e-4) > 0.99  # Rounding can move an 8-bit level.
    matrices = [leaf for leaf in jax.tree.leaves(eight) if leaf.ndim > 1]
    assert len(matrices) == 4 * 11 and all(8 * leaf.addressable_data(0).size == leaf.size for leaf in matrices)


def test_two_billion_parameters_lower_for_tpu():
    mesh = Mesh(np.array(jax.devices("cpu")), "batch")
    step, sizes = sharding.lowered(mesh)
    block = 2 * 2560 * 2560 + 2 * 2560 * 640 + 3 * 2560 * 6912 + 2 * 2560
    assert sizes["parameters"] == 27 * block + 2 * 32768 * 2560 + 2560 > 2e9
    samples = 4096 * (27 * 9 + 3)  # the rate finder's, for each layer, on every device
    found = sizes["params"], sizes["opt_state"] - samples
    assert found == pytest.approx(np.array([4, 8]) * sizes["parameters"] / 8, rel=1e-4)
    text = step.as_text()
    assert "16384x6912xbf16>" in text and "27x16384x6912" not in text  # `remat` keeps no block's inner values.


@pytest.mark.slow
def test_the_score_counts_each_token_once():
    config, mesh = tiny(weights="float", context=5, bos_id=7), Mesh(np.array(jax.devices()[:1]), "batch")
    model, text = build(config), np.array([7, *TOKENS[0], 0, 0])
    chances = jax.nn.log_softmax(logits(model, text[:15].reshape(3, 5))).reshape(15, -1)
    found = scorer(config, mesh, 2)(nnx.state(model), TOKENS[0])
    assert found == pytest.approx(-float(chances[np.arange(13), TOKENS[0]].sum()), rel=1e-5)
    text[::5] = 7  # With a start token, each window begins with it.
    chances = jax.nn.log_softmax(logits(model, text[:15].reshape(3, 5))).reshape(15, -1)
    found = scorer(config, mesh, 2, (7,))(nnx.state(model), TOKENS[0])
    assert found == pytest.approx(-float(chances[np.arange(13), TOKENS[0]].sum()), rel=1e-5)


@pytest.mark.parametrize("weights", ["ternary", "binary"])
@pytest.mark.slow
def test_learned_scales_multiply_the_levels_and_get_their_gradient(weights):
    config = tiny(weights=weights, group_size=8, learned_scales=True)
    layer = _llama._linear(config, nnx.Rngs(0), 32, 4)
    layer.kernel_quantizer.log_scale[...] = np.log(scales := np.exp(normal(0, 4, 4)))
    latent, x = np.asarray(layer.kernel[...]), np.random.RandomState(0).randint(-127, 128, (3, 32)).astype(np.float32)
    x[:, 0] = 127  # The inputs' 8 bits then hold them exactly.
    levels = np.sign(latent) * (np.abs(latent) > (weights == "ternary") / 3)
    assert_close(layer(x), x @ (kernel := levels * scales.repeat(8, 0)), 1e-2)
    grad = nnx.grad(lambda layer: layer(x).sum())
    assert_close(grad(layer).kernel_quantizer.log_scale, (x.sum(0)[:, None] * kernel).reshape(4, 8, 4).sum(1), 1e-2)
    assert_close(grad(layer).binary_kernel, 1.5 * x.sum(0)[:, None] * scales.repeat(8, 0), 1e-2)
    with mock.patch("bamsprod_optax._quant.encoding.split_values", side_effect=AssertionError("searched for levels")):
        jax.eval_shape(layer, x)


def test_the_layers_take_tokens_as_rows():
    """With a third axis, a CPU's backward pass is slower."""
    graph, shapes = _llama.abstract_model(tiny(weights="float"))
    text = jax.jit(lambda params: nnx.merge(graph, params)(TOKENS[:, :12])).lower(shapes).as_text()
    assert "tensor<96x96xf32>" in text and "8x12x96" not in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(num_heads=5, head_dim=0), "does not split"),
        (dict(num_kv_heads=3), "cannot share"),
        (dict(head_dim=3), "RoPE"),
        (dict(group_size=24), "no multiple"),
        (dict(context=0), "positive int"),
        (dict(weights="int4"), "Choose"),
        (dict(weights="float", learned_scales=True), "no scales"),
    ],
)
def test_bad_shapes(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(tiny(), **change)
