"""The mixers, feed-forward blocks and norms that the families are built from."""
