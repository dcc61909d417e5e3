"""Writes a model as C. `kernels/` holds the C that every model shares, and the modules here write the rest."""
