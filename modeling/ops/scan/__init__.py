"""The Mamba-1 scan."""
