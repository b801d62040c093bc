"""What every family inherits: the config, the inner model, the heads, the cache, generation, loading and saving."""
