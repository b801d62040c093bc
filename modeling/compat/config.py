"""The private key under which transformers keeps a config's choice of attention."""

from transformers import PreTrainedConfig

ATTENTION_KEY = "_attn_implementation"


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation
