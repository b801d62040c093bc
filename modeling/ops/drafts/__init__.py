"""Kernels that read drafts without changing a state, and those that then commit the accepted ones."""
