"""The measurements of continuous batching, through transformers' manager interface."""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, ContinuousBatchingManager, PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput

from .workload import AT_ONCE, mixed, random_prompt

Figures = dict[str, float]
SHARED, OWN, SHARERS = 4096, 64, 64
LOAD = 0.7
SAMPLED = {"do_sample": True, "temperature": 0.6, "top_p": 0.95}
_SETTINGS = {"greedy": {}, "sampled": {**SAMPLED, "top_k": 0}, "logprobs": {"logprobs": 5}}
_SMALL = {"allow_block_sharing": False, "max_memory_percent": 0.05}  # for a warm-up, which has other jobs beside it


@contextmanager
def running(model: PreTrainedModel, **settings: object) -> Iterator[ContinuousBatchingManager]:
    config = ContinuousBatchingConfig(max_requests_per_batch=AT_ONCE, **settings)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        yield manager


def finished(manager: ContinuousBatchingManager, count: int) -> list[GenerationOutput]:
    outputs = [manager.get_result(timeout=120) for _ in range(count)]
    assert all(output is not None and output.error is None for output in outputs), "a request failed"
    return outputs


def seconds_for(manager: ContinuousBatchingManager, requests: list[tuple[list[int], int]], **settings: object) -> float:
    start = time.perf_counter()
    for prompt, length in requests:
        manager.add_request(prompt, max_new_tokens=length, **settings)
    outputs = finished(manager, len(requests))
    assert sum(len(output.generated_tokens) for output in outputs) == sum(length for _, length in requests)
    return time.perf_counter() - start


def mixed_requests(count: int = 256) -> list[tuple[list[int], int]]:
    return [(random_prompt(prompt), output) for prompt, output in mixed(count)]


def mixed_workload(model: PreTrainedModel, warming: bool) -> Figures:
    requests = mixed_requests()
    if warming:
        with running(model, **_SMALL) as manager:
            seconds_for(manager, [(prompt, 4) for prompt, _ in requests[:4]])
        return {}
    with running(model) as manager:
        return {"tokens_a_second": sum(length for _, length in requests) / seconds_for(manager, requests)}


def mixed_settings(model: PreTrainedModel, warming: bool) -> Figures:
    """The mixed workload on one manager: greedy, sampled, and with the top five log-probabilities."""
    figures = {}
    with running(model, **(_SMALL if warming else {})) as manager:
        for name, settings in _SETTINGS.items():
            requests = [(prompt, 4) for prompt, _ in mixed_requests(4)] if warming else mixed_requests()
            figures[name] = sum(length for _, length in requests) / seconds_for(manager, requests, **settings)
    return figures


def shared_prefix(model: PreTrainedModel, warming: bool) -> Figures:
    """The time until all requests have their first token, with the prefix cache on and off. Each stem is new."""
    figures = {}
    for name, sharing in () if warming else (("on_ms", True), ("off_ms", False)):
        stems = random_prompt(SHARED), random_prompt(SHARED)
        with running(model, allow_block_sharing=sharing) as manager:
            rounds = ([(stem + random_prompt(OWN), 1) for _ in range(SHARERS)] for stem in stems)
            times = [1e3 * seconds_for(manager, requests) for requests in rounds]
        figures |= {name: min(times), f"first_{name}": times[0]}
    return figures


def soak(model: PreTrainedModel, warming: bool) -> Figures:
    """Ten mixed workloads on one manager. A tenth of the requests are cancelled after their first token."""
    speeds, memory = [], []
    if warming:
        return {}
    with running(model) as manager:
        for _ in range(10):
            requests, start, tokens = mixed_requests(), time.perf_counter(), 0
            doomed = set(random.sample(range(len(requests)), len(requests) // 10))
            for index, (prompt, length) in enumerate(requests):
                manager.add_request(prompt, max_new_tokens=length, streaming=index in doomed)
            for _ in range(len(requests) - len(doomed)):
                while not (output := finished(manager, 1)[0]).is_finished():
                    manager.cancel_request(output.request_id)
                tokens += len(output.generated_tokens)
            speeds.append(tokens / (time.perf_counter() - start))
            memory.append(torch.cuda.memory_allocated() / 2**30)
    figures = {"first_tokens_a_second": speeds[0], "slowest": min(speeds), "fastest": max(speeds)}
    return {**figures, "first_gib": memory[0], "most_gib": max(memory)}


def latency(model: PreTrainedModel, warming: bool) -> Figures:
    """The mixed workload arriving at random times, at LOAD of the rate at which it is served when all wait."""
    if warming:
        return {}
    with running(model) as manager:
        requests = mixed_requests()
        rate = LOAD * len(requests) / seconds_for(manager, mixed_requests())

        def arrive() -> None:
            gaps, due = random.Random(1), time.perf_counter()
            for prompt, length in requests:
                due += gaps.expovariate(rate)
                time.sleep(max(0, due - time.perf_counter()))
                manager.add_request(prompt, max_new_tokens=length, record_timestamps=True)

        threading.Thread(target=arrive).start()
        outputs = finished(manager, len(requests))
    first = [output.timestamps[0] - output.created_time for output in outputs]
    between = np.concatenate([np.diff(output.timestamps) for output in outputs])
    times = {"first": first, "between": between}
    return {f"{name}_p{p}_ms": 1e3 * np.percentile(values, p) for name, values in times.items() for p in (50, 99)}
