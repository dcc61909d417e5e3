"""Reads data as people keep it: one module per format, and `load.py` to choose among them."""
