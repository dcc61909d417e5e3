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
from tokenizers import Tokenizer

from bamsprod_optax import distillation_loss
from bamsprod_optax.lm import Config, Llama, _sources
from bamsprod_optax.lm._llama import outline
from bamsprod_optax.training import _devices
from bamsprod_optax.training._loop import rows_of_step
from bamsprod_optax.training._tasks.language import text

TEACHERS_SHARE = 0.9

Scorer = Callable[[Any, np.ndarray], float]


def _windows(tokens: np.ndarray, starts: np.ndarray, context: int) -> np.ndarray:
    """Rows of `context + 1` tokens. Positions past the end hold -1."""
    places = starts[:, None] + np.arange(context + 1)
    return np.where(places < len(tokens), tokens.take(places, mode="clip"), -1).astype(np.int32)


def scorer(config: Config, mesh: Any, batch_size: int) -> Scorer:
    """A function from parameters and tokens to the nats of all those tokens, in windows that do not overlap."""
    graph, context, rows = outline(config)[0], config.context, _devices.by_rows(mesh)

    @functools.partial(jax.jit, out_shardings=_devices.replicated(mesh))
    def nats(params: Any, windows: jax.Array) -> jax.Array:
        tokens = jnp.maximum(windows, 0)
        logits = nnx.merge(graph, params)(tokens[:, :-1], rows)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).sum(where=windows[:, 1:] >= 0)

    def score(params: Any, tokens: np.ndarray) -> float:
        whole, starts = np.insert(tokens, 0, config.bos_id), context * np.arange(batch_size)
        batches = (_windows(whole, first + starts, context) for first in range(0, len(tokens), context * batch_size))
        return sum(float(nats(params, _devices.put(batch, rows))) for batch in batches)

    return score


def score_line(title: str, score: Scorer, params: Any, tokenizer: Tokenizer, passage: str) -> str:
    """Says how well a model predicts a passage. Only bits per byte compare models whose tokenizers differ."""
    tokens = text.encode(tokenizer, passage)
    nats = score(params, tokens)
    bits = nats / math.log(2) / len(passage.encode())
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

    def initial(self, shardings: tuple[Any, Any]) -> tuple[Any, Any]:
        """No device ever holds all of a large model."""

        def create(params: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.copy, params) or nnx.state(Llama(self.config, rngs=nnx.Rngs(self._seed))), None

        first, self._first = self._first, None  # Its memory is freed, unless it is the teacher too.
        return jax.jit(create, out_shardings=shardings)(first)

    def batch(self, step: int, size: int) -> np.ndarray:
        """Each pass over the text takes its windows in another order, and cuts them elsewhere."""
        tokens, context = self.tokens.training, self.config.context
        count = (len(tokens) - 1) // context
        shift = np.random.RandomState([self._seed, step * size // count]).randint(context)
        starts = (rows_of_step(count, step, size, self._seed) * context + shift) % (len(tokens) - context)
        return _windows(tokens, starts, context)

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
