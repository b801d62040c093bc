"""A checksum of whole tensors, by which changed weights are noticed."""
