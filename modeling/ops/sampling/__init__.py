"""From scores to tokens and log-probabilities."""
