"""The two parts of BAMSProd: the banded step and the projection."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks
from bamsprod_optax._optim.band import Band, advance, open_band

BAND_RATE = 0.08
MIN_LEARNING_RATE = 1e-3


class ScaleByBAMSProdState(NamedTuple):
    """The state of `scale_by_bamsprod`. Checkpoints hold these fields, so they never change."""

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    nu_max: optax.Updates
    # The moving averages of a constant 1: bias corrections that hold under any schedule.
    mu_correction: jax.Array
    nu_correction: jax.Array
    band: Band


def moment_dtype(leaf: ArrayLike) -> jnp.dtype:
    """At least float32: `eps` and squared gradients underflow in half precision."""
    dtype = jnp.result_type(leaf)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError("Complex parameters are not supported. Give them another optimizer with `optax.partition`.")
    return dtype if dtype == jnp.float64 else jnp.dtype(jnp.float32)


def zero_moments(params: optax.Params, dtype: DTypeLike | None = None) -> optax.Updates:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, dtype or moment_dtype(leaf)), params)


def value_at(hyperparameter: optax.ScalarOrSchedule, count: jax.Array) -> ArrayLike:
    return hyperparameter(count) if callable(hyperparameter) else hyperparameter


def average(old: jax.Array, new: ArrayLike, decay: ArrayLike) -> jax.Array:
    return jnp.asarray(decay, old.dtype) * old + jnp.asarray(1 - decay, old.dtype) * new


@jax.jit
def _clip(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """`jnp.clip`, in fewer CPU instructions: only NaN in `x` passes."""
    x = jnp.where(low > x, low, x)
    return jnp.where(high < x, high, x)


@jax.jit  # Equal leaves are traced once.
def _direction(
    m: jax.Array,
    peak: jax.Array,
    m_factor: jax.Array,
    v_factor: jax.Array,
    eps: jax.Array,
    edges: tuple[jax.Array, ...] | None,
) -> jax.Array:
    m = m.astype(peak.dtype)
    m_hat, v_hat = m * m_factor.astype(m.dtype), peak * v_factor.astype(m.dtype)
    if edges is not None:
        *vectors, index = edges
        lower, upper = (
            jax.lax.dynamic_index_in_dim(vector, index, keepdims=False, allow_negative_indices=False).astype(m.dtype)
            for vector in vectors
        )
        # The edges can be stale, and a burst of gradient must not outrun the learning rate.
        v_hat = _clip(v_hat, lower, jnp.where(upper > m_hat * m_hat, upper, m_hat * m_hat))
    least = jnp.finfo(m.dtype).tiny ** 0.5  # `eps` may be 0.
    return m_hat / (jnp.sqrt(v_hat) + jnp.maximum(jnp.asarray(eps, m.dtype), least))


def scale_by_bamsprod(
    b1: optax.ScalarOrSchedule = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    learning_rate: optax.ScalarOrSchedule = 1e-2,
    band_rate: optax.ScalarOrSchedule = BAND_RATE,
    min_learning_rate: float = MIN_LEARNING_RATE,
    mu_dtype: DTypeLike | None = None,
    binary: masks.Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Rescales gradients as AMSGrad does, with each binary leaf's second moment clipped into a band.

    Args:
        b1: Decay of the first moment, or a schedule.
        b2: Decay of the second moment.
        eps: Added to the denominator.
        learning_rate: The rate that a later link of the chain applies. It sets how fast the band
            closes, and does **not** scale the result.
        band_rate: How fast the band closes, or a schedule. 0 leaves it open.
        min_learning_rate: The band does not slow a typical weight below this rate.
        mu_dtype: The dtype in which the first moment is stored.
        binary: Which leaves are binary; see `binary_mask`.

    Examples:
        >>> tx = optax.chain(
        ...     scale_by_bamsprod(learning_rate=0.1),
        ...     optax.scale_by_learning_rate(0.1),
        ...     project_latent_weights(),
        ... )
        >>> params = {"binary_kernel": jnp.array([0.5, 0.95])}
        >>> updates, _ = tx.update({"binary_kernel": jnp.array([3.0, -3.0])}, tx.init(params), params)
        >>> [f"{w:.3f}" for w in optax.apply_updates(params, updates)["binary_kernel"]]
        ['0.400', '1.000']
    """
    _checks.in_range("b1", b1, 0, 1)
    _checks.in_range("b2", b2, 0, 1)
    _checks.in_range("eps", eps, 0)
    _checks.in_range("learning_rate", learning_rate, 0)
    _checks.in_range("band_rate", band_rate, 0)
    _checks.in_range("min_learning_rate", min_learning_rate, 0, open_low=True)
    if mu_dtype is not None and not jnp.issubdtype(mu_dtype, jnp.floating):
        raise ValueError(f"`mu_dtype` is {mu_dtype}, but must be a float type such as `jnp.bfloat16`.")

    def init(params: optax.Params) -> ScaleByBAMSProdState:
        flags = masks.binary_flags(params, binary)
        masks.warn_if_none(flags)
        masks.warn_if_mangled(flags, binary, injected=isinstance(eps, jax.Array))
        masks.check_latent_dtypes(params, flags)
        return ScaleByBAMSProdState(
            count=jnp.zeros((), jnp.int32),
            mu=zero_moments(params, mu_dtype),
            nu=zero_moments(params),
            nu_max=zero_moments(params),
            mu_correction=jnp.zeros((), float),
            nu_correction=jnp.zeros((), float),
            band=open_band(flags),
        )

    def update(
        updates: optax.Updates, state: ScaleByBAMSProdState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByBAMSProdState]:
        _checks.needs_params(params, "scale_by_bamsprod")
        flags = masks.binary_flags(params, binary)
        decay = value_at(b1, state.count)
        grads = jax.tree.map(lambda g, v: jnp.asarray(g, v.dtype), updates, state.nu)
        # Unlike Optax, the step reads the moment as stored. Reading it unrounded makes XLA copy the old one.
        mu = jax.tree.map(lambda m, g: average(m.astype(g.dtype), g, decay).astype(m.dtype), state.mu, grads)
        nu = jax.tree.map(lambda v, g: average(v, g * g, b2), state.nu, grads)
        nu_max = jax.tree.map(jnp.maximum, state.nu_max, nu)
        mu_correction = average(state.mu_correction, 1, decay)
        nu_correction = average(state.nu_correction, 1, b2)

        weights, peaks = jax.tree.leaves(params), jax.tree.leaves(nu_max)
        band = state.band
        if any(flags):
            band = advance(
                band,
                weights,
                peaks,
                flags,
                count=state.count,
                correction=nu_correction,
                learning_rate=jnp.asarray(value_at(learning_rate, state.count), float),
                band_rate=jnp.asarray(value_at(band_rate, state.count), float),
                min_learning_rate=jnp.asarray(min_learning_rate, float),
            )

        # With constant indices, XLA would compile a separate loop for each of many equal leaves.
        indices = jax.lax.optimization_barrier([np.int32(index) for index in range(len(flags))])
        scalars = 1 / mu_correction, 1 / nu_correction, eps
        moments, structure = jax.tree.flatten(mu)
        steps = [
            _direction(m, peak, *scalars, (band.lower, band.upper, index) if flag else None).astype(jnp.result_type(w))
            for m, peak, w, index, flag in zip(moments, peaks, weights, indices, flags, strict=True)
        ]
        count = jnp.asarray(optax.safe_increment(state.count))
        state = ScaleByBAMSProdState(count, mu, nu, nu_max, mu_correction, nu_correction, band)
        return jax.tree.unflatten(structure, steps), state

    return optax.GradientTransformationExtraArgs(init, update)


def project_latent_weights(binary: masks.Mask = None) -> optax.GradientTransformationExtraArgs:
    """Shortens updates so that binary leaves stay in [-1, 1]. It must come last in a chain.

    Args:
        binary: Which leaves are binary; see `binary_mask`.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), project_latent_weights())
        >>> params = {"binary_kernel": jnp.array(0.5), "bias": jnp.array(0.5)}
        >>> updates, _ = tx.update({"binary_kernel": -2.0, "bias": -2.0}, tx.init(params), params)
        >>> jax.tree.map(float, optax.apply_updates(params, updates))
        {'bias': 2.5, 'binary_kernel': 1.0}
    """

    def init(params: optax.Params) -> optax.EmptyState:
        flags = masks.binary_flags(params, binary)
        masks.warn_if_none(flags)
        masks.check_latent_dtypes(params, flags)
        return optax.EmptyState()

    def project(update: jax.Array, weights: jax.Array, flag: bool) -> jax.Array:
        # Rounding can leave a weight one ulp inside the bound, never outside it.
        return _clip(jnp.asarray(update, jnp.result_type(weights)), -1 - weights, 1 - weights) if flag else update

    def update(
        updates: optax.Updates, state: optax.EmptyState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, optax.EmptyState]:
        _checks.needs_params(params, "project_latent_weights")
        return jax.tree.map(project, updates, params, masks.binary_mask(params, binary)), state

    return optax.GradientTransformationExtraArgs(init, update)
