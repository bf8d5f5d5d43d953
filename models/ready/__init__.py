"""Models that are ready to `fit`, and the training loop that they share."""
