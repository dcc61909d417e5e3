"""BAMSProd's banded step."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks, stacks
from bamsprod_optax._optim.band import Band, advance, open_band
from bamsprod_optax._optim.moments import average, clip, sharded_alike, value_at, zero_moments
from bamsprod_optax._optim.projection import stranded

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


@functools.partial(jax.jit, static_argnames="stack")  # Equal leaves are traced once.
def _direction(
    m: jax.Array,
    peak: jax.Array,
    w: jax.Array,
    m_factor: jax.Array,
    v_factor: jax.Array,
    eps: jax.Array,
    bands: tuple[jax.Array, ...] | None,
    stack: stacks.Shape,
) -> jax.Array:
    m = m.astype(peak.dtype)
    m_hat, v_hat = m * m_factor.astype(m.dtype), peak * v_factor.astype(m.dtype)
    if bands is not None:
        level, lower, upper = stacks.entries(bands[:-1], bands[-1], stack, m)
        # The edges can be stale, and a burst of gradient must not outrun the learning rate.
        v_hat = clip(v_hat, lower, jnp.where(upper > m_hat * m_hat, upper, m_hat * m_hat))
    least = jnp.finfo(m.dtype).tiny ** 0.5  # `eps` may be 0.
    # Corrected last, since `m_hat` can overflow.
    step = m / (jnp.sqrt(v_hat) + jnp.maximum(jnp.asarray(eps, m.dtype), least)) * m_factor.astype(m.dtype)
    if bands is not None:
        step, w = sharded_alike(step, w)
        step = jnp.where(stranded(w, peak) & (level > 0), jnp.sign(w).astype(m.dtype), step)
    return step.astype(jnp.result_type(w))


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
    stacked: stacks.Stacked = None,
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
        stacked: How many leading axes of a kernel count layers; see `bamsprod`.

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
            band=open_band(flags, stacks.stack_shapes(params, stacked, flags)),
        )

    def update(
        updates: optax.Updates, state: ScaleByBAMSProdState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByBAMSProdState]:
        _checks.needs_params(params, "scale_by_bamsprod")
        flags = masks.binary_flags(params, binary)
        shapes = stacks.stack_shapes(params, stacked, flags)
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
                shapes,
                count=state.count,
                correction=nu_correction,
                learning_rate=jnp.asarray(value_at(learning_rate, state.count), float),
                band_rate=jnp.asarray(value_at(band_rate, state.count), float),
                min_learning_rate=jnp.asarray(min_learning_rate, float),
            )

        moments, structure = jax.tree.flatten(mu)
        scalars, starts = (1 / mu_correction, 1 / nu_correction, eps), stacks.offsets(shapes)
        edges = band.level, band.lower, band.upper
        steps = [
            _direction(m, peak, w, *scalars, (*edges, np.int32(start)) if flag else None, shape)
            for m, peak, w, start, flag, shape in zip(moments, peaks, weights, starts, flags, shapes, strict=False)
        ]
        count = jnp.asarray(optax.safe_increment(state.count))
        state = ScaleByBAMSProdState(count, mu, nu, nu_max, mu_correction, nu_correction, band)
        return jax.tree.unflatten(structure, steps), state

    return optax.GradientTransformationExtraArgs(init, update)
