"""`bamsprod train --recipe lm`."""

import argparse
import dataclasses
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tokenizers import Tokenizer
from tqdm.auto import tqdm

from bamsprod_optax.lm import _gguf, _scores, _sources, _steps, _text
from bamsprod_optax.lm._config import Config
from bamsprod_optax.training import _checkpoints, _heap, _run
from bamsprod_optax.training._run import Settings

STEPS, BATCH_SIZE, RATE_FACTOR = 1000, 8, 1.0
REPORTS = 10  # times per run that it logs and saves a checkpoint
_WATCHED = 4096  # validation tokens that a report scores
_SHAPE = "vocab_size", "width", "num_layers", "num_heads", "num_kv_heads", "mlp_width"


class Teacher(NamedTuple):
    config: Config
    params: Any


class Trained(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    corpus: _text.Corpus
    params: Any
    teacher: Teacher | None
    score: Callable[[Any, np.ndarray], float]  # as from `_steps.scorer`


def _config(args: argparse.Namespace, pretrained: _sources.Source | None) -> Config:
    shape = {name: vars(args)[name] for name in _SHAPE if vars(args)[name]}
    weights = "float" if args.float else args.weights or Config.weights
    if args.float and (args.weights or args.group_size):
        raise ValueError("--float has no quantizer, so --weights and --group-size do not apply. Leave them out.")
    if args.rate_factor and args.learning_rate is not None:
        raise ValueError("--rate-factor is for `auto_bamsprod`, and --learning-rate picks `bamsprod`. Pass only one.")
    if pretrained and shape:
        raise ValueError(f"--pretrained sets the model's shape. Leave out --{min(shape).replace('_', '-')}.")
    base = pretrained.config if pretrained else Config(**shape)
    context = args.context or min(base.context, Config.context)
    config = dataclasses.replace(
        base, weights=weights, group_size=args.group_size, context=context, bfloat16=args.bfloat16, remat=args.remat
    )
    if not args.no_gguf and (problem := _gguf.obstacle(config, pretrained and pretrained.tokenizer)):
        cure = "Pass" if pretrained else "Change it, or pass"
        raise ValueError(f"{problem}. {cure} --no-gguf to train a model that llama.cpp will not run.")
    return config


def _settings(args: argparse.Namespace, config: Config, text: str, original: Any) -> Settings:
    flags = {name: getattr(config, name) for name in (*_SHAPE, "context", "weights", "group_size", "bfloat16")}
    weights = b"".join(zlib.crc32(np.ascontiguousarray(leaf)).to_bytes(4) for leaf in jax.tree.leaves(original))
    return Settings(
        recipe="lm",
        data=str(Path(args.data).expanduser().resolve()),
        data_checksum=_text.checksum(text),
        steps=args.steps or STEPS,
        batch_size=args.batch_size or BATCH_SIZE,
        learning_rate=args.learning_rate,
        seed=args.seed,
        teacher_checksum=zlib.crc32(weights) if weights else None,
        version=_run.VERSION,
        language=flags | {"rate_factor": args.rate_factor or RATE_FACTOR},
    )


def _starts(settings: Settings, length: int, context: int, step: int) -> np.ndarray:
    """Each pass over the text takes its windows in another order, and cuts them elsewhere."""
    count = (length - 1) // context
    shift = np.random.RandomState([settings.seed, step * settings.batch_size // count]).randint(context)
    return (settings.rows(count, step) * context + shift) % (length - context)


def _fit(run: Trained, settings: Settings, folder: Path, checkpoint: _checkpoints.Checkpoint | None) -> Any:
    """The parameters after the last step."""
    assert settings.language
    config, teacher, mesh, leader = run.config, run.teacher, _steps.all_devices(), jax.process_index() == 0
    rates = settings.language["rate_factor"], settings.learning_rate
    tx = _steps.make_optimizer(settings.steps, *rates, muon=settings.began_with_auto_muon)
    tokens, watched = (_text.encode(run.tokenizer, part) for part in run.corpus[:2])
    watched, losses, first = watched[:_WATCHED], list[jax.Array](), checkpoint.step if checkpoint else 0
    if checkpoint:
        state = _steps.State(*_checkpoints.restore(checkpoint, **_steps.state_shapes(config, tx, mesh)._asdict()))
    else:
        state = _steps.start(config, tx, mesh, settings.seed, teacher and teacher.params)
    if leader:
        size = sum(leaf.size for leaf in jax.tree.leaves(state.params))
        passes = settings.steps * settings.batch_size * config.context / len(tokens)
        print(f"{size:,} parameters, {config.weights}; {len(tokens):,} training tokens, read {passes:.2g} times")
    _heap.keep_freed_memory()
    step = _steps.make_step(config, tx, mesh, teacher and teacher.config)
    with tqdm(initial=first, total=settings.steps, disable=not leader) as progress:
        for done in range(first + 1, settings.steps + 1):
            windows = _steps.windows(
                tokens, _starts(settings, len(tokens), config.context, done - 1), config.context, mesh
            )
            state, loss = step(state, windows, teacher and teacher.params)
            jax.block_until_ready(losses[-1:])  # One step in flight hides the host's work. More can stall collectives.
            losses.append(loss)
            progress.update()
            if done * REPORTS // settings.steps == (done - 1) * REPORTS // settings.steps:
                continue
            report, losses = {"loss": np.mean(jax.device_get(losses))}, []
            report["validation_loss"] = run.score(state.params, watched) / len(watched)
            if not np.isfinite(list(report.values())).all():
                raise FloatingPointError(f"The loss is not finite at step {done}. Lower the rate.")
            progress.set_postfix({name: f"{value:.3f}" for name, value in report.items()})
            if leader:
                _run.log(folder, done, report)
            earlier, texts = checkpoint, _sources.texts(config, run.tokenizer)
            checkpoint = _checkpoints.save(folder, settings, done, texts, **state._asdict())
            if earlier and leader:
                _checkpoints.remove(earlier)
    return state.params


def fit(args: argparse.Namespace, folder: Path) -> Trained:
    """Whatever can be refused is refused before the weights are fetched."""
    _run.check_batch_size(batch_size := args.batch_size or BATCH_SIZE)
    text = _text.read(path := Path(args.data).expanduser())
    pretrained = _sources.open_source(args.pretrained) if args.pretrained else None
    config, corpus, mesh = _config(args, pretrained), _text.split(text), _steps.all_devices()
    _text.check_length(text, config.context, path, max(map(len, pretrained.tokenizer.get_vocab())) if pretrained else 0)
    original = pretrained and pretrained.params()
    settings = _settings(args, config, text, original).agreed_with(folder)
    if checkpoint := _checkpoints.latest(folder, settings):
        tokenizer = _sources.from_checkpoint(checkpoint).tokenizer
    else:
        tokenizer = pretrained.tokenizer if pretrained else _text.train_tokenizer(corpus.train, config.vocab_size)
    teacher = None
    if pretrained:
        unchanged = dataclasses.replace(pretrained.config, context=config.context, bfloat16=config.bfloat16)
        teacher, original = Teacher(unchanged, _steps.place(original, mesh)), None
    else:
        config = dataclasses.replace(config, vocab_size=tokenizer.get_vocab_size())
    if jax.process_index() == 0:
        _run.read_log(folder)  # A damaged one is better named now than at the first report.
        settings.write(folder)
    run = Trained(config, tokenizer, corpus, None, teacher, _steps.scorer(config, mesh, batch_size))
    return run._replace(params=_fit(run, settings, folder, checkpoint))


def train(args: argparse.Namespace, folder: Path) -> None:
    config, tokenizer, corpus, params, teacher, score = fit(args, folder)
    lines = [f"Run saved in {folder}", _scores.line("Validation", score, params, tokenizer, corpus.validation)]
    if teacher:
        theirs = _steps.scorer(teacher.config, _steps.all_devices(), args.batch_size or BATCH_SIZE)
        lines.append(_scores.line("Test, the original", theirs, teacher.params, tokenizer, corpus.test))
        lines.append(
            _scores.line(f"Test, {config.weights} before training", score, teacher.params, tokenizer, corpus.test)
        )
    lines.append(_scores.line("Test", score, params, tokenizer, corpus.test))
    if jax.process_index() == 0:
        print(*lines, sep="\n")
