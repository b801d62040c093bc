"""Copies of slots and pages."""
