"""Language modelling on one text. It needs the `lm` extra."""
