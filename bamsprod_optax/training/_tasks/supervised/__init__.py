"""Classification and regression, on tables, sensor windows and pictures."""
