"""The optimizers under study, and what is tuned in each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax import contrib

import bamsprod_optax as bo
from benchmarks.study.tasks import Task

Settings = dict[str, float]
Transformation = optax.GradientTransformation

_RATES = tuple(0.01 * 2.0**power for power in range(-7, 8))
LADDERS = {
    "rate": _RATES,  # of the binary kernels
    "real_rate": _RATES,
    "b1": (0.3, 0.5, 0.7, 0.8, 0.9, 0.95),
    "decay": (0.0, 0.03, 0.1, 0.3, 1.0),  # of the binary kernels
    "warm_up": (0.0, 0.05, 0.15, 0.3, 0.5),  # as a share of the run
}
# Adam's second search, on a model with embeddings. Their rate starts as that of the other real leaves.
EMBEDDING_LADDERS = {"embedding_rate": _RATES, "real_rate": _RATES, "rate": _RATES}
START = dict(rate=0.01, real_rate=0.02, b1=0.8, decay=0.0, warm_up=0.15)


def cosine(peak: float, warm_up: float, steps: int) -> optax.Schedule:
    """Unlike Optax's, it takes a traced warm-up, so that one compiled step serves every trial."""

    def schedule(step: jax.Array) -> jax.Array:
        fallen = jnp.maximum(step / steps - warm_up, 0) / (1 - warm_up)
        return peak * jnp.minimum((step + 1) / (warm_up * steps + 1), 1) * (1 + jnp.cos(jnp.pi * fallen)) / 2

    return schedule


def clipped(tx: Transformation) -> Transformation:
    """BinaryConnect's clip of the latent weights."""

    def clip(updates: optax.Updates, params: optax.Params) -> optax.Updates:
        binary = bo.binary_mask(params)
        return jax.tree.map(lambda u, w, b: jnp.clip(u, -1 - w, 1 - w) if b else u, updates, params, binary)

    return optax.chain(tx, optax.stateless(clip))


def leaf_kinds(params: optax.Params) -> optax.Params:
    """For each leaf, the name of the setting that holds its rate."""
    kinds = {"binary_kernel": "rate", "embedding": "embedding_rate"}
    return jax.tree.map_with_path(lambda path, _: kinds.get(path[-1].key, "real_rate"), params)


def _adam(steps: int, stacked: Any, b1: float, decay: float, warm_up: float, **rates: float):
    rates = {"embedding_rate": rates["real_rate"]} | rates
    parts = {
        name: optax.adamw(cosine(rate, warm_up, steps), b1, weight_decay=decay if name == "rate" else 0.0)
        for name, rate in rates.items()
    }
    return clipped(optax.partition(parts, leaf_kinds))


def _schedule_free(steps: int, stacked: Any):
    """`optax.contrib.schedule_free_adamw` at its defaults, with a warm-up whose length may be traced."""

    def warm_up(step: jax.Array) -> jax.Array:
        return 0.0025 * jnp.minimum(step / (steps // 20), 1)

    return clipped(contrib.schedule_free_adamw(warm_up))


def _muon(steps: int, stacked: Any, rate: float, real_rate: float, b1: float, decay: float, warm_up: float):
    def axes(kernel: jax.Array) -> contrib.MuonDimensionNumbers:
        return contrib.MuonDimensionNumbers((0, 1, 2) if kernel.ndim == 4 else kernel.ndim - 2, kernel.ndim - 1)

    options = dict(consistent_rms=0.2, muon_weight_dimension_numbers=functools.partial(jax.tree.map, axes))
    binary = contrib.muon(cosine(rate, warm_up, steps), beta=b1, weight_decay=decay, **options)
    real = optax.adam(cosine(real_rate, warm_up, steps))
    return clipped(optax.partition({True: binary, False: real}, bo.binary_mask))


def _bamsprod(steps: int, stacked: Any, rate: float, real_rate: float, b1: float, decay: float, warm_up: float):
    options = dict(real_learning_rate=cosine(real_rate, warm_up, steps), weight_decay=decay, mask=bo.binary_mask)
    return bo.bamsprod(cosine(rate, warm_up, steps), b1, stacked=stacked, **options)


def _banded(steps: int, stacked: Any):
    """`auto_bamsprod` with the band on its direction. The band is told 0.02, a typical binary layer's rate."""
    direction = bo.scale_by_running_max(0.8, 0.99, nesterov=True, nu_dtype=jnp.bfloat16)
    return optax.chain(
        bo.normalize_gradients(stacked=stacked),
        bo.with_band(direction, 0.02, stacked=stacked),
        bo.orthogonalize(lambda step: 1 - step / steps, max_burst=1.4, stacked=stacked),
        bo.scale_by_auto_schedule(steps),
        bo.scale_by_layer_rates(binary_rate=0.14, kernel_rate=3.0, vector_rate=0.04, stacked=stacked),
    )


def _ours(**options: Any) -> Callable[..., Transformation]:
    return lambda steps, stacked: bo.auto_bamsprod(steps, stacked=stacked, **options)


SEEDS, FEW_SEEDS = 5, 3


class Rival(NamedTuple):
    build: Callable[..., Transformation]  # of the steps, the task's `stacked` and the settings
    trials: tuple[int, ...] = (0, 0)  # at the short budget, and then at the long one if it runs that
    start: Settings = {}
    result: Callable[[optax.OptState, optax.Params], optax.Params] = lambda state, params: params
    seeds: int = SEEDS
    runs_on: Callable[[Task], bool] = lambda task: True


def _has_two_budgets(task: Task) -> bool:
    return len(task.budgets) > 1


PRETRAINER = Rival(lambda steps, _: optax.adamw(cosine(0.005, 0.05, steps), weight_decay=0.1))
OURS, ADAM, AUTO_MUON = "auto_bamsprod", "Adam", "auto_muon"
ANYTIME, LEAN, BANDED, GENTLE = "no total_steps", "bfloat16 momentum", "with the band", "rate_factor=0.05"
RIVALS = {
    ADAM: Rival(_adam, (14, 8), START),
    OURS: Rival(_ours()),
    AUTO_MUON: Rival(lambda steps, stacked: bo.auto_muon(steps, stacked=stacked)),
    "Muon": Rival(_muon, (9, 3), START | {"rate": 0.04}, runs_on=_has_two_budgets),
    "bamsprod": Rival(_bamsprod, (9, 3), START, runs_on=_has_two_budgets),
    "schedule-free AdamW": Rival(
        _schedule_free,
        result=lambda state, params: contrib.schedule_free_eval_params(state[0], params),
        runs_on=_has_two_budgets,
    ),
    "Prodigy": Rival(lambda steps, _: clipped(contrib.prodigy(cosine(1.0, 0.05, steps))), runs_on=_has_two_budgets),
    GENTLE: Rival(_ours(rate_factor=0.05), runs_on=lambda task: task.pretraining > 0),
    ANYTIME: Rival(
        lambda _, stacked: bo.auto_bamsprod(stacked=stacked), (0,), result=bo.averaged_params, seeds=FEW_SEEDS
    ),
    LEAN: Rival(_ours(mu_dtype=jnp.bfloat16), (0,), seeds=FEW_SEEDS, runs_on=lambda task: task.ablations),
    BANDED: Rival(_banded, (0,), seeds=FEW_SEEDS, runs_on=lambda task: task.ablations),
}
