"""The maths of the modules that have variables: ReActNet's activations (arXiv:2003.03488), and the soft start."""

import jax
import jax.numpy as jnp

from bamsprod_optax._quant.encoding import SIGN, Quantizer, encoding_of, factor

INITIAL_SLOPE = 0.25
NO_SCHEDULED_SIGN = "The model has no `ScheduledSign`. Pass one as a layer's `input_quantizer` or `kernel_quantizer`."
NO_SOFT_START = "The model has no `SoftStart`. Pass one as a layer's `kernel_quantizer`."
HARDNESS = "binary_hardness"  # the name of its variable


class SoftStartModule:
    """Marks a Flax module that ends as its `quantizer`."""

    quantizer: Quantizer


def soft_start(w: jax.Array, hardness: jax.Array, quantizer: Quantizer) -> jax.Array:
    if (encoding := encoding_of(quantizer)) is None or hasattr(quantizer, "sow"):
        raise TypeError(
            f"`quantizer` is {quantizer!r}. Pass a function that declares an `Encoding`, as `ste_sign` does."
        )
    hard = quantizer(w)
    soft = w if encoding.scale else w / jnp.maximum(jnp.abs(w).mean(), jnp.finfo(w.dtype).tiny)
    return hard + jax.lax.stop_gradient((1 - jnp.clip(hardness, 0, 1)).astype(hard.dtype) * (soft - hard))


def _per_channel(vector: jax.Array, x: jax.Array) -> jax.Array:
    if vector.shape != x.shape[-1:]:
        raise ValueError(f"The input has {x.shape[-1]} channels, not {len(vector)}. Set `num_features` to match.")
    return jax.lax.broadcast_to_rank(vector, x.ndim)


def rsign(x: jax.Array, threshold: jax.Array, sign: Quantizer) -> jax.Array:
    if encoding_of(sign) != SIGN:
        raise TypeError(f"`sign` is {sign!r}. Pass a declared sign, such as `approx_sign`.")
    return factor(sign, x - _per_channel(threshold, x), axes=()).levels  # It checks a user's declaration.


def rprelu(x: jax.Array, threshold: jax.Array, slope: jax.Array, shift: jax.Array) -> jax.Array:
    x = x - _per_channel(threshold, x)
    return jnp.where(x > 0, x, _per_channel(slope, x) * x) + _per_channel(shift, x)
