"""The `bamsprod` command line. Its modules are private. `_loop.py` stands alone, and is written to be copied."""
