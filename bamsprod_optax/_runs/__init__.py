"""The format of a run's folder, which the trainer writes and `lm.load` also reads."""
