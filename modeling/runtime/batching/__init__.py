"""Continuous batching: requests, their scheduler, and the manager that transformers' interface returns."""
