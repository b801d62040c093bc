"""The families whose tokenizer is ours. The other three ship a tokenizer.json that transformers reads."""

from transformers.models.auto import tokenization_auto

from .kimi_linear.tokenization_kimi_linear import TikTokenTokenizer
from .plamo2.tokenization_plamo2 import Plamo2Tokenizer

TOKENIZERS = {"kimi_linear": TikTokenTokenizer, "kimi_k3": TikTokenTokenizer, "plamo2": Plamo2Tokenizer}


def register_tokenizers() -> None:
    """By class name alone: registered by config, they would lose to the publisher's code under trust_remote_code."""
    for model_type, tokenizer in TOKENIZERS.items():
        tokenization_auto.REGISTERED_TOKENIZER_CLASSES[tokenizer.__name__] = tokenizer
        # transformers' entry would overrule the declared class, and read tiktoken.model with the wrong split pattern.
        tokenization_auto.TOKENIZER_MAPPING_NAMES.pop(model_type, None)
