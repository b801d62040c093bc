"""Speed and memory at the published shapes, with random weights."""
