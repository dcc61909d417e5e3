"""The loss that trains a binary network on a float one's outputs."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bamsprod_optax import _checks


def distillation_loss(logits: ArrayLike, teacher_logits: ArrayLike, temperature: ArrayLike = 1.0) -> jax.Array:
    """`T**2 * KL(softmax(teacher_logits / T) || softmax(logits / T))` over the last axis (Hinton et al., 2015).

    As in Optax's losses, there is one value per example. No gradient reaches the teacher. It is computed in at least
    float32, and a class whose teacher's logit is `-inf` adds nothing.

    Args:
        logits: The student's.
        teacher_logits: Of the same shape.
        temperature: `T`. Above 1, the teacher's ranking of the unlikely classes counts for more.

    Examples:
        >>> loss = distillation_loss(jnp.zeros((1, 2)), jnp.array([[0.0, -jnp.inf]]))
        >>> print(f"{loss[0]:.4f}")  # log 2
        0.6931
    """
    _checks.in_range("temperature", temperature, 0, open_low=True)
    sides = jnp.asarray(logits), jax.lax.stop_gradient(jnp.asarray(teacher_logits))
    if sides[0].shape != sides[1].shape:
        raise ValueError(
            f"The logits are {sides[0].shape}, but the teacher's {sides[1].shape}. Pass its logits, not labels, "
            "for the same examples and classes."
        )
    dtype = jnp.float64 if jnp.float64 in (sides[0].dtype, sides[1].dtype) else jnp.float32
    temperature = jnp.asarray(temperature, dtype)
    student, teacher = (jax.nn.log_softmax(side.astype(dtype) / temperature) for side in sides)
    return temperature**2 * (jnp.exp(teacher) * jnp.where(teacher == -jnp.inf, 0, teacher - student)).sum(-1)
