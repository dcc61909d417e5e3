"""Our GGUF files, in llama.cpp."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
from flax import nnx
from tokenizers import Regex, Tokenizer, pre_tokenizers, processors

from bamsprod_optax import lm
from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._tasks.language import text as _text
from benchmarks.lm import _llama_cpp
from tests.helpers import assert_close, run
from tests.lm.test_gguf import model_for, tokenizer_with
from tests.lm.test_hugging_face import THEIRS
from tests.lm.test_model import build, logits, tiny
from tests.training.test_language import LICENSE, ODD_TEXT, train

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-perplexity") or os.environ.get("CI")), reason="needs llama.cpp"
)
pytestmark = pytest.mark.slow
TEXT = " ".join(LICENSE.read_text().split())


def last_logits(file, prompt):
    _llama_cpp.call("debug", "-m", file, "-p", prompt, "-t", 1, "--save-logits", "--logits-output-dir", file.parent)
    return np.fromfile(file.parent / f"llamacpp-{file.stem}.bin", np.float32)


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
    train(tmp_path / "run", *shape, *flags, data=data)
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
@pytest.mark.parametrize("name", ["tied", "scaled"])
def test_a_pretrained_float_model_keeps_its_logits_and_its_tokenizers_rule(tmp_path, name):
    model, tokenizer = lm.load(THEIRS / name)
    lm.export(model, tokenizer, file := tmp_path / "model.gguf")
    lm.export(model, tokenizer, file)  # It replaces its own file, and no other.
    (other := tmp_path / "other.gguf").write_bytes(file.read_bytes().replace(b"bamsprod-optax", b"another-writer"))
    with pytest.raises(FileExistsError, match="so it is kept"):
        lm.export(model, tokenizer, other)
    prompt = "Version  2.0 of the License"
    assert_close(last_logits(file, prompt), logits(model, np.array([tokenizer.encode(prompt).ids]))[0, -1], 0.02)


@needs_llama_cpp
def test_a_file_of_mixed_types_gives_our_logits(tmp_path):
    model = build(tiny(vocab_size=300, width=96, mlp_width=256, group_size="gguf", rope_scaling=(4.0,)))
    lm.export(model, tokenizer := tokenizer_with(), file := tmp_path / "model.gguf")
    expected = logits(model, np.array([tokenizer.encode("the License, or").ids]))[0, -1]
    assert_close(last_logits(file, "the License, or"), expected, 0.1)  # The programs round inputs differently.


@needs_llama_cpp
@pytest.mark.parametrize("ignore_merges", [True, False])
def test_llama_3s_tokenizer_gives_the_same_ids(tmp_path, ignore_merges):
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
        r"|\s+(?!\S)|\s+"
    )
    spec = json.loads(tokenizer_with().to_str())
    spec["model"]["vocab"] |= {"Ġzebra": 290, "234": 291, "123": 292}  # No merge makes these.
    spec["model"]["ignore_merges"] = ignore_merges
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    steps = pre_tokenizers.Split(Regex(words), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer.add_special_tokens(["<|eot_id|>"])
    tokenizer.add_tokens(["<think>", "two words"])
    lm.export(model_for(), tokenizer, file := tmp_path / "model.gguf")
    text = f"A zebra 1234 I'LL (the) <think> two words<|eot_id|>\r\n{ODD_TEXT}{TEXT[:500]}"
    found = _llama_cpp.tokens(file, text)
    assert found == tokenizer.encode(text).ids and found[0] == 0 and (290 in found) == ignore_merges


@needs_llama_cpp
@pytest.mark.parametrize("ends", [(), (40, 41, 42, 43, 44, 45)], ids=["none", "six"])
def test_llama_cpp_stops_at_every_end_token_and_at_no_ordinary_one(tmp_path, ends):
    template = "{% for message in messages %}Q: {{ message.content }}{% endfor %} A:"
    lm.export(model_for(eos_ids=ends, chat_template=template), tokenizer_with(), file := tmp_path / "model.gguf")
    # 0 is <|endoftext|>, which llama.cpp knows, and 290 is unused.
    assert _llama_cpp.end_tokens(file) - {0} == set(ends or [290])
    assert _llama_cpp.chat_prompt(file, "why") == "Q: why A:"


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
