"""Checks this library on JAX's default device: `python -m bamsprod_optax.check`. It has no public names."""
