"""From a text file to text, through the command line."""

import math
import re
import shutil
import zlib
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

from bamsprod_optax import lm
from bamsprod_optax._runs.folder import read_log
from bamsprod_optax.lm import _generation
from bamsprod_optax.training import _loop
from bamsprod_optax.training._data import mapped
from bamsprod_optax.training._tasks.language import text as _text
from bamsprod_optax.training._tasks.language.sequences import Sequences
from benchmarks.lm._runs import scores
from tests.helpers import FIXTURES, assert_close, assert_equal, run

LICENSE = Path(__file__).parents[2] / "LICENSE"
STORED, PRETRAINED = FIXTURES / "v5", FIXTURES / "transformers" / "tied"
TINY = "--width", 16, "--num-layers", 2, "--num-heads", 2, "--vocab-size", 280, "--context", 16
ODD_TEXT = "Grüße, 世界! 🙂\n\n  tab\there 123 don't\x1b[0m"


def train(folder, *flags, data=LICENSE):
    with mock.patch.object(_loop, "REPORTS", 2):
        run("train", "--recipe", "lm", "--data", data, "--out", folder, "--steps", 40, *flags)


@pytest.mark.parametrize("stored", [STORED, FIXTURES / "v7"], ids=lambda folder: folder.name)
def test_stored_run_scores_resumes_and_is_not_mixed_with_another(stored, tmp_path, capsys):
    folder, text = shutil.copytree(stored / "run", tmp_path / "run"), stored / "text.txt"
    expected, flags = scores((stored / "scores.txt").read_text()), (*TINY, "--rate-factor", 1)
    run("evaluate", folder, "--data", text)
    printed = capsys.readouterr()
    assert scores(printed.out)["Test"] == pytest.approx(expected["Half"], rel=2e-3) and "unfinished" in printed.err
    with pytest.raises(SystemExit, match="whose weights is ternary, not binary"):
        train(folder, *flags, "--weights", "binary", data=text)
    # The same text, as Windows' editors save it.
    (tmp_path / "copy.txt").write_text(text.read_text(encoding="utf-8"), "utf-8-sig", newline="\r\n")
    train(folder, *flags, data=tmp_path / "copy.txt")
    printed = capsys.readouterr()
    assert "20/40" in printed.err and " 0/40" not in printed.err
    found = scores(printed.out)["Test"]
    # The expected score is an earlier rule's, and today's finishes the run.
    assert found["bits_per_byte"] == pytest.approx(expected["Test"]["bits_per_byte"], rel=0.035)
    assert found["bits_per_byte"] < expected["Half"]["bits_per_byte"] - 0.1
    assert [record["step"] for record in read_log(folder)] == [20, 40]
    test = _text.read(text).test
    per_byte = len(lm.load(folder)[1].encode(test).ids) / len(test.encode())
    assert found["bits_per_byte"] == pytest.approx(math.log2(found["perplexity"]) * per_byte, rel=1e-3)


@pytest.mark.slow
def test_a_run_starts_from_another_and_goes_on_without_it(tmp_path):
    first, text = shutil.copytree(STORED / "run", tmp_path / "first"), STORED / "text.txt"
    flags = "--init", first, "--optimizer", "adam", "--learning-rate", 1e-9
    train("second", *flags, "--steps", 2, data=text)
    before = lm.load(first)[0]
    shutil.rmtree(first)
    train("second", *flags, "--steps", 4, data=text)
    assert_close(nnx.state(lm.load(tmp_path / "second")[0]), nnx.state(before), 1e-6)
    assert [record["step"] for record in read_log(tmp_path / "second")] == [1, 2, 4]


def test_generate_streams_whole_characters_and_no_terminal_codes(monkeypatch, capsys):
    tokens = lm.load(STORED / "run")[1].encode(ODD_TEXT).ids
    monkeypatch.setattr(_generation, "sample", lambda *_: iter(tokens))
    run("generate", STORED / "run", "--prompt", "é")
    assert capsys.readouterr().out == "é" + ODD_TEXT.replace("\x1b", "\\x1b") + "\n"


def test_any_text_survives_its_tokenizer_in_pieces(monkeypatch):
    text = ODD_TEXT * 40 + _text.END + LICENSE.read_text()
    monkeypatch.setattr(_text, "_PIECE", 200)
    tokenizer = _text.train_tokenizer(text[:300], 400)
    tokens = _text.encode(tokenizer, text).tolist()
    assert tokens == tokenizer.encode(text).ids and tokenizer.decode(tokens, skip_special_tokens=False) == text


@pytest.mark.parametrize("letter", ["a", "世"])
def test_the_length_that_is_asked_for_is_enough(letter, tmp_path):
    (path := tmp_path / "text.txt").touch()
    with pytest.raises(ValueError, match="at least") as refusal:
        _text.check_length(_text.read(path), 16)
    path.write_text(letter * int(re.search(r"at least (\d+)", str(refusal.value))[1]), "utf-8")
    _text.check_length(corpus := _text.read(path), 16)
    training = [letter * corpus.training_length]
    assert len(_text.encode(_text.train_tokenizer(training, 2048), training)) > 16 and corpus.validation and corpus.test


def test_a_text_is_read_in_blocks_as_if_whole_and_a_large_one_is_encoded_once(monkeypatch, tmp_path):
    text = (ODD_TEXT + LICENSE.read_text()[:500]) * 9
    (path := tmp_path / "text.txt").write_text(text, "utf-8-sig", newline="\r\n")
    monkeypatch.setattr(_text, "_PIECE", 101)
    monkeypatch.setattr(_text, "_MOST_HELD_OUT", 150)
    corpus, encoded = _text.read(path), text.encode()
    assert corpus == (path, len(text), len(encoded), zlib.crc32(encoded), text[-300:-150], text[-150:])
    monkeypatch.setattr(mapped, "LARGE", 0)
    for size in (300, 260):
        tokens = _text.encode_file(tokenizer := _text.train_tokenizer([text], size), corpus, corpus.training_length)
        assert isinstance(tokens, np.memmap) and tokens.tolist() == tokenizer.encode(text[:-300]).ids
    assert _text.encode_file(tokenizer, corpus, len(text)).tolist() == tokenizer.encode(text).ids
    monkeypatch.delattr(_text, "blocks")
    assert _text.encode_file(tokenizer, corpus, corpus.training_length).tolist() == tokens.tolist()


def test_a_tokenizer_learns_from_an_even_sample_of_a_long_text(monkeypatch):
    monkeypatch.setattr(_text, "_PIECE", 99)
    monkeypatch.setattr(_text, "_MOST_FOR_TOKENIZER", 250)
    text = " aaa" * 25 + " bbb" * 25 + " ccc" * 25 + " ddd" * 25
    vocabulary = _text.train_tokenizer([text], 300, len(text)).get_vocab()
    assert [f"Ġ{letter * 3}" in vocabulary for letter in "abcd"] == [True, False, True, False]


def test_a_pass_reads_every_token_once():
    sequences = Sequences(np.arange(10_000), 4)
    batches = [sequences.batch(sequences.examples, sequences.positions(step, 8)) for step in range(312)]
    starts = np.concatenate(batches)[:, 0]
    assert len(set((starts[:, None] + np.arange(4)).ravel())) >= 4 * len(starts) - 4 and starts.max() + 4 < 10_000


def test_every_fourth_sequence_is_a_sample_and_all_begin_with_the_start_token():
    samples = np.int32([[7, 1, 1], [7, 2, 2]])
    sequences = Sequences(np.arange(100, 200, dtype=np.int32), 2, start_tokens=(7,), samples=samples)
    positions = np.stack([sequences.positions(step, 2) for step in range(6)])
    found = sequences.batch(sequences.examples, positions)
    assert_equal(jax.jit(sequences.batch)(sequences.examples, positions), found)  # As an accelerator gathers them.
    rows = found.reshape(3, 4, 3)
    assert_equal(rows[:, 3], samples[[0, 1, 0]])
    assert found.dtype == np.int32 and (rows[..., 0] == 7).all() and (np.diff(rows[:, :3, 1:]) == 1).all()


@pytest.mark.parametrize(
    ("contents", "flags", "message"),
    [
        (b"Too short.", (), "has 10 characters, and a context of 128 tokens needs at least 2,294"),
        ("é".encode("latin-1") * 3000, (), "not UTF-8"),
        ("text ".encode("utf-16-le") * 600, (), "UTF-16"),
        (None, ("--pretrained", PRETRAINED, "--group-size", 16), "MLP width, 24, is no multiple"),
        (b"Too short.", ("--pretrained", PRETRAINED), "has 10 characters"),
        (None, ("--pretrained", PRETRAINED, "--width", 256), "Leave out --width"),
        (None, ("--pretrained", FIXTURES / "v4" / "run"), "holds no language model"),
        (None, ("--vocab-size", 100), "at least 257"),
        (None, ("--float", "--weights", "binary"), "do not apply"),
        (None, ("--learning-rate", 0.1, "--rate-factor", 2), "only the one"),
        (None, ("--augment", "flip"), "does not apply to a language model"),
        (None, ("--recipe", "mlp", "--remat"), "only to --recipe lm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_come_before_training_and_write_nothing(tmp_path, contents, flags, message):
    (path := tmp_path / "text.txt").write_bytes(contents or LICENSE.read_bytes())
    with pytest.raises(SystemExit, match=f"^bamsprod: .*{message}"):
        train(tmp_path / "run", *flags, data=path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("export", STORED / "run", "model.onnx"), "no .onnx form"),
        (("predict", STORED / "run", "x"), "Use `bamsprod generate`"),
        (("generate", STORED / "run", "--prompt", "~" * 17), "has 17 tokens, and the context is 16"),
        (("generate", FIXTURES / "v4" / "run"), "holds no language model"),
        (("generate", "absent"), "not a folder"),
        (("train", "--teacher", STORED / "run"), "holds a language model"),
    ],
)
def test_a_run_is_refused_where_it_does_not_fit(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^bamsprod: .*{message}"):
        run(*arguments)
    assert not list(tmp_path.iterdir())
