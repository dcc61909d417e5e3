"""Bop and its second-order form: optimizers that only flip signs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers, masks
from bamsprod_optax._optim.moments import average, bounded, sharded_alike, unzip, value_at, zero_moments
from bamsprod_optax._optim.projection import is_outside_window
from bamsprod_optax._optim.rounding import with_dithering

SMALL = 2.0**-23  # next to nothing, but not 0 in half precision


class BopState(NamedTuple):
    """The state of `bop` and `bop2`: Bop's averages on binary leaves, Adam's on real ones."""

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    binary: jax.Array  # one entry per leaf


def _bop_with_adam(
    learning_rate: optax.ScalarOrSchedule,
    adaptivity_rate: optax.ScalarOrSchedule,
    threshold: optax.ScalarOrSchedule,
    variance_rate: float | None,
    b1: float,
    b2: float,
    eps: float,
    binary: masks.Mask,
) -> optax.GradientTransformationExtraArgs:
    _checks.in_range("learning_rate", learning_rate, 0)
    _checks.in_range("adaptivity_rate", adaptivity_rate, 0, 1)
    _checks.in_range("threshold", threshold, 0)
    _checks.in_range("b1", b1, 0, 1)
    _checks.in_range("b2", b2, 0, 1)
    _checks.in_range("eps", eps, 0, open_low=True)

    def init(params: optax.Params) -> BopState:
        flags = masks.binary_flags(params, binary)
        masks.warn_if_none(params, flags)
        masks.warn_if_mangled(flags, binary, injected=isinstance(eps, jax.Array))
        moments = zero_moments(params), zero_moments(params)
        return BopState(jnp.zeros((), jnp.int32), *moments, jnp.array(flags or [False]))

    def update(
        updates: optax.Updates, state: BopState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, BopState]:
        _checks.needs_params(params, "bop")
        count = jnp.asarray(optax.safe_increment(state.count))

        def now(hyperparameter: optax.ScalarOrSchedule, like: jax.Array) -> jax.Array:
            return jnp.asarray(value_at(hyperparameter, state.count), like.dtype)

        def flip(g: jax.Array, m: jax.Array, v: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
            signal = m = m + now(adaptivity_rate, m) * (g - m)
            if variance_rate is not None:
                v = v + now(variance_rate, v) * (g * g - v)
                signal = m / (jnp.sqrt(v) + now(eps, v))
            # Magnitudes are kept, since a scaled, ternary or real kernel reads them. -0 would count as +1.
            target = jnp.where(w == 0, -SMALL, -w).astype(w.dtype)
            target = jnp.where(jnp.where(w >= 0, signal, -signal) > now(threshold, m), target, w)
            is_training = layers.over_shards(jax.lax.pmax, jnp.abs(g).max(initial=0)) > 0
            target = jnp.where(is_outside_window(w, m) & is_training, jnp.sign(w), target)
            return jnp.where(jnp.isnan(signal), signal, target - w), m, v

        def adam(g: jax.Array, m: jax.Array, v: jax.Array, _: jax.Array) -> tuple[jax.Array, ...]:
            m, v = average(m, g, b1), average(v, g * g, b2)
            m_hat, v_hat = (x / (1 - now(decay, x) ** count.astype(x.dtype)) for x, decay in ((m, b1), (v, b2)))
            return -now(learning_rate, m) * m_hat / (jnp.sqrt(v_hat) + now(eps, v)), m, v

        def step(g: jax.Array, m: jax.Array, v: jax.Array, w: jax.Array, flag: bool) -> tuple[jax.Array, ...]:
            g, weights = sharded_alike(bounded(jnp.asarray(g, m.dtype)) + jnp.zeros_like(m), jnp.asarray(w, m.dtype))
            change, m, v = (flip if flag else adam)(g, m, v, weights)
            return change.astype(jnp.result_type(w)), m, v

        results = jax.tree.map(step, updates, state.mu, state.nu, params, masks.binary_mask(params, binary))
        updates, mu, nu = unzip(params, results)
        return updates, BopState(count, mu, nu, state.binary)

    return with_dithering(optax.GradientTransformationExtraArgs(init, update))


def bop(
    learning_rate: optax.ScalarOrSchedule,
    adaptivity_rate: optax.ScalarOrSchedule = 1e-4,
    threshold: optax.ScalarOrSchedule = 1e-8,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    binary: masks.Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Bop (Helwegen et al., arXiv:1906.02107) on the binary leaves, and Adam on the rest.

    With `m += adaptivity_rate * (g - m)`, a weight flips where `sign(w) * m > threshold`.
    It keeps its magnitude, so the zeros of a ternary kernel stay zeros.

    Args:
        learning_rate: Adam's rate, for the full-precision parameters alone.
        adaptivity_rate: Larq's `gamma`, or a schedule.
        threshold: The average gradient that a flip needs, or a schedule.
        b1: Adam's first decay.
        b2: Adam's second decay.
        eps: Added to Adam's denominator.
        binary: Which leaves are binary; see `binary_mask`.

    Examples:
        >>> params = {"binary_kernel": jnp.array([1.0, 1.0])}
        >>> tx = bop(1e-3)
        >>> updates, _ = tx.update({"binary_kernel": jnp.array([0.5, -0.5])}, tx.init(params), params)
        >>> print(optax.apply_updates(params, updates)["binary_kernel"])
        [-1.  1.]
    """
    return _bop_with_adam(learning_rate, adaptivity_rate, threshold, None, b1, b2, eps, binary)


def bop2(
    learning_rate: optax.ScalarOrSchedule,
    adaptivity_rate: optax.ScalarOrSchedule = 1e-6,
    threshold: optax.ScalarOrSchedule = 1e-6,
    variance_rate: float = 1e-2,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    binary: masks.Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Second-order Bop ("A Bop and Beyond", its biased form) on the binary leaves, and Adam on the rest.

    As `bop`, but with `v += variance_rate * (g**2 - v)`, a weight flips where
    `sign(w) * m / (sqrt(v) + eps) > threshold`. So the threshold does not depend on the loss's scale.

    Args:
        learning_rate: Adam's rate, for the full-precision parameters alone.
        adaptivity_rate: The paper's `gamma`, or a schedule.
        threshold: The normalised average gradient that a flip needs, or a schedule.
        variance_rate: The paper's `sigma`.
        b1: Adam's first decay.
        b2: Adam's second decay.
        eps: Added to both denominators.
        binary: Which leaves are binary; see `binary_mask`.

    Examples:
        >>> params = {"binary_kernel": jnp.array([1.0, 1.0])}
        >>> tx = bop2(1e-3)
        >>> updates, _ = tx.update({"binary_kernel": jnp.array([1e-4, -1e-4])}, tx.init(params), params)
        >>> print(optax.apply_updates(params, updates)["binary_kernel"])
        [-1.  1.]
    """
    _checks.in_range("variance_rate", variance_rate, 0, 1, open_low=True)
    return _bop_with_adam(learning_rate, adaptivity_rate, threshold, variance_rate, b1, b2, eps, binary)
