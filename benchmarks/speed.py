"""The time, compile time and memory of an optimizer step, and the time of a whole training step."""

import argparse
import functools
import itertools
import math
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax._optim.band import REFRESH_PERIOD
from bamsprod_optax.training._loop import State, make_step
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES
from benchmarks._machine import RESULTS, describe
from benchmarks._models import as_float, classifier_loss
from benchmarks._timing import milliseconds, record, stepper
from benchmarks.study import training
from benchmarks.study.rivals import ADAM, OURS, RIVALS, clipped, first_settings
from benchmarks.study.tasks import TASKS, Task

TREES = {"4M": (4, 1000, 1000)}


def _step(tx, clip=False):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return jax.tree.map(lambda w: jnp.clip(w, -1, 1), params) if clip else params, state

    return tx.init, step


OPTIMIZERS = {
    OURS: _step(bo.auto_bamsprod(10_000)),
    "the same, bfloat16 momentum": _step(bo.auto_bamsprod(10_000, mu_dtype=jnp.bfloat16)),
    "bamsprod": _step(bo.bamsprod(0.01)),
    "AMSGrad": _step(optax.amsgrad(0.01), clip=True),
    "Adam": _step(optax.adam(0.01)),
}


def optimizer_step(leaves: int, *shape: int) -> dict:
    def tree(seed: int) -> dict:
        values = np.random.RandomState(seed).uniform(-1, 1, shape).astype(np.float32)
        return {f"layer{index}": {"binary_kernel": jnp.array(values)} for index in range(leaves)}

    grads, size, steppers, results = tree(0), leaves * math.prod(shape), {}, {}
    for name, (init, step) in OPTIMIZERS.items():
        params = tree(1)
        state, start = init(params), time.perf_counter()
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, grads).compile()
        seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
        peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        results[name] = {
            "compile_s": round(seconds, 3),
            "state_bytes": round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / size, 2),
            "peak_bytes": round((peak - memory.alias_size_in_bytes) / size, 2),
        }
        steppers[name] = stepper(compiled, (params, state), grads)
    # Each round holds one refresh of the band.
    times = milliseconds(steppers, REFRESH_PERIOD, rounds=3)
    return {name: results[name] | {"ms": times[name]} for name in results}


def compile_seconds(leaves: int) -> dict:
    params = {f"layer{index}": {"binary_kernel": jax.ShapeDtypeStruct((32, 32), "float32")} for index in range(leaves)}
    seconds = {OURS: [], ADAM: []}
    for name in 3 * list(seconds):
        jax.clear_caches()
        init, step = OPTIMIZERS[name]
        state, start = jax.eval_shape(init, params), time.perf_counter()
        jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
        seconds[name].append(time.perf_counter() - start)
    return {name: {"compile_s": round(statistics.median(times), 3)} for name, times in seconds.items()}


def training_step(name: str) -> dict:
    recipe, random = RECIPES[name], np.random.RandomState(0)
    images = jnp.asarray(random.normal(size=(recipe.batch_size, 28, 28, 1)), jnp.float32)
    labels = jnp.asarray(random.randint(10, size=recipe.batch_size))
    model, steppers = recipe.build((28, 28, 1), 10, nnx.Rngs(0)), {}
    for label, variant, tx in (
        ("binary, bamsprod", nnx.clone(model), bo.bamsprod(0.01)),
        ("binary, auto_bamsprod", nnx.clone(model), bo.auto_bamsprod(10_000)),
        ("binary, Adam", nnx.clone(model), clipped(optax.adam(0.01))),
        ("float, Adam", as_float(model), optax.adam(1e-3)),
    ):
        graph, params, stats = nnx.split(variant, nnx.Param, ...)
        state = jax.tree.map(jnp.copy, State(params, stats, tx.init(params)))
        steppers[label] = stepper(make_step(functools.partial(classifier_loss, graph), tx), (state,), images, labels)
    return milliseconds(steppers, 2, rounds=10)  # Short turns, since a shared CPU's speed drifts within seconds.


def study_step(task: Task) -> dict:
    """The steps take new batches in turn. On one batch the gradients would vanish."""
    steppers = {}
    for name in (ADAM, OURS):
        init, step = training.one_run(task, RIVALS[name].build)
        step, params = jax.jit(step, donate_argnums=(0, 1)), jax.tree.map(jnp.array, training.fresh_params(task))
        options = jax.tree.map(jnp.float32, first_settings(name, "", params)), jnp.int32(10_000)
        rows = training.batch_rows(task, 100, seed=0)
        batches = itertools.cycle(jax.device_put([[part[each] for part in task.data()[0]] for each in rows]))

        def on_next_batch(params, state, step=step, options=options, batches=batches):
            return step(params, state, *options, np.int32(0), *next(batches))

        steppers[name] = stepper(on_next_batch, (params, jax.jit(init)(params, *options)))
    return milliseconds(steppers, 10, rounds=12)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "speed.json")
    parser.add_argument("--no-study", action="store_true", help="leave out the study's tasks, which need its data")
    args = parser.parse_args()
    jax.jit(lambda x: x + 1)(0)  # The first compilation also starts the compiler.
    cases = {} if args.no_study else {"study": lambda: {name: study_step(task) for name, task in TASKS.items()}}
    cases |= {name: functools.partial(optimizer_step, *tree) for name, tree in TREES.items()}
    if jax.default_backend() != "cpu":  # There, `benchmarks.training_step` times it.
        cases["mlp"] = functools.partial(training_step, "mlp")
    cases["500 leaves"] = functools.partial(compile_seconds, 500)
    record(args.results, describe(), cases)
