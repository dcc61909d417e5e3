"""The `bamsprod` command. Its modules are private."""
