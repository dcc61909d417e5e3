"""Language modelling as the training loop sees it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from bamsprod_optax import distillation_loss
from bamsprod_optax.lm import Config, Llama, _sources
from bamsprod_optax.lm._llama import outline
from bamsprod_optax.training import _devices
from bamsprod_optax.training._batches import rows_of_step

TEACHERS_SHARE = 0.9

Scorer = Callable[[Any, np.ndarray], float]


def _windows(tokens: np.ndarray, starts: np.ndarray, config: Config) -> np.ndarray:
    """The context's tokens from each start, after the one before them. Positions past the end hold -1."""
    places = starts[:, None] + np.arange(-1, config.context)
    found = tokens[places.clip(0, len(tokens) - 1)]
    return np.select([places < 0, places < len(tokens)], [config.bos_id, found], -1).astype(np.int32)


def scorer(config: Config, mesh: Any, batch_size: int) -> Scorer:
    """A function from parameters and tokens to the nats of all those tokens, in windows that do not overlap."""
    graph, context, rows = outline(config)[0], config.context, _devices.by_rows(mesh)

    @functools.partial(jax.jit, out_shardings=_devices.replicated(mesh))
    def nats(params: Any, windows: jax.Array) -> jax.Array:
        tokens = jnp.maximum(windows, 0)
        logits = nnx.merge(graph, params)(tokens[:, :-1], rows)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).sum(where=windows[:, 1:] >= 0)

    def score(params: Any, tokens: np.ndarray) -> float:
        starts = context * np.arange(batch_size)
        batches = (_windows(tokens, first + starts, config) for first in range(0, len(tokens), context * batch_size))
        return sum(map(float, _devices.fetched(nats(params, _devices.put(batch, rows)) for batch in batches)))

    return score


def score_line(title: str, score: Scorer, params: Any, tokens: np.ndarray, size: int) -> str:
    """Says how well a model predicts a text of `size` bytes. Only bits per byte compare different tokenizers."""
    nats = score(params, tokens)
    bits = nats / math.log(2) / size
    return f"{title}: {bits:.4f} bits per byte, perplexity {np.exp(nats / len(tokens)):.2f}"


class Tokens(NamedTuple):
    tokenizer: Any
    training: np.ndarray
    validation: np.ndarray


class LanguageTask:
    """A `Task`. It starts from `params` if there are any, and with `teachers_config` also distils from them."""

    stacked, is_large, keeps_best = {"blocks": 1}, True, False

    def __init__(
        self,
        config: Config,
        mesh: Any,
        tokens: Tokens,
        batch_size: int,
        seed: int = 0,
        params: Any = None,
        teachers_config: Config | None = None,
    ):
        self.config, self.tokens, self._mesh, self._seed = config, tokens, mesh, seed
        self._graph, shapes = outline(config)
        self._teachers_graph = teachers_config and outline(teachers_config)[0]
        self._first = params and _devices.place(params, mesh, split=True)
        self.shapes, self.teacher = (shapes, None), teachers_config and self._first
        self.score = scorer(config, mesh, batch_size)

    @property
    def examples(self) -> np.ndarray:
        return self.tokens.training

    def initial(self, shardings: tuple[Any, Any]) -> tuple[Any, Any]:
        """No device ever holds all of a large model."""

        def create(params: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.copy, params) or nnx.state(Llama(self.config, rngs=nnx.Rngs(self._seed))), None

        first, self._first = self._first, None  # Its memory is freed, unless it is the teacher too.
        return jax.jit(create, out_shardings=shardings)(first)

    def positions(self, step: int, size: int) -> np.ndarray:
        """The windows' starts. Each pass over the text takes them in another order, and cuts them elsewhere."""
        tokens, context = self.tokens.training, self.config.context
        count = (len(tokens) - 1) // context
        shift = np.random.RandomState([self._seed, step * size // count]).randint(context)
        return (rows_of_step(count, step, size, self._seed) * context + shift) % (len(tokens) - context)

    def batch(self, examples: Any, positions: Any) -> Any:
        return examples[positions[..., None] + np.arange(self.config.context + 1)]

    def loss(self, params: Any, stats: Any, batch: Any, step: jax.Array, teacher: Any) -> tuple[jax.Array, Any]:
        rows = _devices.by_rows(self._mesh)
        logits = nnx.merge(self._graph, params)(batch[:, :-1], rows)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:])
        if self._teachers_graph:
            taught = distillation_loss(logits, nnx.merge(self._teachers_graph, teacher)(batch[:, :-1], rows))
            loss = TEACHERS_SHARE * taught + (1 - TEACHERS_SHARE) * loss
        return loss.mean(), stats

    def finish(self, params: Any, stats: Any) -> Any:
        return stats

    def validate(self, params: Any, stats: Any) -> dict[str, float]:
        return {"validation_loss": self.score(params, self.tokens.validation) / len(self.tokens.validation)}

    def texts(self, params: Any, stats: Any) -> dict[str, str]:
        return _sources.texts(self.config, self.tokens.tokenizer)
