"""`bamsprod train --recipe lm`."""

import dataclasses
import functools
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tokenizers import Tokenizer

from bamsprod_optax._runs import checkpoints
from bamsprod_optax._runs import folder as run_folder
from bamsprod_optax._runs.checkpoints import Checkpoint
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.lm import Config, _gguf_tokenizer, _sources, _weights
from bamsprod_optax.lm._llama import abstract_model
from bamsprod_optax.training import _devices, _estimate, _loop
from bamsprod_optax.training._options import Options
from bamsprod_optax.training._tasks.language import text
from bamsprod_optax.training._tasks.language.conversion import stages
from bamsprod_optax.training._tasks.language.sequences import SAMPLE_PERIOD, Sequences
from bamsprod_optax.training._tasks.language.task import LanguageTask, Teacher, Tokens, print_score

STEPS, DISTILLATION_STEPS, BATCH_SIZE = 1000, 50, 8
_VALIDATION_TOKENS = 2048  # that each line of the log scores
_SAMPLE_READINGS, _MOST_SAMPLE_TOKENS = 4, 2**22  # How often a run reads each of the teacher's tokens, up to so many.
_SHAPE = "vocab_size", "width", "num_layers", "num_heads", "num_kv_heads", "mlp_width"


def _config(options: Options, base: Config | None, resumed: Config | None) -> Config:
    """The model that the flags ask for. `base` is the model to start from, and `resumed` the checkpoint's."""
    flags = options.language
    shape = {name: vars(flags)[name] for name in _SHAPE if vars(flags)[name]}
    if options.in_float and (flags.weights or flags.group_size):
        raise ValueError("--float has no quantizer, so --weights and --group-size do not apply. Leave them out.")
    if base and shape:
        raise ValueError(f"The model to start from sets the shape. Leave out --{min(shape).replace('_', '-')}.")
    start = base or Config(**shape, weights="float", context=flags.context or Config.context)
    weights: Any = "float" if options.in_float else flags.weights or start.weights.replace("float", "ternary")
    config = dataclasses.replace(
        start,
        weights=weights,
        group_size=None if options.in_float else flags.group_size or (resumed or start).group_size,
        learned_scales=False,
        context=max(start.context, flags.context or 0),
        bfloat16=flags.bfloat16,
        remat=flags.remat,
    )
    if _weights.has_same_quantizer(config, start):
        return dataclasses.replace(config, learned_scales=start.learned_scales)
    if flags.pretrained and not options.in_float and (not resumed or resumed.learned_scales):
        # A pretrained model's inputs have outliers. One scale per token would cost accuracy that llama.cpp keeps.
        group_size = config.group_size or "gguf"
        return dataclasses.replace(config, group_size=group_size, learned_scales=True, int8_inputs=False)
    return config


def _window(options: Options, config: Config, runs_window: int | None) -> int:
    """The tokens in a training sequence. A pretrained model's context is usually far longer."""
    return options.language.context or (options.init and runs_window) or min(config.context, Config.context)


def _source(options: Options, resumed: _sources.Source | None, corpus: text.Corpus) -> _sources.Source | None:
    """The model to start from. One that cannot be used is refused before its weights are downloaded."""
    if options.init and options.language.pretrained:
        raise ValueError("--init and --pretrained both name a model to start from. Pass only one.")
    if options.init and resumed:  # The run no longer needs the model that `--init` named.
        return resumed

    def check(base: Config, tokenizer: Tokenizer) -> None:
        config = _config(options, base, resumed and resumed.config)
        if not (options.language.no_gguf or resumed) and (
            problem := _gguf_tokenizer.why_unsupported(config, tokenizer)
        ):
            raise ValueError(f"{problem}. Pass --no-gguf to train a model that llama.cpp will not run.")
        if options.language.pretrained:
            text.check_length(corpus, _window(options, config, None), tokenizer)

    name = options.init or options.language.pretrained
    return _sources.open_source(name, check) if name else None


def _checksum(params: Any) -> int:
    return zlib.crc32(b"".join(zlib.crc32(np.ascontiguousarray(leaf)).to_bytes(4) for leaf in jax.tree.leaves(params)))


def _say(*lines: str) -> None:
    if jax.process_index() == 0:
        print(*lines, sep="\n", flush=True)


def _saved_parts(folder: Path, settings: Settings) -> stages.SavedParts:
    identity = settings.data_checksum, settings.teacher_checksum, settings.seed, settings.language
    return stages.SavedParts(folder, identity)


def _sample_tokens(settings: Settings, window: int) -> int:
    """How much text the teacher writes for a run."""
    read = settings.steps * settings.batch_size * window // SAMPLE_PERIOD
    return int(np.clip(read // _SAMPLE_READINGS, 1, _MOST_SAMPLE_TOKENS))


def _convert(
    config: Config,
    teacher: Teacher,
    sequences: Sequences,
    saved: stages.SavedParts,
    tick: _estimate.Tick = _estimate.untimed,
) -> Any:
    """The quantized model that distillation starts from."""
    # Longer runs have more samples. Leaving those out lets a run be made longer while this stage is under way.
    calibration = dataclasses.replace(sequences, samples=sequences.samples[: stages.sample_rows(sequences.window)])

    def batch_of(index: int, size: int) -> np.ndarray:
        return calibration.batch(calibration.examples, calibration.positions(index, size))[:, :-1]

    config = dataclasses.replace(config, context=sequences.window)
    return stages.quantize(config, _weights.dequantized(*teacher), batch_of, saved, tick)


def _print_score(
    title: str, prefix: str, task: LanguageTask, params: Any, passage: str, config: Config | None = None
) -> dict[str, float]:
    score, tokens = task.scorer(config) if config else task.score, text.encode(task.tokens.tokenizer, [passage])
    return print_score(title, score, params, tokens, len(passage.encode()), prefix)


class _Run(NamedTuple):
    """What a run starts or resumes from."""

    settings: Settings
    config: Config
    checkpoint: Checkpoint | None
    corpus: text.Corpus
    tokens: Tokens
    source: _sources.Source | None
    teacher: Teacher | None
    converts: bool  # whether the teacher is rounded block by block


def _open(options: Options) -> _Run:
    checkpoint, corpus = checkpoints.latest(options.folder), text.read(path := Path(options.data).expanduser())
    resumed = _sources.from_checkpoint(checkpoint) if checkpoint and checkpoint.settings.language else None
    source = _source(options, resumed, corpus)
    config = _config(options, source and source.config, resumed and resumed.config)
    window = _window(options, config, source and source.window)
    text.check_length(corpus, window, source and source.tokenizer)
    teacher = None
    if source and options.language.pretrained:
        teachers_config = dataclasses.replace(source.config, context=window, bfloat16=config.bfloat16)
        teacher = Teacher(teachers_config, source.params())
    converts = bool(teacher and config.learned_scales and not _weights.has_same_quantizer(config, teacher.config))
    settings = options.settings(
        checkpoint,
        DISTILLATION_STEPS if config.learned_scales else STEPS,
        BATCH_SIZE,
        "auto_adam" if config.learned_scales else "auto_bamsprod",
        recipe="lm",
        task="language",
        data=str(path.resolve()),
        data_checksum=corpus.checksum,
        teacher_checksum=teacher and _checksum(teacher.params),
        language={name: getattr(config, name) for name in (*_SHAPE, "weights", "group_size", "bfloat16")}
        | {"context": window},
    )
    earlier, length = resumed or source, corpus.training_length
    tokenizer = (
        earlier.tokenizer if earlier else text.train_tokenizer(text.blocks(path, length), config.vocab_size, length)
    )
    config = config if source else dataclasses.replace(config, vocab_size=tokenizer.get_vocab_size())
    training, validation = text.encode_file(tokenizer, corpus, length), text.encode(tokenizer, [corpus.validation])
    sequences = Sequences(training, window, settings.seed, text.start_tokens(tokenizer))
    passes = settings.steps * settings.batch_size * window / len(training)
    _say(f"{_count(config):,} parameters, {config.weights}; {len(training):,} training tokens, read {passes:.2g} times")
    _devices.keep_freed_memory()
    tokens = Tokens(tokenizer, sequences, validation[:_VALIDATION_TOKENS])
    return _Run(settings, config, checkpoint, corpus, tokens, source, teacher, converts)


def fit(options: Options) -> tuple[LanguageTask, Any, text.Corpus]:
    """Trains or resumes a run. Returns the task, the trained parameters and the text."""
    settings, config, checkpoint, corpus, tokens, source, teacher, converts = _open(options)
    sequences, saved = tokens.training, _saved_parts(options.folder, settings)
    if teacher and converts and (not checkpoint or checkpoint.step < settings.steps):
        if not checkpoint and jax.process_index() == 0:
            settings.write(options.folder)
        count = _sample_tokens(settings, sequences.window)
        samples = stages.sample(*teacher, tokens.tokenizer, count, settings.seed, saved)
        sequences = dataclasses.replace(sequences, samples=samples)
    params = None
    if source and not checkpoint:
        params = (
            _convert(config, teacher, sequences, saved) if teacher and converts else _sources.params_for(source, config)
        )
    if converts:  # The blocks were fitted to the first sequences, so those have little left to teach.
        sequences = sequences.reordered()
    tokens = tokens._replace(training=sequences)
    task = LanguageTask(config, _devices.mesh_of_all(), tokens, settings.batch_size, settings.seed, params, teacher)
    del params, teacher, source  # The devices now hold their arrays.
    if converts and not checkpoint:
        _print_score("Validation, before distillation", "validation", task, task.first_params, corpus.validation)
    trained = _loop.fit(task, settings, options.folder, checkpoint)[0]
    saved.remove()
    return task, trained, corpus


def _estimate_seconds(options: Options) -> float:
    """How long `train` would take. Fresh weights stand in for the converted ones."""
    start = time.perf_counter()
    settings, config, checkpoint, corpus, tokens, _, teacher, converts = _open(options)
    seconds, window = time.perf_counter() - start, tokens.training.window
    if teacher and converts and not checkpoint:
        if jax.process_count() > 1:
            raise ValueError("One process converts the model alone. Time that with `--dry-run --processes 1`.")
        with tempfile.TemporaryDirectory() as folder:
            saved, count = _saved_parts(Path(folder), settings), _sample_tokens(settings, window)
            sample = functools.partial(stages.sample, *teacher, tokens.tokenizer, count, settings.seed, saved)
            seconds += _estimate.seconds_of(sample, stages.sample_parts(count, window) * window, ticks=5)
            convert = functools.partial(_convert, config, teacher, tokens.training, saved)
            seconds += _estimate.seconds_of(convert, config.num_layers, ticks=1)
    task = LanguageTask(config, _devices.mesh_of_all(), tokens, settings.batch_size, settings.seed, None, teacher)
    passages = 2 + bool(teacher) + converts  # that are scored whole, each about as long as the validation text
    scored = passages * len(text.encode(tokens.tokenizer, [corpus.validation])) / len(tokens.validation)
    return seconds + _loop.estimate(task, settings, checkpoint, scored)


def _count(config: Config) -> int:
    """The number of parameters, without the scales."""
    return sum(leaf.size for leaf in jax.tree.leaves(abstract_model(_weights.float_config(config))[1]))


def train(options: Options) -> dict[str, Any]:
    if options.dry_run:
        return _estimate.report(_estimate_seconds(options))
    task, params, corpus = fit(options)
    _say(f"Run saved in {options.folder}")
    scores = _print_score("Validation", "validation", task, params, corpus.validation)
    if config := task.teachers_config:
        scores |= _print_score("Test, the original", "original", task, task.teacher, corpus.test, config)
    scores |= _print_score("Test", "test", task, params, corpus.test)
    return {"folder": options.folder, "log": run_folder.read_log(options.folder)} | scores
