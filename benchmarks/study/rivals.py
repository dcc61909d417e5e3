"""The optimizers under study, and what is tuned in each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax import contrib

import bamsprod_optax as bo

Settings = dict[str, float]
Transformation = optax.GradientTransformation

_RATES = tuple(0.01 * 2.0**power for power in range(-9, 8))
LADDERS = {
    "rate": _RATES,  # of the binary kernels
    "real_rate": _RATES,  # of the full-precision parameters
    "b1": (0.3, 0.5, 0.7, 0.8, 0.9, 0.95),
    "b2": (0.9, 0.95, 0.99, 0.999),
    "decay": (0.0, 0.03, 0.1, 0.3, 1.0),  # of the binary kernels
    "warm_up": (0.0, 0.05, 0.15, 0.3, 0.5),  # as a fraction of the run
    "embedding_rate": _RATES,
}
START = dict(rate=0.01, real_rate=0.02, b1=0.8, b2=0.99, decay=0.0, warm_up=0.15, embedding_rate=0.02)
# Where a search of up to 23 trials with `b2` at 0.999 ended. Adam's search goes on from there.
_ADAM_STARTS = {
    "MLP": dict(real_rate=0.08),
    "conv": dict(rate=0.02, real_rate=0.04, b1=0.9),
    "1-bit LM": dict(rate=0.005, real_rate=0.04, warm_up=0.0, embedding_rate=0.08),
    "ternary LM": dict(real_rate=0.04, b1=0.5, decay=0.03, embedding_rate=0.08),
    "mixer": dict(rate=0.005, real_rate=0.04),
    "GRU": dict(rate=0.16, real_rate=0.04, b1=0.5, warm_up=0.05, embedding_rate=0.08),
    "text classifier": dict(real_rate=0.01, b1=0.9),
    "autoencoder": dict(real_rate=0.08, b1=0.9),
    "TCN": dict(rate=0.02),
    "ViT": dict(rate=0.0025, real_rate=0.005, b1=0.9),
    "fine-tuning": dict(rate=0.000625, real_rate=0.01, embedding_rate=0.0025),
}
# The usual rates for fine-tuning are lower.
_ADAM_STARTS |= dict.fromkeys(
    ("adaptation", "BERT", "masked words", "next verse"), dict(rate=0.00125, real_rate=0.0025, embedding_rate=0.0025)
)
HIGHEST_RATE = 0.02  # of the optimizers that the finder wraps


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


def _adam(steps: int, stacked: Any, b1: float, b2: float, decay: float, warm_up: float, **rates: float):
    parts = {
        name: optax.adamw(cosine(rate, warm_up, steps), b1, b2, weight_decay=decay if name == "rate" else 0.0)
        for name, rate in rates.items()
    }
    return clipped(optax.partition(parts, leaf_kinds))


def _muon(steps: int, stacked: Any, b1: float, b2: float, decay: float, warm_up: float, rate: float, **rates: float):
    def axes(kernel: jax.Array) -> contrib.MuonDimensionNumbers:
        return contrib.MuonDimensionNumbers((0, 1, 2) if kernel.ndim == 4 else kernel.ndim - 2, kernel.ndim - 1)

    options = dict(consistent_rms=0.2, muon_weight_dimension_numbers=functools.partial(jax.tree.map, axes))
    binary = contrib.muon(cosine(rate, warm_up, steps), beta=b1, weight_decay=decay, **options)
    real = {name: optax.adam(cosine(each, warm_up, steps), b1, b2) for name, each in rates.items()}
    return clipped(optax.partition(real | {"rate": binary}, leaf_kinds))


def _bamsprod(steps: int, stacked: Any, b1: float, b2: float, decay: float, warm_up: float, **rates: float):
    binary, real = (cosine(rates[name], warm_up, steps) for name in ("rate", "real_rate"))
    options = dict(real_learning_rate=real, weight_decay=decay, mask=bo.binary_mask, stacked=stacked)
    return bo.bamsprod(binary, b1, b2, **options)


def _found(optimizer: Callable[[Any], Transformation]) -> Callable[..., Transformation]:
    """An optimizer inside the finder, as docs/optax.md shows it."""
    return lambda steps, stacked: optax.chain(
        bo.find_learning_rate(optimizer(stacked), stacked=stacked),
        optax.scale_by_schedule(cosine(1.0, 0.0, steps)),
        bo.project_latent_weights(),
    )


class Rival(NamedTuple):
    build: Callable[..., Transformation]  # of the steps, the task's `stacked` and the settings
    rounds: tuple[int, ...] = (0, 0)  # of its search at the short budget, and at the long one if it runs that
    tunes: tuple[str, ...] = ()
    result: Callable[[optax.OptState, optax.Params], optax.Params] = lambda state, params: params
    tasks: tuple[str, ...] | None = None  # if not all


PRETRAINER = Rival(lambda steps, _: optax.adamw(cosine(0.005, 0.05, steps), weight_decay=0.1))
OURS, ADAM, ANYTIME = "auto_bamsprod", "Adam", "no total_steps"
RATE_FREE, WRAPPED = ("Prodigy", "Mechanic"), ("Adam in the finder", "bamsprod in the finder")
_SOME = "MLP", "1-bit LM", "ternary LM", "mixer", "GRU"
_WRAPPED_ON = "MLP", "1-bit LM", "ViT", "fine-tuning", "adaptation"
RIVALS = {
    ADAM: Rival(_adam, (5, 2), tuple(LADDERS)),
    OURS: Rival(lambda steps, stacked: bo.auto_bamsprod(steps, stacked=stacked)),
    "Prodigy": Rival(lambda steps, _: clipped(contrib.prodigy(cosine(1.0, 0.05, steps)))),
    "Mechanic": Rival(lambda steps, _: clipped(contrib.mechanize(optax.adam(cosine(1.0, 0.05, steps))))),
    ANYTIME: Rival(lambda _, stacked: bo.auto_bamsprod(stacked=stacked), (0,), result=bo.averaged_params),
    WRAPPED[0]: Rival(_found(lambda _: optax.adam(HIGHEST_RATE)), (0,), tasks=_WRAPPED_ON),
    WRAPPED[1]: Rival(_found(lambda stacked: bo.bamsprod(HIGHEST_RATE, stacked=stacked)), (0,), tasks=_WRAPPED_ON),
    "Muon": Rival(_muon, (5,), tuple(LADDERS), tasks=_SOME),
    "bamsprod": Rival(_bamsprod, (5,), tuple(LADDERS)[:-1], tasks=_SOME),
}


def first_settings(optimizer: str, task: str, params: optax.Params) -> Settings:
    """Where a search begins. Every tuned optimizer starts from Adam's settings, but Muon's step is shorter."""
    start, kinds = START | _ADAM_STARTS.get(task, {}), jax.tree.leaves(leaf_kinds(params))
    start |= {"rate": 0.04} if optimizer == "Muon" else {}
    return {name: start[name] for name in RIVALS[optimizer].tunes if name != "embedding_rate" or name in kinds}
