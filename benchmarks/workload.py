"""The requests that we and vLLM are both given."""

import random

PROMPT, FEW_TOKENS, MANY_TOKENS = 128, 8, 264
FIRST_TOKEN_PROMPTS = (128, 1024, 8192)
AT_ONCE = 128


def mixed(count: int = 256) -> list[tuple[int, int]]:
    """Each request's length of prompt and of output."""
    lengths = random.Random(0)
    return [(lengths.randint(64, 1024), lengths.randint(32, 512)) for _ in range(count)]


def random_prompt(length: int) -> list[int]:
    """No two share a prefix."""
    return random.choices(range(1000, 60000), k=length)
