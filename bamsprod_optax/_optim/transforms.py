"""BAMSProd's direction: the band on the running maximum, with the state that checkpoints hold."""

import functools
from typing import Any, NamedTuple

import jax
import optax
from jax.typing import DTypeLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers, masks
from bamsprod_optax._optim.band import BAND_RATE, MIN_LEARNING_RATE, Band, WithBandState, band_edges, with_band
from bamsprod_optax._optim.moments import EPS
from bamsprod_optax._optim.running_max import ScaleByRunningMaxState, scale_by_running_max


class ScaleByBAMSProdState(NamedTuple):
    """The state of `scale_by_bamsprod`: a `ScaleByRunningMaxState` and the band. Checkpoints hold these fields."""

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    nu_max: optax.Updates
    mu_correction: jax.Array
    nu_correction: jax.Array
    band: Band

    def nested(self) -> WithBandState:
        """The same arrays, nested as `with_band` holds them."""
        return WithBandState(ScaleByRunningMaxState(*self[:-1]), None, self.band)


def scale_by_bamsprod(
    b1: optax.ScalarOrSchedule = 0.9,
    b2: float = 0.999,
    eps: float = EPS,
    *,
    learning_rate: optax.ScalarOrSchedule,
    band_rate: optax.ScalarOrSchedule = BAND_RATE,
    min_learning_rate: float = MIN_LEARNING_RATE,
    mu_dtype: DTypeLike | None = None,
    binary: masks.Mask = None,
    stacked: layers.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Rescales gradients as AMSGrad does, with each binary leaf's second moment clipped into a band.

    It is `with_band(scale_by_running_max(b1, b2, eps), learning_rate)`.

    Args:
        b1: Decay of the first moment, or a schedule.
        b2: Decay of the second moment.
        eps: Added to the denominator.
        learning_rate: The rate that a later transformation applies. It sets how fast the band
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
    _checks.in_range("min_learning_rate", min_learning_rate, 0, open_low=True)
    banded = with_band(
        scale_by_running_max(b1, b2, eps, mu_dtype=mu_dtype),
        learning_rate,
        band_rate=band_rate,
        edges=functools.partial(band_edges, min_learning_rate=min_learning_rate),
        eps=eps,
        binary=binary,
        stacked=stacked,
    )

    def flattened(state: Any) -> ScaleByBAMSProdState:
        return ScaleByBAMSProdState._make((*state.direction, state.band))

    def update(
        updates: optax.Updates, state: ScaleByBAMSProdState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByBAMSProdState]:
        _checks.needs_params(params, "scale_by_bamsprod")
        updates, inner = banded.update(updates, state.nested(), params)
        return updates, flattened(inner)

    return optax.GradientTransformationExtraArgs(lambda params: flattened(banded.init(params)), update)
