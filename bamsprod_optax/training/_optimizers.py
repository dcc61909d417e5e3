"""The optimizers that `--optimizer` names."""

import functools
from typing import Any

import jax
import optax

import bamsprod_optax as bo
from bamsprod_optax._runs.settings import Settings

NAMES = "auto_bamsprod", "bamsprod", "adam", "amsgrad", "bop"
_RATE, _ADAPTIVITY_RATE = 1e-2, 1e-3


def make_optimizer(settings: Settings, stacked: Any = None) -> optax.GradientTransformation:
    """Those that take a learning rate share one schedule, and keep their latent weights in [-1, 1]."""
    name, steps = settings.optimizer, settings.steps
    if name in ("auto_bamsprod", "auto_muon"):  # Runs before version 5 began with the second.
        return getattr(bo, name)(steps, rate_factor=settings.rate_factor, stacked=stacked)
    default = _ADAPTIVITY_RATE if name == "bop" else _RATE
    rate = default if settings.learning_rate is None else settings.learning_rate
    if settings.language:
        rates = rate, _RATE if name == "bop" else rate
        binary, real = (optax.warmup_cosine_decay_schedule(0, peak, steps // 20, steps) for peak in rates)
    else:
        binary, real = (optax.cosine_decay_schedule(peak, steps) for peak in (rate, _RATE))
    if name == "bamsprod":
        return bo.bamsprod(binary, real_learning_rate=real, stacked=stacked)
    if name == "bop":
        return bo.bop(real, adaptivity_rate=binary)
    rule, label = getattr(optax, name), functools.partial(jax.tree.map, lambda flag: "binary" if flag else "real")
    rules = optax.partition({"binary": rule(binary), "real": rule(real)}, lambda params: label(bo.binary_mask(params)))
    return optax.chain(rules, bo.project_latent_weights())
