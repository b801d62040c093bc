"""The activations of feed-forward blocks."""
