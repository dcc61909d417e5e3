"""What binary layers compute, and one view of an NNX or a Linen model. It imports no Flax."""
