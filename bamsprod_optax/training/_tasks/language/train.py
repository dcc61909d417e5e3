"""`bamsprod train --recipe lm`."""

import dataclasses
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bamsprod_optax._runs import checkpoints
from bamsprod_optax.lm import Config, _gguf, _sources
from bamsprod_optax.training import _devices, _loop
from bamsprod_optax.training._options import Options
from bamsprod_optax.training._tasks.language import text
from bamsprod_optax.training._tasks.language.task import LanguageTask, Scorer, Tokens, score_line, scorer

STEPS, BATCH_SIZE = 1000, 8
_VALIDATION_TOKENS = 2048  # that each line of the log scores
_SHAPE = "vocab_size", "width", "num_layers", "num_heads", "num_kv_heads", "mlp_width"


def _config(options: Options, source: _sources.Source | None) -> Config:
    """The model that the flags ask for, with the shape of the model that it starts from, if any."""
    flags = options.language
    shape = {name: vars(flags)[name] for name in _SHAPE if vars(flags)[name]}
    if options.in_float and (flags.weights or flags.group_size):
        raise ValueError("--float has no quantizer, so --weights and --group-size do not apply. Leave them out.")
    if source and shape:
        raise ValueError(f"The model to start from sets the shape. Leave out --{min(shape).replace('_', '-')}.")
    base = source.config if source else Config(**shape)
    defaults = base if options.init and base.weights != "float" and not options.in_float else Config()
    config = dataclasses.replace(
        base,
        weights="float" if options.in_float else flags.weights or defaults.weights,  # type: ignore[arg-type]
        group_size=flags.group_size or defaults.group_size,
        context=flags.context or (base.context if options.init else min(base.context, Config.context)),
        bfloat16=flags.bfloat16,
        remat=flags.remat,
    )
    if not flags.no_gguf and (problem := _gguf.why_unsupported(config, source and source.tokenizer)):
        advice = "Pass" if source else "Change it, or pass"
        raise ValueError(f"{problem}. {advice} --no-gguf to train a model that llama.cpp will not run.")
    return config


def _source(options: Options, checkpoint: checkpoints.Checkpoint | None) -> _sources.Source | None:
    """The model to start from. A run that resumes no longer needs the one that `--init` named."""
    if options.init and options.language.pretrained:
        raise ValueError("--init and --pretrained both name a model to start from. Pass only one.")
    if options.init and checkpoint and checkpoint.settings.language:
        return _sources.from_checkpoint(checkpoint)
    name = options.init or options.language.pretrained
    return _sources.open_source(name) if name else None


def _checksum(params: Any) -> int:
    return zlib.crc32(b"".join(zlib.crc32(np.ascontiguousarray(leaf)).to_bytes(4) for leaf in jax.tree.leaves(params)))


def fit(options: Options) -> tuple[LanguageTask, Any, text.Corpus, Config | None]:
    """Returns the task, the trained parameters, the text and the teacher's config. It refuses before it downloads."""
    checkpoint, corpus = checkpoints.latest(options.folder), text.read(path := Path(options.data).expanduser())
    source, distils = _source(options, checkpoint), bool(options.language.pretrained)
    config = _config(options, source)
    text.check_length(corpus, config.context, max(map(len, source.tokenizer.get_vocab())) if source else 0)
    params = source.params() if source and (distils or not checkpoint) else None
    settings = options.settings(
        checkpoint,
        STEPS,
        BATCH_SIZE,
        recipe="lm",
        task="language",
        data=str(path.resolve()),
        data_checksum=corpus.checksum,
        teacher_checksum=_checksum(params) if distils else None,
        language={name: getattr(config, name) for name in (*_SHAPE, "context", "weights", "group_size", "bfloat16")},
    )
    earlier = _sources.from_checkpoint(checkpoint) if checkpoint else source
    length = corpus.training_length
    tokenizer = (
        earlier.tokenizer if earlier else text.train_tokenizer(text.blocks(path, length), config.vocab_size, length)
    )
    config = config if source else dataclasses.replace(config, vocab_size=tokenizer.get_vocab_size())
    teacher = None
    if source and distils:
        teacher = dataclasses.replace(source.config, context=config.context, bfloat16=config.bfloat16)
    training, validation = text.encode_file(tokenizer, corpus, length), text.encode(tokenizer, [corpus.validation])
    tokens = Tokens(tokenizer, training, validation[:_VALIDATION_TOKENS])
    task = LanguageTask(config, _devices.mesh_of_all(), tokens, settings.batch_size, settings.seed, params, teacher)
    del params  # The devices now hold them.
    if jax.process_index() == 0:
        size = sum(leaf.size for leaf in jax.tree.leaves(task.shapes))
        passes = settings.steps * settings.batch_size * config.context / len(training)
        print(f"{size:,} parameters, {config.weights}; {len(training):,} training tokens, read {passes:.2g} times")
    return task, _loop.fit(task, settings, options.folder, checkpoint)[0], corpus, teacher


def train(options: Options) -> None:
    task, params, corpus, teacher = fit(options)

    def line(title: str, score: Scorer, params: Any, passage: str = corpus.test) -> str:
        return score_line(title, score, params, text.encode(task.tokens.tokenizer, [passage]), len(passage.encode()))

    lines = [line("Validation", task.score, params, corpus.validation)]
    if teacher:
        original = scorer(teacher, _devices.mesh_of_all(), options.batch_size or BATCH_SIZE)
        lines.append(line("Test, the original", original, task.teacher))
        lines.append(line(f"Test, {task.config.weights} before training", task.score, task.teacher))
    lines.append(line("Test", task.score, params))
    if jax.process_index() == 0:
        print(f"Run saved in {options.folder}", *lines, sep="\n")
