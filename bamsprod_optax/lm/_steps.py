"""A training step and a score, with the batch, the parameters and the optimizer's state split over the devices."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bamsprod_optax import auto_bamsprod, auto_muon, bamsprod, distillation_loss
from bamsprod_optax.lm._config import Config
from bamsprod_optax.lm._llama import Llama, outline

STACKED = {"blocks": 1}
TEACHERS_SHARE = 0.9


class State(NamedTuple):
    params: Any
    opt_state: Any


def make_optimizer(
    steps: int, rate_factor: float, learning_rate: float | None, muon: bool = False
) -> optax.GradientTransformation:
    if learning_rate is None:
        return (auto_muon if muon else auto_bamsprod)(steps, rate_factor=rate_factor, stacked=STACKED)
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 20, steps)
    return bamsprod(schedule, real_learning_rate=schedule, stacked=STACKED)


def all_devices() -> Mesh:
    return Mesh(np.array(jax.devices()), "batch")


def by_rows(mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec("batch"))


def sharded(shapes: Any, mesh: Any) -> Any:
    """Each matrix is split along the longer of its axes that the devices divide. A stack's layers stay together."""

    def split(like: Any) -> jax.ShapeDtypeStruct:
        axes = [axis for axis in range(like.ndim)[-2:] if like.ndim > 1 and like.shape[axis] % mesh.size == 0]
        chosen = max(axes, key=lambda axis: like.shape[axis], default=None)
        spec = PartitionSpec(*("batch" if axis == chosen else None for axis in range(like.ndim)))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(split, shapes)


def state_shapes(config: Config, tx: optax.GradientTransformation, mesh: Any) -> State:
    params = outline(config)[1]
    return sharded(State(params, jax.eval_shape(tx.init, params)), mesh)


def _shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda like: like.sharding, shapes)


def _put(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Every process holds the whole array. The copy lets a step reuse the result's memory."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))


def place(params: Any, mesh: Mesh) -> Any:
    return jax.tree.map(_put, params, _shardings(sharded(params, mesh)))


def start(config: Config, tx: optax.GradientTransformation, mesh: Mesh, seed: int, params: Any = None) -> State:
    """From `params`, or else at random. No device ever holds all of it."""

    def initial(params: Any) -> State:
        params = nnx.state(Llama(config, rngs=nnx.Rngs(seed))) if params is None else jax.tree.map(jnp.copy, params)
        return State(params, tx.init(params))

    return jax.jit(initial, out_shardings=_shardings(state_shapes(config, tx, mesh)))(params)


def make_step(config: Config, tx: optax.GradientTransformation, mesh: Any, teacher: Config | None = None) -> Any:
    """From the state, windows of `context + 1` tokens and the teacher's parameters, to the state and the loss."""
    graph, teachers_graph, rows = outline(config)[0], teacher and outline(teacher)[0], by_rows(mesh)

    def loss_of(params: Any, windows: jax.Array, teachers_params: Any) -> jax.Array:
        logits = nnx.merge(graph, params)(windows[:, :-1], rows)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:])
        if teachers_graph:
            taught = distillation_loss(logits, nnx.merge(teachers_graph, teachers_params)(windows[:, :-1], rows))
            loss = TEACHERS_SHARE * taught + (1 - TEACHERS_SHARE) * loss
        return loss.mean()

    def step(state: State, windows: jax.Array, teachers_params: Any = None) -> tuple[State, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(state.params, windows, teachers_params)
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        return State(optax.apply_updates(state.params, updates), opt_state), loss

    results = _shardings(state_shapes(config, tx, mesh)), NamedSharding(mesh, PartitionSpec())
    return jax.jit(step, donate_argnums=0, out_shardings=results)


def windows(tokens: np.ndarray, starts: np.ndarray, context: int, mesh: Mesh) -> jax.Array:
    """Positions past the end hold -1."""
    places = starts[:, None] + np.arange(context + 1)
    return _put(np.where(places < len(tokens), tokens.take(places, mode="clip"), -1), by_rows(mesh))


def scorer(config: Config, mesh: Mesh, batch_size: int) -> Callable[[Any, np.ndarray], float]:
    """From parameters and tokens to the nats of all those tokens, in windows that do not overlap."""
    graph, context = outline(config)[0], config.context

    @functools.partial(jax.jit, out_shardings=NamedSharding(mesh, PartitionSpec()))
    def nats(params: Any, windows: jax.Array) -> jax.Array:
        tokens = jnp.maximum(windows, 0)
        logits = nnx.merge(graph, params)(tokens[:, :-1], by_rows(mesh))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).sum(where=windows[:, 1:] >= 0)

    def score(params: Any, tokens: np.ndarray) -> float:
        text, starts = np.insert(tokens, 0, config.bos_id), context * np.arange(batch_size)
        firsts = range(0, len(tokens), context * batch_size)
        return sum(float(nats(params, windows(text, first + starts, context, mesh))) for first in firsts)

    return score
