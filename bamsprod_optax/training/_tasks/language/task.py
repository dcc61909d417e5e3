"""Language modelling as the training loop sees it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bamsprod_optax.lm import Config, Llama, _sources
from bamsprod_optax.lm._llama import abstract_model
from bamsprod_optax.training import _devices
from bamsprod_optax.training._tasks.language.sequences import Sequences
from bamsprod_optax.training._tasks.losses import cross_entropy

Scorer = Callable[[Any, np.ndarray], float]


def _windows(tokens: np.ndarray, starts: np.ndarray, config: Config) -> np.ndarray:
    """The context's tokens from each start, after the one before them. Positions past the end hold -1."""
    places = starts[:, None] + np.arange(-1, config.context)
    found = tokens[places.clip(0, len(tokens) - 1)]
    return np.select([places < 0, places < len(tokens)], [config.bos_id, found], -1).astype(np.int32)


def scorer(config: Config, mesh: Any, batch_size: int, start_tokens: tuple[int, ...] = ()) -> Scorer:
    """Returns a function from parameters and tokens to the tokens' total loss, in nats.

    It reads them in windows of the context that do not overlap. Each window begins as a training sequence does.
    """
    graph, context, rows = abstract_model(config)[0], config.context, _devices.by_rows(mesh)

    @functools.partial(jax.jit, out_shardings=_devices.replicated(mesh))
    def nats(params: Any, windows: jax.Array) -> jax.Array:
        tokens = jnp.maximum(windows, 0)
        inputs = tokens[:, :-1].at[:, : len(start_tokens)].set(np.array([start_tokens], np.int32))
        logits = nnx.merge(graph, params)(inputs, rows)
        return cross_entropy(logits, tokens[:, 1:]).sum(where=windows[:, 1:] >= 0)

    def score(params: Any, tokens: np.ndarray) -> float:
        starts = context * np.arange(batch_size)
        batches = (_windows(tokens, first + starts, config) for first in range(0, len(tokens), context * batch_size))
        return sum(map(float, _devices.fetched(nats(params, _devices.put(batch, rows)) for batch in batches)))

    return score


def print_score(title: str, score: Scorer, params: Any, tokens: np.ndarray, size: int, prefix: str) -> dict[str, float]:
    """Prints and returns how well a model predicts a text of `size` bytes. Only bits per byte compare tokenizers."""
    nats = score(params, tokens)
    bits, perplexity = nats / math.log(2) / size, float(np.exp(nats / len(tokens)))
    if jax.process_index() == 0:
        print(f"{title}: {bits:.4f} bits per byte, perplexity {perplexity:.2f}", flush=True)
    return {f"{prefix}_bits_per_byte": bits, f"{prefix}_perplexity": perplexity}


class Tokens(NamedTuple):
    tokenizer: Any
    training: Sequences
    validation: np.ndarray


class Teacher(NamedTuple):
    config: Config
    params: Any


class LanguageTask:
    """A `Task`. It starts from `params` if there are any, and distils from `teacher` if there is one."""

    stacked, is_large, keeps_best = {"blocks": 1}, True, False

    def __init__(
        self,
        config: Config,
        mesh: Any,
        tokens: Tokens,
        batch_size: int,
        seed: int = 0,
        params: Any = None,
        teacher: Teacher | None = None,
    ):
        self.config, self.tokens, self._mesh, self._seed = config, tokens, mesh, seed
        self._graph, shapes = abstract_model(config)
        self.shapes, self.first_params = (shapes, None), params and _devices.place(params, mesh, split=True)
        self.teachers_config = teacher and teacher.config
        self.teacher = teacher and _devices.place(teacher.params, mesh, split=True)
        self._batch_size = batch_size

    def scorer(self, config: Config) -> Scorer:
        """A `scorer` for a model of this config, in windows like the training sequences."""
        sequences = self.tokens.training
        config = dataclasses.replace(config, context=sequences.window)
        return scorer(config, self._mesh, self._batch_size, sequences.start_tokens)

    @functools.cached_property
    def score(self) -> Scorer:
        return self.scorer(self.config)

    @property
    def examples(self) -> Any:
        return self.tokens.training.examples

    def positions(self, step: int, size: int) -> np.ndarray:
        return self.tokens.training.positions(step, size)

    def batch(self, examples: Any, positions: Any) -> Any:
        return self.tokens.training.batch(examples, positions)

    def initial(self, shardings: tuple[Any, Any]) -> tuple[Any, Any]:
        """Returns the first parameters. New ones are made in place, so no device holds all of a large model."""
        if self.first_params:
            params, self.first_params = self.first_params, None  # The first step reuses their memory.
            return params, None
        create = jax.jit(
            lambda: (nnx.state(Llama(self.config, rngs=nnx.Rngs(self._seed))), None), out_shardings=shardings
        )
        return create()

    def loss(self, params: Any, stats: Any, batch: Any, step: jax.Array, teacher: Any) -> tuple[jax.Array, Any]:
        rows = _devices.by_rows(self._mesh)
        logits = nnx.merge(self._graph, params)(batch[:, :-1], rows).reshape(-1, self.config.vocab_size)
        labels = batch[:, 1:].ravel()
        if not self.teachers_config:
            return cross_entropy(logits, labels).mean(), stats
        teachers = nnx.merge(abstract_model(self.teachers_config)[0], teacher)(batch[:, :-1], rows)
        # One cross-entropy has the gradient of the two losses' mean, and makes fewer passes over the vocabulary.
        targets = (jax.nn.softmax(teachers.reshape(logits.shape)) + jax.nn.one_hot(labels, logits.shape[1])) / 2
        return (jax.nn.logsumexp(logits, 1) - (targets * logits).sum(1)).mean(), stats

    def finish(self, params: Any, stats: Any) -> Any:
        return stats

    def validate(self, params: Any, stats: Any, step: int) -> dict[str, float]:
        return {"validation_loss": self.score(params, self.tokens.validation) / len(self.tokens.validation)}

    def texts(self, params: Any, stats: Any) -> dict[str, str]:
        return _sources.checkpoint_texts(self.config, self.tokens.tokenizer)
