"""A data-parallel training loop for an NNX classifier. It imports only public names, so this file can be copied."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bamsprod_optax import distillation_loss

TEMPERATURE, TEACHERS_SHARE = 2.0, 0.9

Augment = Callable[[jax.Array, jax.Array], jax.Array]  # (key, inputs)
Teacher = Callable[[jax.Array], jax.Array]  # also a pytree, like a `FrozenModel` or a `jax.tree_util.Partial`


class State(NamedTuple):
    params: Any
    stats: Any  # every variable that is not a parameter
    opt_state: Any


def place(tree: Any, *axes: str) -> Any:
    """On every device, or with "batch" split among them. Each process must pass the whole value."""
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "batch"), PartitionSpec(*axes))

    def put(x: Any) -> jax.Array:
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(put(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        return jax.make_array_from_process_local_data(sharding, np.array(x), x.shape)

    return jax.tree.map(put, tree)


def start(model: nnx.Module, tx: optax.GradientTransformation) -> tuple[Any, State]:
    """The model's graph, and the state before the first step."""
    graph, params, stats = nnx.split(model, nnx.Param, ...)  # type: ignore[misc]
    return graph, place(State(params, stats, jax.jit(tx.init)(params)))


def make_step(graph: Any, tx: optax.GradientTransformation) -> Any:
    def loss_of(params: Any, stats: Any, inputs: jax.Array, labels: jax.Array, teacher: Teacher | None) -> Any:
        model = nnx.merge(graph, params, stats, copy=True)
        logits = model(inputs)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        if teacher is not None:
            taught = distillation_loss(logits, teacher(inputs), TEMPERATURE)
            loss = TEACHERS_SHARE * taught + (1 - TEACHERS_SHARE) * loss
        return loss.mean(), nnx.state(model, nnx.Not(nnx.Param))

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(
        params: Any, stats: Any, opt_state: Any, inputs: jax.Array, labels: jax.Array, teacher: Teacher | None = None
    ) -> tuple[Any, ...]:
        (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(params, stats, inputs, labels, teacher)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), stats, opt_state, loss

    return step


def fit(
    graph: Any,
    state: State,
    tx: optax.GradientTransformation,
    batch: Callable[[int], tuple[np.ndarray, np.ndarray]],
    steps: range,
    augment: Augment | None = None,
    teacher: Teacher | None = None,
    seed: int = 0,
) -> Iterator[tuple[State, jax.Array]]:
    """Yields the state and the loss after each step. The next step reuses that state's memory.

    `batch(step)` gives inputs and labels. It and `augment` depend on the step alone, so a run can resume exactly.
    """
    train_step, teacher, earlier = make_step(graph, tx), place(teacher), None

    @jax.jit
    def augmented(step: int, inputs: jax.Array) -> jax.Array:
        return augment(jax.random.fold_in(jax.random.key(seed), step), inputs) if augment else inputs

    for step in steps:
        inputs, labels = place(batch(step), "batch")
        *parts, loss = train_step(*state, augmented(step, inputs) if augment else inputs, labels, teacher)
        jax.block_until_ready(earlier)  # One step in flight hides the host's work. More can stall collectives.
        state, earlier = State(*parts), loss
        yield state, loss
