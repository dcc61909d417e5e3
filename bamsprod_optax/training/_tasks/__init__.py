"""What the training loop can train. Each task supplies its batches, loss, scores and commands."""
