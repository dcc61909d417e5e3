"""Our GGUF files, in llama.cpp."""

import os
import shutil

import gguf
import numpy as np
import pytest
from flax import nnx
from tokenizers import normalizers

from bamsprod_optax import lm
from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._tasks.language import text as _text
from benchmarks.lm import _llama_cpp
from tests.helpers import assert_close, run
from tests.lm.test_model import logits
from tests.training.test_language import LICENSE, ODD_TEXT, PRETRAINED, train

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-perplexity") or os.environ.get("CI")), reason="needs llama.cpp"
)
pytestmark = pytest.mark.slow
TEXT = " ".join(LICENSE.read_text().split())


@needs_llama_cpp
@pytest.mark.parametrize(
    ("flags", "kind"),
    [((), "TQ2_0"), (("--weights", "binary", "--group-size", 128), "Q1_0")],
    ids=["ternary", "binary"],
)
def test_it_gives_our_tokens_text_and_perplexity(tmp_path, capsys, flags, kind):
    # A sentence learnt by heart leaves no near ties, which the two programs' rounding could break differently.
    (data := tmp_path / "text.txt").write_text(TEXT[:300] * 20)
    shape = "--num-layers", 1, "--num-kv-heads", 2, "--mlp-width", 512, "--vocab-size", 300, "--context", 32
    train(tmp_path / "run", *shape, "--rate-factor", 0.3, *flags, data=data)
    run("export", tmp_path / "run", file := tmp_path / "model.gguf")
    kinds = [tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors]
    assert sorted(kinds) == ["F16"] * 2 + ["F32"] * 3 + [kind] * 7
    capsys.readouterr()
    run("generate", tmp_path / "run", "--prompt", prompt := TEXT[:14], "--temperature", 0, "--max-tokens", 16)
    theirs = prompt + _llama_cpp.continuation(file, prompt, 16)
    assert capsys.readouterr().out == theirs + "\n" and TEXT.startswith(theirs) and len(theirs) >= 30
    model, tokenizer = lm.load(tmp_path / "run")
    assert _llama_cpp.tokens(file, ODD_TEXT + TEXT) == tokenizer.encode(ODD_TEXT + TEXT).ids
    ours = _llama_cpp.our_perplexity(model, tokenizer.encode(TEXT[:4000]).ids, 32)
    assert _llama_cpp.perplexity(file, TEXT[:4000], 32) == pytest.approx(ours, rel=0.01)


@needs_llama_cpp
def test_a_pretrained_float_model_keeps_its_logits_and_its_tokenizers_rule(tmp_path):
    model, tokenizer = lm.load(PRETRAINED)
    lm.export(model, tokenizer, file := tmp_path / "model.gguf")
    lm.export(model, tokenizer, file)  # It replaces its own file, and no other.
    (other := tmp_path / "other.gguf").write_bytes(file.read_bytes().replace(b"bamsprod-optax", b"another-writer"))
    with pytest.raises(FileExistsError, match="so it is kept"):
        lm.export(model, tokenizer, other)
    prompt = "Version  2.0 of the License"
    _llama_cpp.call("debug", "-m", file, "-p", prompt, "-t", 1, "--save-logits", "--logits-output-dir", tmp_path)
    expected = logits(model, np.array([tokenizer.encode(prompt).ids]))[0, -1]
    assert_close(np.fromfile(tmp_path / "llamacpp-model.bin", np.float32), expected, 0.02)
    tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(ValueError, match="only byte-level BPE"):
        lm.export(model, tokenizer, file)


@needs_llama_cpp
def test_signs_are_packed_as_llama_cpp_packs_them_with_a_tokenizer_of_bytes(tmp_path):
    config, files = dict(vocab_size=257, width=128, num_layers=1, mlp_width=256), []
    for options in (dict(weights="binary", group_size=128), dict(weights="float")):
        model = nnx.jit(lambda options=options: lm.Llama(lm.Config(**config, **options), rngs=nnx.Rngs(0)))()
        files.append(tmp_path / f"{options['weights']}.gguf")
        lm.export(bnn.pack_weights(model) if len(files) == 1 else model, _text.train_tokenizer("", 257), files[-1])
    _llama_cpp.call("quantize", "--pure", files[1], tmp_path / "theirs.gguf", "Q1_0")
    ours, theirs = (
        {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}["blk.0.ffn_down.weight"].reshape(-1, 18)
        for file in (files[0], tmp_path / "theirs.gguf")
    )
    assert np.array_equal(ours[:, 2:], theirs[:, 2:])
    assert_close(ours[:, :2].copy().view(np.float16), theirs[:, :2].copy().view(np.float16), 0, 2e-3)
    assert len(_llama_cpp.tokens(files[0], ODD_TEXT)) == len(ODD_TEXT.encode())
