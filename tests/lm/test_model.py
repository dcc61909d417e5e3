"""The decoder: against `transformers`, with and without its cache, and over devices."""

import dataclasses
import gc
import json
import shutil
import weakref
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import Mesh

from bamsprod_optax import auto_bamsprod, lm
from bamsprod_optax import nnx as bnn
from bamsprod_optax.lm import _generation
from bamsprod_optax.training import _devices, _loop
from bamsprod_optax.training._tasks.language.task import LanguageTask, scorer
from benchmarks.lm import sharding
from tests.helpers import FIXTURES, assert_close

THEIRS = FIXTURES / "transformers"
RECORDED = json.loads((THEIRS / "recorded.json").read_text())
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


def assert_gives_recorded_logits(name, model, tokenizer):
    tokens = np.reshape(tokenizer.encode(RECORDED["text"]).ids[:50], (5, 10))
    assert_same_logits(logits(model, tokens)[:, -1], np.load(THEIRS / "logits.npz")[name])


@pytest.mark.parametrize("name", ["tied", "scaled"])
def test_a_checkpoint_gives_the_logits_of_transformers(name):
    assert_gives_recorded_logits(name, *lm.load(THEIRS / name))


@pytest.mark.parametrize("name", RECORDED["exports"])
def test_an_export_is_the_folder_for_which_transformers_gave_our_logits(name, tmp_path):
    original, changes = RECORDED["exports"][name]
    model, tokenizer = lm.load(THEIRS / original, **changes)
    assert_gives_recorded_logits(name, model, tokenizer)
    lm.export(model, tokenizer, tmp_path)
    ours, checked = (safetensors.numpy.load_file(folder / "model.safetensors") for folder in (tmp_path, THEIRS / name))
    assert_close(ours, checked, 0, 1e-5)
    assert [ours[key].dtype for key in checked] == [array.dtype for array in checked.values()]
    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        assert json.loads((tmp_path / file).read_bytes()) == json.loads((THEIRS / name / file).read_bytes())
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    with pytest.raises(FileExistsError, match="would be lost"):
        lm.export(model, tokenizer, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2}}, "rope_type 'linear'"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "Choose a float Llama"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"intermediate_size": 32}, "there is no .*down_proj"),
        ({"tie_word_embeddings": False}, "there is no lm_head"),
        ({"vocab_size": 100}, "tokenizer has 270"),
    ],
)
def test_a_checkpoint_that_we_would_misread_is_refused(tmp_path, change, message):
    path = shutil.copytree(THEIRS / "tied", tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        lm.load(path.parent)


def test_a_name_on_the_hub_is_fetched_in_two_steps(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, allow_patterns: asked.append(allow_patterns) or THEIRS / "tied",
    )
    assert lm.load("someone/model")[0].config.tied
    assert asked == [["config.json", "tokenizer.json"], ["model*.safetensors*"]]


@pytest.mark.parametrize(
    ("changes", "tolerance"), [({}, 1e-4), (dict(weights="binary", group_size=32), 1e-4), (dict(bfloat16=True), 0.1)]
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
    shapes = _loop.state_shapes(task, tx := auto_bamsprod(20, rate_factor=0.1, stacked=task.stacked), mesh)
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
    assert (sizes["params"], sizes["opt_state"]) == pytest.approx(np.array([4, 8]) * sizes["parameters"] / 8, rel=1e-4)
    text = step.as_text()
    assert "8x2048x6912xbf16>" in text and "27x8x2048x6912" not in text  # `remat` keeps no block's inner values.


def test_the_score_counts_each_token_once():
    config, mesh = tiny(weights="float", context=5, bos_id=7), Mesh(np.array(jax.devices()[:1]), "batch")
    model, text = build(config), np.array([7, *TOKENS[0], 0, 0])
    chances = jax.nn.log_softmax(logits(model, text[:15].reshape(3, 5))).reshape(15, -1)
    found = scorer(config, mesh, 2)(nnx.state(model), TOKENS[0])
    assert found == pytest.approx(-float(chances[np.arange(13), TOKENS[0]].sum()), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(num_heads=5, head_dim=0), "does not split"),
        (dict(num_kv_heads=3), "cannot share"),
        (dict(head_dim=3), "RoPE"),
        (dict(group_size=24), "no multiple"),
        (dict(context=0), "positive int"),
        (dict(weights="int4"), "Choose"),
    ],
)
def test_bad_shapes(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(tiny(), **change)
