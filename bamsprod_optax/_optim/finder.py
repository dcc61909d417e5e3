"""Finds a learning rate during training, from D-Adaptation's bound. docs/auto.md has the equations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers, masks
from bamsprod_optax._optim.layers import SAMPLES
from bamsprod_optax._optim.moments import bounded

FIRST_ESTIMATE, LARGEST_GROWTH = 0.012, 1.5  # The second is for one step.
BOOST = 5.5  # The bound is a lower one, and a loose one under noise.
DECAY = 0.995  # of the sums and of the largest norm
FEWEST_CARRIERS = 32  # the effective number of entries in a sample that counts in full
SMALLEST_NORM = 0.25  # of a gradient that counts, over the largest that is remembered
LEAST_BINARY_RATIO = 0.25  # of the binary kernels' factor to the others'


class FindLearningRateState(NamedTuple):
    """The state of `find_learning_rate`."""

    inner_state: optax.OptState
    updates_seen: jax.Array
    estimate: jax.Array  # the factor on the steps of full-precision parameters
    gain: jax.Array  # the sum of `<gradient, origin - weights>`
    largest_norm: jax.Array  # of the gradients, fading with the sums
    step_size: jax.Array  # the mean RMS of each layer's inner steps
    origin: jax.Array  # the first weights, at `SAMPLES` entries of each layer
    gradient_sum: jax.Array  # at the same entries


def binary_factor(estimate: jax.Array) -> jax.Array:
    """The binary kernels' factor. While the estimate is low, as for a pretrained model, signs change more sparingly."""
    return estimate * jnp.maximum(estimate, LEAST_BINARY_RATIO)


def _sample_layer(gradient: jax.Array, weights: jax.Array) -> layers.Results:
    return (), [layers.sample(gradient), layers.sample(weights), jnp.asarray(layers.size(weights) / SAMPLES, float)]


def _weighted(samples: jax.Array, scale: jax.Array) -> jax.Array:
    """Scales each layer's row of sampled gradients, so that sums over the row estimate sums over the layer.

    A few entries, such as one common word of an embedding, must not speak for thousands. If they carry the sample, it
    counts for less.
    """
    squares = jnp.square(samples).sum(1)
    carriers = jnp.where(squares > 0, jnp.square(jnp.abs(samples).sum(1)) / squares, 0)
    trust = jnp.minimum(carriers / FEWEST_CARRIERS, 1) ** 2
    return samples * jnp.maximum(scale * trust, jnp.minimum(scale, 1))[:, None]


def _screen(norm: jax.Array, largest_norm: jax.Array, seen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weight of a gradient of that norm in the sums, and the new largest norm.

    One huge gradient would swamp the sums, so that norm may only double in a step. The first gradient has none before
    it, so it only sets the limit for the second. A gradient that has all but vanished, as on data that is learnt by
    heart, still points one way, but is no reason for longer steps.
    """
    allowed = jnp.where(largest_norm > 0, jnp.minimum(norm, 2 * largest_norm), norm)
    largest_norm = jnp.where(seen <= 2, allowed, jnp.maximum(allowed, largest_norm))
    return jnp.where((seen > 1) & (allowed > SMALLEST_NORM * largest_norm), allowed / norm, 0), largest_norm


def _search(state: FindLearningRateState, gradient: jax.Array, weights: jax.Array) -> FindLearningRateState:
    """The state after one more gradient. The arrays have a row of samples for each layer."""
    seen = jnp.asarray(optax.safe_increment(state.updates_seen))
    origin = jnp.where(seen == 1, weights, state.origin.reshape(weights.shape))
    weight, largest_norm = _screen(jnp.abs(gradient).sum(), DECAY * state.largest_norm, seen)
    gain = DECAY * state.gain + weight * (gradient * (origin - weights)).sum()
    gradient_sum = DECAY * state.gradient_sum.reshape(gradient.shape) + weight * gradient
    cost = (state.step_size * jnp.abs(gradient_sum).sum(1)).sum()
    # Weights travel on while gradients are screened out, so the next that counts can give a far higher bound.
    bound = jnp.where((cost > 0) & (weight > 0), BOOST * gain / cost, 0)
    estimate = jnp.clip(bound, state.estimate, jnp.minimum(LARGEST_GROWTH * state.estimate, 1))
    vectors = state.step_size, origin.ravel(), gradient_sum.ravel()
    return FindLearningRateState(state.inner_state, seen, estimate, gain, largest_norm, *vectors)


def _scale(is_binary: bool, step: jax.Array, factor: jax.Array, binary: jax.Array) -> layers.Results:
    return [(binary if is_binary else factor).astype(step.dtype) * step], [layers.sample(step)]


def find_learning_rate(
    optimizer: optax.GradientTransformation,
    *,
    binary: masks.Mask = None,
    stacked: layers.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Scales an optimizer's steps by a factor of at most 1, which it finds during training.

    The factor starts near 0, and rises while the gradients keep pointing away from the first weights. That is a
    warm-up too. So give `optimizer` a constant rate, the highest that could suit, and chain any schedule after this.
    The bound is that of D-Adaptation (Defazio and Mishchenko, arXiv:2301.07733), estimated from 4 kB a layer.

    Args:
        optimizer: Any transformation from gradients to steps.
        binary: Which leaves are binary; see `binary_mask`. A low factor is up to 4 times lower for them.
        stacked: How many leading axes count layers; see `auto_bamsprod`.

    Examples:
        >>> tx, params = find_learning_rate(optax.adam(100.0)), jnp.zeros(3)
        >>> state = tx.init(params)
        >>> for _ in range(100):
        ...     updates, state = tx.update(params - 50, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round())
        [50. 50. 50.]
    """
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"`optimizer` is {optimizer!r}, but must be a transformation, such as `optax.adam(0.1)`.")
    inner = optax.with_extra_args_support(optimizer)

    def init(params: optax.Params) -> FindLearningRateState:
        stacks = layers.of(params, binary, stacked)[1]
        scalars = jnp.zeros((), jnp.int32), *(jnp.full((), x, float) for x in (FIRST_ESTIMATE, 0, 0))
        return FindLearningRateState(
            inner.init(params), *scalars, *(layers.zeros(stacks, n) for n in (1, SAMPLES, SAMPLES))
        )

    def update(
        updates: optax.Updates, state: FindLearningRateState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, FindLearningRateState]:
        _checks.needs_params(params, "find_learning_rate")
        steps, inner_state = inner.update(updates, state.inner_state, params, **extra)
        (steps, structure), (flags, stacks) = jax.tree.flatten(steps), layers.of(params, binary, stacked)
        layers.check_length(state.step_size, stacks)
        samples = layers.map_layers(_sample_layer, stacks, [jax.tree.leaves(updates), jax.tree.leaves(params)])[1]
        if samples:
            gradient, weights, scale = samples
            state = _search(state, _weighted(bounded(gradient), scale), weights)
            # The search reads only earlier steps, so that no layer's step is stored while it waits for the others.
            factors = state.estimate, binary_factor(state.estimate)
            (steps,), (sampled,) = layers.map_layers(_scale, stacks, [steps], (), factors, list(zip(flags)))
            change = jnp.sqrt(jnp.square(sampled).mean(1)) - state.step_size
            state = state._replace(step_size=state.step_size + change / state.updates_seen.astype(float))
        return jax.tree.unflatten(structure, steps), state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
