"""Inference: the runner, its graphs and the decoding loop."""
