"""The cross-entropy loss without the full logits."""
