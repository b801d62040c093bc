"""Speculative decoding: drafters, the verification of their drafts, and the loop around both."""
