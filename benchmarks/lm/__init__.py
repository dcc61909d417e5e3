"""The language models' figures. Their runs are kept in `runs/`, from which they resume."""
