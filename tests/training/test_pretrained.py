"""From a pretrained model to a quantized one, through the command line."""

import dataclasses
import shutil
from unittest import mock

import gguf
import jax
import numpy as np
import optax
import pytest
from flax import nnx

from bamsprod_optax import distillation_loss, lm
from bamsprod_optax.lm import _weights
from bamsprod_optax.training import _devices
from bamsprod_optax.training._tasks.language import text
from bamsprod_optax.training._tasks.language.conversion import blocks, samples, stages
from bamsprod_optax.training._tasks.language.task import LanguageTask, Teacher
from benchmarks.lm._runs import scores
from tests.helpers import FIXTURES, assert_close, assert_equal, interrupted_after, normal, run
from tests.lm.test_gguf import tokenizer_with
from tests.lm.test_hugging_face import THEIRS, edit
from tests.lm.test_model import TOKENS, build, logits, tiny
from tests.training.test_language import LICENSE, PRETRAINED, train


@pytest.fixture(autouse=True)
def short_stages(monkeypatch):
    for name, value in dict(SAMPLE_TOKENS=512, BATCHES=8, ROUNDING_BATCHES=4, FITTING_STEPS=24).items():
        monkeypatch.setattr(stages, name, value)


@pytest.mark.slow
def test_a_run_resumes_in_every_stage_and_exports_what_the_original_had(tmp_path, capsys):
    config = tiny(vocab_size=300, mlp_width=256, weights="float", context=2048, chat_template="{{ messages }}")
    lm.export(build(config), tokenizer := tokenizer_with(), "base")
    edit(tmp_path / "base", "generation_config", eos_token_id=[0, 295])
    flags = "--pretrained", "base", "--context", 16, "--steps", 20
    with mock.patch.object(blocks, "fit_block", wraps=blocks.fit_block) as fit_block:
        train("whole", *flags, "--dry-run")
    assert "would take about" in capsys.readouterr().out and fit_block.called and not (tmp_path / "whole").exists()
    train("whole", *flags)
    printed = capsys.readouterr()
    assert list(scores(printed.out)) == ["Validation, before distillation", "Validation", "Test, the original", "Test"]
    assert "Sampling the original: 100%" in printed.err and "Rounding and fitting: 100%" in printed.err

    def fail_at_second_call(function):
        calls = iter([function])
        return lambda *arguments: next(calls, mock.Mock(side_effect=KeyboardInterrupt))(*arguments)

    with (
        mock.patch.object(blocks, "fit_block", fail_at_second_call(blocks.fit_block)),
        pytest.raises(KeyboardInterrupt),
    ):
        train("parts", *flags)
    with mock.patch.object(samples, "continue_prompts", None):  # What is done is not done again.
        with mock.patch.object(blocks, "fit_block", fail_at_second_call(blocks.fit_block)), interrupted_after(10):
            train("parts", *flags)
        with mock.patch.object(stages, "quantize", None):
            train("parts", *flags)
    model = lm.load(tmp_path / "parts")[0]
    assert_equal(nnx.state(model), nnx.state(lm.load(tmp_path / "whole")[0]))
    assert {path.name for path in (tmp_path / "parts").iterdir()} == {"checkpoints", "metrics.jsonl", "settings.json"}

    tokens = text.encode(tokenizer, [text.read(LICENSE).test])[:320].reshape(-1, 16)
    original, plain = lm.load(tmp_path / "base")[0], lm.load(tmp_path / "base", weights="ternary")[0]
    ours, theirs = (distillation_loss(logits(each, tokens), logits(original, tokens)).mean() for each in (model, plain))
    assert ours < theirs / 2
    assert_close(logits(model, tokens), logits(lm.load(tmp_path / "parts", weights="float")[0], tokens), 1e-4)
    capsys.readouterr()
    run("evaluate", "parts")
    assert scores(capsys.readouterr().out)["Test"] == scores(printed.out)["Test"]
    run("export", "parts", "model.gguf")
    assert "38,912 in Q4_0, 19,200 in Q8_0, 16,384 in TQ2_0" in capsys.readouterr().out
    fields = {name: field.contents() for name, field in gguf.GGUFReader("model.gguf").fields.items()}
    assert (fields["llama.context_length"], fields["tokenizer.chat_template"]) == (2048, "{{ messages }}")
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (0, 295)


def test_distillation_does_not_begin_with_the_text_that_the_blocks_were_fitted_to():
    fitted = []

    def quantize(config, original, batch_of, *_):
        fitted.extend(map(tuple, batch_of(0, 32)))

    def distil(config, mesh, tokens, *_):
        batch = tokens.training.batch(tokens.training.examples, tokens.training.positions(0, 32))
        assert len(fitted) == 32 and len(set(fitted) & set(map(tuple, batch[:, :-1]))) < 4
        raise KeyboardInterrupt

    with (
        mock.patch.object(stages, "sample", return_value=np.arange(32 * 17, dtype=np.int32).reshape(32, 17)),
        mock.patch.object(stages, "quantize", quantize),
        mock.patch("bamsprod_optax.training._tasks.language.train.LanguageTask", distil),
        pytest.raises(KeyboardInterrupt),
    ):
        train("run", "--pretrained", PRETRAINED, "--context", 16)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["ternary", "binary"])
def test_rounding_beats_the_nearest_levels_and_fitting_beats_rounding(weights):
    model = lm.load(THEIRS / "scaled")[0]
    original = jax.tree.map(lambda stack: stack[0], nnx.to_pure_dict(nnx.state(model.blocks)))
    config = dataclasses.replace(model.config, weights=weights, group_size=8, learned_scales=True, int8_inputs=False)
    stream = normal(0, 9, 32, 16, 16) @ (normal(1, 16, 16) / np.arange(1, 17, dtype=np.float32)[:, None])
    targets = blocks.advance(_weights.float_config(config), original, stream)
    rounded = blocks.round_block(config, original, stream[1:], stream[1:])
    fitted = blocks.fit_block(config, rounded, stream[1:], targets[1:], 400)[0]
    cases = (dataclasses.replace(config, learned_scales=False), original), (config, rounded), (config, fitted)
    errors = [np.square(blocks.advance(*case, stream[:1]) - targets[:1]).mean() for case in cases]  # held out
    assert errors[1] < errors[0] / 2 and errors[2] < 0.95 * errors[1]
    centred = blocks.centre_latents(config, fitted)
    assert_equal(blocks.advance(config, centred, stream[:1]), blocks.advance(config, fitted, stream[:1]))


def test_samples_follow_the_models_own_probabilities():
    model = build(tiny(weights="float", vocab_size=4, num_layers=1))
    rows = samples.continue_prompts(*nnx.split(model), np.int32([[1, 2]] * 4000), 2, jax.random.key(0), lambda: None)
    assert (rows[:, :2] == [1, 2]).all()
    assert_close(np.bincount(rows[:, 2]) / 4000, jax.nn.softmax(logits(model, rows[:1, :2])[0, -1]), 0.03)


@pytest.mark.slow
def test_the_loss_has_the_gradient_of_half_distillation_and_half_the_texts_own():
    model, mesh = build(config := tiny(weights="float", num_layers=1)), _devices.mesh_of_all()
    graph, params = nnx.split(model)
    teacher = jax.tree.map(lambda leaf: 1.5 * leaf, params)

    def plain_loss(params):
        ours, theirs = (nnx.merge(graph, each)(TOKENS[:, :-1]) for each in (params, teacher))
        own = optax.softmax_cross_entropy_with_integer_labels(ours, TOKENS[:, 1:])
        return (distillation_loss(ours, theirs) + own).mean() / 2

    task = LanguageTask(config, mesh, None, 8, teacher=Teacher(config, teacher))
    found = jax.jit(jax.grad(lambda params: task.loss(params, None, TOKENS, 0, task.teacher)[0]))(params)
    assert_close(found, jax.jit(jax.grad(plain_loss))(params))


@pytest.mark.slow
@pytest.mark.all_devices
def test_an_exported_folder_trains_further_on_eight_devices(tmp_path, capsys):
    train("run", "--init", THEIRS / "grouped", "--context", 16, "--rate-factor", 10)
    found = scores(capsys.readouterr().out)["Test"]["perplexity"]
    (before, tokenizer), after = lm.load(THEIRS / "grouped"), lm.load(tmp_path / "run")[0]
    tokens = text.encode(tokenizer, [text.read(LICENSE).test])[:323].reshape(-1, 17)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits(before, tokens[:, :-1]), tokens[:, 1:])
    assert after.config == before.config and found < np.exp(loss.mean()) / 2


def test_a_tokenizer_that_llama_cpp_cannot_run_is_refused_before_the_weights_are_read(tmp_path):
    edit(shutil.copytree(PRETRAINED, tmp_path / "base"), "tokenizer", normalizer={"type": "Lowercase"})
    (tmp_path / "base" / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match="no normalizer. Pass --no-gguf"):
        train("run", "--pretrained", "base")
    with pytest.raises(SystemExit, match="model.safetensors cannot be read"):
        train("run", "--pretrained", "base", "--no-gguf")


@pytest.mark.parametrize(("version", "learned"), [("v5_pretrained", False), ("v9", True)])
def test_stored_distillations_score_and_resume(version, learned, tmp_path, capsys):
    stored = FIXTURES / version
    folder, expected = shutil.copytree(stored / "run", tmp_path / "run"), scores((stored / "scores.txt").read_text())
    run("evaluate", folder, "--data", stored / "text.txt")
    assert scores(capsys.readouterr().out)["Test"] == pytest.approx(expected["Half"], rel=2e-3)
    train(folder, "--pretrained", PRETRAINED, "--context", 16, data=stored / "text.txt")
    printed = capsys.readouterr()
    assert "20/40" in printed.err and " 0/40" not in printed.err and "Rounding" not in printed.err
    assert lm.load(folder)[0].config.learned_scales == learned
    half, whole = (expected[name]["bits_per_byte"] for name in ("Half", "Test"))
    assert half - scores(printed.out)["Test"]["bits_per_byte"] > 0.6 * (half - whole)
