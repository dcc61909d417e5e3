"""The optimizers and their metrics. They need only JAX and Optax."""
