"""The cross-entropy that the classifiers and the language models share."""

import jax
import jax.numpy as jnp


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """`optax.softmax_cross_entropy_with_integer_labels`, without its gather and scatter, which are slow on a TPU."""
    is_label = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)
