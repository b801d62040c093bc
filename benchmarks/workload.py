"""The requests that we and vLLM are both given."""

import random

PROMPT, FEW_TOKENS, MANY_TOKENS = 128, 8, 264
FIRST_TOKEN_PROMPTS = (128, 1024, 8192)
AT_ONCE = 128


def mixed(count: int = 256) -> list[tuple[int, int]]:
    """Each request's length of prompt and of output."""
    lengths = random.Random(0)
    return [(lengths.randint(64, 1024), lengths.randint(32, 512)) for _ in range(count)]


# Each workload's requests, as in `mixed`, and whether its figure counts prompt tokens (0) or output tokens (1).
WORKLOADS = {
    "mixed": (mixed(), 1),
    "reasoning": ([(4096, 1024)] * 64, 1),
    "documents": ([(16384, 32)] * 16, 0),
    "labels": ([(200, 1)] * 1024, 0),
}


def counted_tokens(workload: str) -> int:
    requests, side = WORKLOADS[workload]
    return sum(request[side] for request in requests)


def rehearsal(workload: str) -> list[tuple[int, int]]:
    """Enough of a workload to compile all that it needs."""
    requests = WORKLOADS[workload][0]
    return [(prompt, min(output, 4)) for prompt, output in requests[: max(2, len(requests) // 16)]]


def random_prompt(length: int) -> list[int]:
    """No two share a prefix."""
    return random.choices(range(1000, 60000), k=length)
