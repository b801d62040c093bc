"""hybridlm."""
