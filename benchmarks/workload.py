"""The requests that we and vLLM are both given."""

import random
from collections.abc import Callable, Sequence

PROMPT, FEW_TOKENS, MANY_TOKENS = 128, 8, 264
FIRST_TOKEN_PROMPTS = (128, 1024, 8192)
AT_ONCE = 128
TOKENS = range(1000, 60000)  # in every vocabulary

# The agents: each user's CACHED tokens are followed by TURNS turns, of NEW tokens of prompt and OUT of output.
USERS, CACHED, TURNS, NEW, OUT = 20, 51200, 2, 6400, 400
LIGHTNING_SHAPE = "Nemotron-3-Nano-30B-A3B"
# How many of 100 rounds of seven drafts yield 1, 2, ... 8 tokens. One draft yields the published 1.83, and seven 3.69.
RUNS = (17, 23, 16, 12, 9, 7, 5, 11)
DSPARK = {
    "architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 6, "intermediate_size": 6144, "num_attention_heads": 32,
    "num_key_value_heads": 2, "head_dim": 128, "target_layer_ids": [1, 5, 19, 29, 41, 51], "mask_token_id": 990,
    "block_size": 8, "sample_from_anchor": False, "causal": True, "use_swa": True, "swa_window_size": 1024,
    "attention_sink_bias": True, "markov_rank": 512, "has_lm_head": False,
}  # fmt: skip


def dspark_keys(hidden_size: int, vocab_size: int, layers: int) -> dict[str, object]:
    """DSpark's config for a target of these sizes, which may be cut to its first layers."""
    tapped = sorted({min(layer, layers - 1) for layer in DSPARK["target_layer_ids"]})
    return {**DSPARK, "hidden_size": hidden_size, "vocab_size": vocab_size, "target_layer_ids": tapped}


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
    return random.choices(TOKENS, k=length)


def converse(
    ask: Callable[[str, list[int]], object],
    answer: Callable[[], tuple[str, Sequence[int], int]],
    texts: list[list[int]],
    turns: int,
    new: int,
    tokens: range,
) -> int:
    """Each user adds `new` of the `tokens` to a text and then its answer, `turns` times. Returns the cached tokens.

    ask: sends a request's name and prompt.
    answer: waits for any request to end, and returns its name, its output and the cached tokens of its prompt.
    """

    def take_turn(user: int, turn: int) -> None:
        texts[user] += random.choices(tokens, k=new)
        ask(f"{user} {turn}", texts[user].copy())

    for user in range(len(texts)):
        take_turn(user, 1)
    cached = 0
    for _ in range(len(texts) * turns):
        name, output, found = answer()
        user, turn = map(int, name.split())
        texts[user] += output
        cached += found
        if turn < turns:
            take_turn(user, turn + 1)
    return cached
