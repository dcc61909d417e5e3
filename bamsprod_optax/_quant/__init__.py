"""Quantizers, their encodings and packed arrays. They need only JAX."""
