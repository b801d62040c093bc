"""Agents on long contexts, with and without drafts: the jobs `agents/Nemotron-3-Nano-30B-A3B@lightning/WORK`.

The model has Lightning's shape in NVFP4, and counts upwards as in counting.py. DSpark has its published shape, and
really runs. Its Markov head is set to count too, and to fail at such distances that seven drafts yield the published
3.69 tokens a round. The model's own head fails at the same distances. NVIDIA's own figures come from another trace.
"""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, cycle, takewhile
from unittest import mock

import torch
from transformers import ContinuousBatchingConfig, ContinuousBatchingManager, GenerationConfig, PreTrainedModel

from modeling import BlockDrafter
from modeling.core.narrow_caches import NarrowCaches
from modeling.loading.quantised.rounding import to_nvfp4
from modeling.runtime.drafting.policy import DraftPolicy

from . import counting, models, workload
from .batching import Figures
from .work import seconds
from .workload import AT_ONCE, CACHED, NEW, OUT, RUNS, TURNS, USERS

_IN_NVFP4 = ("fc", "gate_proj", "up_proj", "down_proj", "markov_w2")
_LOUD = 30.0  # a Markov term this large drowns the rest of the logits
_TIMED, _WARMING = {"max_requests_per_batch": AT_ONCE}, {"max_requests_per_batch": 2, "use_cuda_graph": False}


def failures(vocabulary: int) -> list[int]:
    """The tokens at which a round ends. Their distances repeat after 369 tokens."""
    runs = [length for length, times in enumerate(RUNS, 1) for _ in range(times)]
    random.Random(0).shuffle(runs)
    return list(takewhile(vocabulary.__gt__, accumulate(cycle(runs))))


@torch.no_grad()
def dspark(model: PreTrainedModel, wrong: list[int]) -> BlockDrafter:
    """It drafts the count, except for the tokens `wrong`."""
    config = model.config
    keys = workload.dspark_keys(config.hidden_size, config.vocab_size, config.num_hidden_layers)
    with torch.device(model.device):
        donor = BlockDrafter(BlockDrafter.config_class(**keys)).to(model.dtype)
    codes, following = donor.markov_head.markov_w1.weight, donor.markov_head.markov_w2.weight
    following.copy_(codes.normal_().roll(1, dims=0))
    following[wrong] *= -1
    codes *= _LOUD
    tensors = donor.state_dict()
    for module in [name.removesuffix(".weight") for name in tensors]:
        if module.rpartition(".")[2] in _IN_NVFP4:
            weight = tensors.pop(f"{module}.weight").float()
            parts = to_nvfp4(weight, weight.abs().max().item()).named_tensors()
            tensors.update({f"{module}.{part}": tensor for part, tensor in parts.items()})
    options = {"config": donor.config, "state_dict": tensors, "dtype": model.dtype, "device_map": model.device}
    return BlockDrafter.from_pretrained(None, **options)


@contextmanager
def counted_rounds(figures: Figures) -> Iterator[None]:
    """Adds to the figures what the rounds within it drafted and yielded, for each request."""
    rounds, note = list[tuple[int, int]](), DraftPolicy.record

    def noting(policy: DraftPolicy, drafted: int, accepted: list[int]) -> None:
        rounds.extend((drafted, count + 1) for count in accepted)
        note(policy, drafted, accepted)

    with mock.patch.object(DraftPolicy, "record", noting):
        yield
    if rounds:
        drafts, tokens = (sum(column) / len(rounds) for column in zip(*rounds))
        figures.update(rounds=len(rounds), drafts_a_round=drafts, tokens_a_round=tokens)


def converse(manager: ContinuousBatchingManager, texts: list[list[int]], turns: int, new: int, out: int) -> int:
    """Each user adds `new` tokens to a text and gets `out` more, `turns` times. Returns the prompts' cached tokens."""

    def answer() -> tuple[str, list[int], int]:
        if (output := manager.get_result(timeout=120)) is None or output.error is not None:
            raise RuntimeError(f"A request failed: {output.error if output else 'it took too long'}")
        last = texts[int(output.request_id.split()[0])][-1]
        if output.generated_tokens != list(range(last + 1, last + 1 + out)):
            raise AssertionError("The model has lost count, so the rate of right drafts is unknown.")
        return output.request_id, output.generated_tokens, output.cached_tokens

    def ask(name: str, prompt: list[int]) -> None:
        manager.add_request(prompt, name, max_new_tokens=out)

    return workload.converse(ask, answer, texts, turns, new, range(manager.model.config.vocab_size - out - 16))


def agents(
    model: PreTrainedModel, warming: bool, drafter: str | None = None, narrow: bool = False, **settings: object
) -> Figures:
    """Short conversations first compile the kernels and capture the graphs. Filling the prefix cache is not timed."""
    figures: Figures = {}
    NarrowCaches.of(*(("float16", "fp8") if narrow else (None, None))).apply(model.get_decoder())
    config, batching = GenerationConfig(**settings), ContinuousBatchingConfig(**(_WARMING if warming else _TIMED))
    assistant = drafter and _DRAFTERS[drafter](model)
    with model.continuous_batching_context_manager(config, batching, assistant_model=assistant) as manager:
        talk = partial(converse, manager)
        for users in (2,) if warming else (USERS, USERS // 4):
            talk([[] for _ in range(users)], TURNS, NEW // 4, OUT // 10)
        if warming:
            return {}
        talk(texts := [[] for _ in range(USERS)], 1, CACHED, 1)
        with counted_rounds(figures):
            start = time.perf_counter()
            cached = talk(texts, TURNS, NEW, OUT)
            speed = USERS * TURNS * OUT / (time.perf_counter() - start)
    return {"tokens_a_second": speed, "cached_a_turn": cached / (USERS * TURNS), **figures}


def batch_1(model: PreTrainedModel, warming: bool, drafter: str | None = None, **settings: object) -> Figures:
    """generate() beside plain decoding, by the difference between two calls that is one period of the failures."""
    NarrowCaches.of(None, None).apply(model.get_decoder())
    figures, period = dict[str, float](), sum(length * times for length, times in enumerate(RUNS, 1))
    settings |= {"assistant_model": _DRAFTERS[drafter](model)} if drafter else {}

    def token_ms(**options: object) -> float:
        few, many = (partial(counting.count, model, counting.FEW + more, **options) for more in (0, period))
        with counted_rounds(figures):
            many()
        return 1e3 * (seconds(many, 2) - seconds(few, 2)) / period

    if warming:
        counting.count(model, counting.FEW, **settings)
        return {}
    plain = token_ms()
    return {"speed": plain / token_ms(**settings), "plain_ms": plain, **figures}


_DRAFTERS: dict[str, Callable[[PreTrainedModel], BlockDrafter]] = {
    "dspark": lambda model: dspark(model, failures(model.config.vocab_size)),
    "never_right": lambda model: dspark(model, list(range(model.config.vocab_size))),
}
WORK: dict[str, Callable[[PreTrainedModel, bool], Figures]] = {
    "batch_1_dspark": partial(batch_1, drafter="dspark"),
    "agents": agents,
    "agents_dspark_narrow": partial(agents, drafter="dspark", narrow=True),
    "agents_never_right": partial(agents, drafter="never_right"),
    "agents_head": partial(agents, use_mtp=True, num_assistant_tokens=7),
}


def build(name: str, device: str) -> PreTrainedModel:
    keys = models.config_keys(name)
    return counting.lightning(keys, device, failures(keys["vocab_size"]))
