"""The trainer's optimizers: those that `--optimizer` names, and that of a model with learned scales."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import bamsprod_optax as bo
from bamsprod_optax._runs.settings import Settings

NAMES = "auto_bamsprod", "bamsprod", "adam", "amsgrad", "bop"
_RATE, _ADAPTIVITY_RATE = 1e-2, 1e-3
# For learned scales. The latent weights' rate is this over the root of the steps, so that noise changes as few levels
# in a long run as in a short one.
_LATENT_DISTANCE, _SCALE_RATE = 0.16, 0.003


def adam_for_learned_scales(steps: int, latent_rate: float, scale_rate: float) -> optax.GradientTransformation:
    """Adam for a language model with learned scales, whose latent weights are in [-1, 1].

    Scales and norms change by `scale_rate` times their own size. The embeddings and the head stay fixed.
    """
    warm_up = steps // 20 + 1

    def adam(rate: float) -> optax.GradientTransformation:
        return optax.adam(
            lambda step: rate * jnp.minimum((step + 1) / warm_up, 1) * (1 - step / steps), b2=0.99, eps=1e-12
        )

    clip = optax.stateless_with_tree_map(lambda update, latent: jnp.clip(latent + update, -1, 1) - latent)
    rules = {
        "binary_kernel": optax.chain(adam(latent_rate), clip),
        "log_scale": adam(scale_rate),
        "scale": optax.chain(adam(scale_rate), optax.stateless_with_tree_map(lambda update, norm: update * abs(norm))),
        "fixed": optax.set_to_zero(),
    }

    def label(path: Any, _: Any) -> str:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        return next((name for name in names if name in rules), "fixed")

    return optax.partition(rules, functools.partial(jax.tree.map_with_path, label))


def make_optimizer(settings: Settings, stacked: Any = None) -> optax.GradientTransformation:
    """Those that take a learning rate share one schedule, and keep their latent weights in [-1, 1]."""
    name, steps = settings.optimizer, settings.steps
    if name == "auto_bamsprod":
        return bo.auto_bamsprod(steps, rate_factor=settings.rate_factor, stacked=stacked)
    if name == "auto_adam":
        factor = settings.rate_factor
        return adam_for_learned_scales(steps, factor * _LATENT_DISTANCE / steps**0.5, factor * _SCALE_RATE)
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
