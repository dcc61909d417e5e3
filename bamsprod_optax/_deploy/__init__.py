"""Frozen models, their file and the exporters."""
