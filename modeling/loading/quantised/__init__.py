"""Checkpoints whose weights are in 8 or 4 bits: their settings, their tensors, and the modules that hold them."""
