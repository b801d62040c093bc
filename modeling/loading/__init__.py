"""Checkpoints: their files, names, checks and quantised formats."""
