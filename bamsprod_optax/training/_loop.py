"""The training loop. It owns the devices, resuming, the log and the checkpoints. A task supplies the rest."""

import concurrent.futures
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from tqdm.auto import tqdm

import bamsprod_optax as bo
from bamsprod_optax._runs import checkpoints
from bamsprod_optax._runs import folder as run_folder
from bamsprod_optax._runs.checkpoints import Checkpoint
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training import _batches, _devices, _estimate
from bamsprod_optax.training._optimizers import make_optimizer

REPORTS = 20  # times per run that it validates and logs
CHECKPOINT_SECONDS = 60
_MOST_TIME_SAVING = 1 / 20
_FINDER_VERSION = 8  # A run that began before it may hold the state of an earlier rule.
_MOST_STEPS_AT_ONCE, _MOST_BATCH_BYTES = 32, 2**27  # in one dispatch, on one device


class State(NamedTuple):
    params: Any
    stats: Any  # every variable that is not a parameter
    opt_state: Any


class Best(NamedTuple):
    """The model with the least validation loss so far."""

    params: Any
    stats: Any
    loss: Any
    step: Any


class Task(_batches.Examples, Protocol):
    """What the loop trains. `variables` is a pair of parameters and other variables."""

    shapes: tuple[Any, Any]  # of the variables
    stacked: Any  # as the optimizers take it
    teacher: Any  # arrays that the loss reads
    is_large: bool  # Its matrices are split over the devices, and no memory is spent on tracking flips.
    keeps_best: bool  # The result is the model with the least `validation_loss`, not the last.

    def initial(self, shardings: tuple[Any, Any]) -> tuple[Any, Any]:
        """The variables before the first step, placed so."""

    def loss(self, params: Any, stats: Any, batch: Any, step: jax.Array, teacher: Any) -> tuple[jax.Array, Any]:
        """The mean loss, and the new `stats`."""

    def finish(self, params: Any, stats: Any) -> Any:
        """The `stats` to keep after the last step."""

    def validate(self, params: Any, stats: Any, step: int) -> dict[str, float]:
        """Scores on the validation data, after so many steps."""

    def texts(self, params: Any, stats: Any) -> dict[str, str]:
        """The files that a checkpoint holds beside its arrays."""


def make_step(loss: Callable, tx: optax.GradientTransformation, shapes: State | None = None) -> Any:
    """A jitted function from the state and the loss's other arguments to the new state and the loss."""

    def step(state: State, *arguments: Any) -> tuple[State, jax.Array]:
        value, backward, stats = jax.vjp(
            lambda params: loss(params, state.stats, *arguments), state.params, has_aux=True
        )
        # Given a constant 1, XLA works out the loss's gradient while it compiles, which for a huge batch takes minutes.
        (grads,) = backward(jax.lax.optimization_barrier(jnp.ones_like(value)))
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        return State(optax.apply_updates(state.params, updates), stats, opt_state), value

    return jax.jit(step, donate_argnums=0, out_shardings=(shapes and _devices.shardings_of(shapes), None))


def make_steps(task: Task, tx: optax.GradientTransformation, shapes: State) -> Any:
    """A jitted function that takes a step for each of a stack of batches, and returns the state and the losses."""
    step = make_step(task.loss, tx, shapes)

    def steps(state: State, batches: Any, numbers: jax.Array, teacher: Any) -> tuple[State, jax.Array]:
        if len(numbers) == 1:  # On a CPU, a float convolution's gradient is over ten times slower inside a loop.
            state, loss = step(state, jax.tree.map(lambda x: x[0], batches), numbers[0], teacher)
            return state, loss[None]
        # The count is static, because a GPU asks the host after each turn of a loop whose count is not.
        return jax.lax.scan(lambda state, inputs: step(state, *inputs, teacher), state, (batches, numbers))

    return jax.jit(steps, donate_argnums=0, out_shardings=(_devices.shardings_of(shapes), None))


def state_shapes(task: Task, tx: optax.GradientTransformation, mesh: Any) -> State:
    return _devices.with_shardings(State(*task.shapes, jax.eval_shape(tx.init, task.shapes[0])), mesh, task.is_large)


def best_shapes(params: Any, stats: Any) -> Best:
    """The shapes of a checkpoint's `best`, on the devices of `params`."""
    sharding = jax.tree.leaves(params)[0].sharding
    return Best(params, stats, *(jax.ShapeDtypeStruct((), dtype, sharding=sharding) for dtype in ("float32", "int32")))


def _start(task: Task, tx: Any, shapes: State, checkpoint: Checkpoint | None) -> tuple[State, Best | None]:
    """The state from the checkpoint, or else before the first step."""
    *variables, opt_state = _devices.shardings_of(shapes)
    init = jax.jit(tx.init, out_shardings=opt_state)
    if not checkpoint:
        params, stats = task.initial(tuple(variables))
        return State(params, stats, init(params)), None
    best = best_shapes(*shapes[:2]) if checkpoint.has_tree("best") else None
    if checkpoint.settings.version >= _FINDER_VERSION or checkpoint.settings.optimizer != "auto_bamsprod":
        *state, best = checkpoints.restore(checkpoint, **shapes._asdict(), best=best)
        return State(*state), best
    mesh, stored = _devices.mesh_of_all(), checkpoints.stored_shapes(checkpoint, "opt_state")
    trees = shapes._replace(opt_state=_devices.with_shardings(stored, mesh, split=False))._asdict()
    params, stats, stored, best = checkpoints.restore(checkpoint, **trees, best=best)
    return State(params, stats, bo.migrate_state(stored, init(params), stacked=task.stacked)), best


def _steps_at_once(total: int, batch_bytes: int) -> int:
    """How many steps a dispatch takes. It nearly divides the steps between two reports."""
    if not _devices.are_accelerators():  # A CPU gains less than a second compilation costs.
        return 1
    interval, most = max(total // REPORTS, 1), int(np.clip(_MOST_BATCH_BYTES // batch_bytes, 1, _MOST_STEPS_AT_ONCE))
    return interval // -(-interval // most)


def _next_report(done: int, total: int) -> int:
    return -(-(done * REPORTS // total + 1) * total // REPORTS)


def _dispatches(done: int, total: int, at_once: int) -> Iterator[range]:
    """The steps of each dispatch. Those left over before a report go singly, so that only two sizes are compiled."""
    while done < total:
        yield (steps := range(done, done + (at_once if done + at_once <= _next_report(done, total) else 1)))
        done = steps.stop


def _prepare(
    task: Task, tx: Any, shapes: State, settings: Settings, checkpoint: Checkpoint | None
) -> tuple[Callable[[State, range], tuple[State, jax.Array]], int, State, Best | None]:
    """Returns a function that runs a range of steps, the usual length of that range, and the state to start from.

    It compiles from shapes while the state is made or read, and raises if a step does not fit in memory.
    """
    mesh, size, steps = _devices.mesh_of_all(), settings.batch_size, make_steps(task, tx, shapes)
    batch_bytes = _devices.bytes_per_device(_batches.shapes_of(task, mesh, 1, size))
    at_once = _steps_at_once(settings.steps, batch_bytes)
    what, advice = f"A step on {size:,} examples", "Lower --batch-size, or choose a smaller model."
    _devices.check_memory(needed := 3 * at_once * batch_bytes, what, advice)

    def lower(count: int) -> Any:
        numbers = np.zeros(count, np.int32)
        return steps.lower(shapes, _batches.shapes_of(task, mesh, count, size), numbers, task.teacher)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiling, (state, best) = pool.submit(lower(at_once).compile), _start(task, tx, shapes, checkpoint)
    compiled = {at_once: compiling.result()}
    if analysis := compiled[at_once].memory_analysis():
        _devices.check_memory(needed := needed + analysis.temp_size_in_bytes, what, advice)
    gather = _batches.gatherer(task, mesh, needed)

    def run(state: State, numbers: range) -> tuple[State, jax.Array]:
        if len(numbers) not in compiled:
            compiled[len(numbers)] = lower(len(numbers)).compile()
        batches = gather(np.stack([task.positions(step, size) for step in numbers]))
        return compiled[len(numbers)](state, batches, np.array(numbers, np.int32), task.teacher)

    return run, at_once, state, best


def _is_due(deadline: float, steps: range) -> bool:
    """Whether to save after these steps. Several processes follow the first one's clock, and ask only now and then."""
    if jax.process_count() == 1:
        return time.monotonic() >= deadline
    asks = steps.stop // 16 > steps.start // 16
    return asks and bool(multihost_utils.broadcast_one_to_all(np.bool_(time.monotonic() >= deadline)))


def _check_finite(losses: list[Any], step: int) -> None:
    if not all(np.isfinite(values).all() for values in jax.device_get(losses)):
        raise FloatingPointError(f"The loss is not finite at step {step}. Lower --rate-factor or --learning-rate.")


def _result(state: State, best: Best | None, step: int) -> tuple[Any, Any, int]:
    return (best.params, best.stats, int(best.step)) if best else (state.params, state.stats, step)


def _optimizer_and_shapes(task: Task, settings: Settings) -> tuple[optax.GradientTransformation, State]:
    tx = make_optimizer(settings, task.stacked)
    tx = tx if task.is_large else optax.chain(tx, bo.track_flips())
    shapes = state_shapes(task, tx, _devices.mesh_of_all())
    _devices.check_memory(_devices.bytes_per_device(shapes), "The model, with its optimizer,", "Choose a smaller one.")
    return tx, shapes


def estimate(task: Task, settings: Settings, checkpoint: Checkpoint | None, final_scoring: float) -> float:
    """The seconds that `fit` would take, and then as much scoring as `final_scoring` validations."""
    (tx, shapes), first, state = _optimizer_and_shapes(task, settings), checkpoint.step if checkpoint else 0, None

    def train(tick: _estimate.Tick) -> None:
        nonlocal state
        run, at_once, state, _ = _prepare(task, tx, shapes, settings, checkpoint)
        _devices.keep_freed_memory()
        for start in range(first, settings.steps, at_once):
            state = jax.block_until_ready(run(state, range(start, start + at_once))[0])
            tick(at_once)

    def validate(tick: _estimate.Tick) -> None:
        while state:
            task.validate(state.params, state.stats, first)
            tick(1)

    reports = min(REPORTS, settings.steps) * (1 - first / settings.steps)
    seconds = _estimate.seconds_of(train, settings.steps - first, ticks=5)
    return seconds + _estimate.seconds_of(validate, reports + final_scoring, ticks=1)


def fit(task: Task, settings: Settings, folder: Path, checkpoint: Checkpoint | None) -> tuple[Any, Any, int]:
    """Trains up to `settings.steps`, from any `checkpoint`. Returns the variables to keep, and their step."""
    mesh, is_leader, first = _devices.mesh_of_all(), jax.process_index() == 0, checkpoint.step if checkpoint else 0
    tx, shapes = _optimizer_and_shapes(task, settings)
    log = [record for record in run_folder.read_log(folder) if record["step"] <= first] if checkpoint else []
    if first == settings.steps:
        return _result(*_start(task, tx, shapes, checkpoint), first)
    if is_leader:
        checkpoints.check_free_space(folder, shapes)
    run, at_once, state, best = _prepare(task, tx, shapes, settings, checkpoint)
    if is_leader and not checkpoint:
        settings.write(folder)
    _devices.keep_freed_memory()  # Not before the data is read, whose temporary copies must go back to the system.
    measure = jax.jit(lambda params, opt_state: bo.metrics({} if task.is_large else params, opt_state))
    losses, deadline = list[Any](), time.monotonic() + CHECKPOINT_SECONDS
    # tqdm must not drive the steps. A disabled bar calls them from another line, XLA records call stacks in the
    # program, and processes whose programs differ wait for each other forever.
    with tqdm(initial=first, total=settings.steps, disable=not is_leader) as progress:
        for steps in _dispatches(first, settings.steps, at_once):
            (state, new_losses), done = run(state, steps), steps.stop
            # One dispatch in flight hides the host's work. More can stall collectives.
            jax.block_until_ready(losses[-1:])
            losses.append(new_losses)
            progress.update(len(steps))
            if is_last := done == settings.steps:
                state = state._replace(stats=task.finish(*state[:2]))
            if done == _next_report(steps.start, settings.steps):
                _check_finite(losses, done)
                scores, losses = {"loss": np.hstack(jax.device_get(losses)).mean()}, []
                scores |= task.validate(state.params, state.stats, done)
                _check_finite(list(scores.values()), done)
                progress.set_postfix({name: f"{value:.3g}" for name, value in scores.items()})
                log.append(run_folder.log_record(done, scores | jax.device_get(measure(state.params, state.opt_state))))
                if task.keeps_best and (best is None or scores["validation_loss"] <= float(best.loss)):
                    best = Best(state.params, state.stats, np.float32(scores["validation_loss"]), np.int32(done))
                    best = _devices.place(best, mesh)  # A copy, since the next step reuses the state's memory.
                if is_leader:
                    run_folder.write_log(folder, log)
            if is_last or _is_due(deadline, steps):
                _check_finite(losses, done)
                began, earlier, trees = time.monotonic(), checkpoint, state._asdict() | {"best": best}
                checkpoint = checkpoints.save(folder, settings, done, task.texts(*(best or state)[:2]), **trees)
                if earlier and is_leader:
                    checkpoints.remove(earlier)
                deadline = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - began) / _MOST_TIME_SAVING)
    return _result(state, best, settings.steps)
