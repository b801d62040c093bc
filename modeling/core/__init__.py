"""What every family inherits: config, base model, heads, cache, generation and loading."""
