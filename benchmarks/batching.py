"""The measurements of continuous batching, through transformers' manager interface."""

import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, ContinuousBatchingManager, PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput

from .workload import AT_ONCE, PROMPT, WORKLOADS, counted_tokens, mixed, random_prompt, rehearsal

Figures = dict[str, float]
SHARED, OWN, SHARERS = 4096, 64, 64
LOAD = 0.7
ADAPTERS, RANK = 8, 16
DECODERS, ARRIVING = 32, 65536
SAMPLED = {"do_sample": True, "temperature": 0.6, "top_p": 0.95}
_SETTINGS = {"greedy": {}, "sampled": {**SAMPLED, "top_k": 0}, "logprobs": {"logprobs": 5}}
_SMALL = {"allow_block_sharing": False, "max_memory_percent": 0.1}  # for a warm-up, which has other jobs beside it


@contextmanager
def running(model: PreTrainedModel, **settings: object) -> Iterator[ContinuousBatchingManager]:
    config = ContinuousBatchingConfig(max_requests_per_batch=AT_ONCE, **settings)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        yield manager


def finished(manager: ContinuousBatchingManager, count: int) -> list[GenerationOutput]:
    outputs = [manager.get_result(timeout=120) for _ in range(count)]
    assert all(output is not None and output.error is None for output in outputs), "a request failed"
    return outputs


def seconds_for(
    manager: ContinuousBatchingManager, requests: list[tuple[list[int], int]], adapters: Sequence[str] = (),
    **settings: object,
) -> float:  # fmt: skip
    """The requests name the `adapters` in turn."""
    start = time.perf_counter()
    for (prompt, length), own in zip(requests, cycle([{"adapter": name} for name in adapters] or [{}])):
        manager.add_request(prompt, max_new_tokens=length, **settings, **own)
    outputs = finished(manager, len(requests))
    assert sum(len(output.generated_tokens) for output in outputs) == sum(length for _, length in requests)
    return time.perf_counter() - start


def mixed_requests(count: int = 256) -> list[tuple[list[int], int]]:
    return [(random_prompt(prompt), output) for prompt, output in mixed(count)]


def throughput(workload: str, model: PreTrainedModel, warming: bool) -> Figures:
    lengths = rehearsal(workload)[: 2 if workload == "documents" else 8] if warming else WORKLOADS[workload][0]
    requests = [(random_prompt(prompt), output) for prompt, output in lengths]
    with running(model, **(_SMALL if warming else {})) as manager:
        return {"tokens_a_second": counted_tokens(workload) / seconds_for(manager, requests)}


@torch.no_grad()
def documents(model: PreTrainedModel, warming: bool) -> Figures:
    """The workload, and as `by_forwards` the same lengths read by one forward each, with nothing generated."""
    lengths = [length for length, _ in WORKLOADS["documents"][0]][: 1 if warming else None]
    prompts = [torch.tensor([random_prompt(length)], device=model.device) for length in lengths]
    figures = throughput("documents", model, warming)
    model(prompts[0], use_cache=True, logits_to_keep=1).logits[0, 0, 0].item()
    start = time.perf_counter()
    for ids in prompts:
        logits = model(ids, use_cache=True, logits_to_keep=1).logits
    logits[0, 0, 0].item()
    return {**figures, "by_forwards": sum(lengths) / (time.perf_counter() - start)}


@torch.no_grad()
def reasoning_narrow(model: PreTrainedModel, warming: bool) -> Figures:
    """With narrow caches. `requests_ratio` is how many more of those requests the same memory then holds."""
    from modeling.core.narrow_caches import NarrowCaches

    def request_bytes() -> int:
        ids = torch.tensor([random_prompt(sum(WORKLOADS["reasoning"][0][0]))], device=model.device)
        return model(ids, use_cache=True, logits_to_keep=1).past_key_values.nbytes

    wide = request_bytes()
    NarrowCaches.of("float16", "fp8").apply(model.base_model)
    try:
        return {**throughput("reasoning", model, warming), "requests_ratio": wide / request_bytes()}
    finally:
        NarrowCaches.of(None, None).apply(model.base_model)


def long_arrival(model: PreTrainedModel, warming: bool) -> Figures:
    """The times between the tokens of 32 requests, for as long as a prompt of 65,536 tokens is read beside them."""
    if warming:
        return {}
    with running(model) as manager:
        for _ in range(DECODERS):
            manager.add_request(random_prompt(PROMPT), max_new_tokens=512, record_timestamps=True)
        seconds_for(manager, [(random_prompt(PROMPT), 16)])
        manager.add_request(random_prompt(ARRIVING), "long", max_new_tokens=1, record_timestamps=True)
        outputs = {output.request_id: output for output in finished(manager, DECODERS + 1)}
    long = outputs.pop("long")
    times = np.array([output.timestamps for output in outputs.values()])
    assert times[:, -1].min() > long.timestamps[0], "a request ended before the long prompt was read"
    between = 1e3 * np.diff(times)[(times[:, 1:] > long.created_time) & (times[:, :-1] < long.timestamps[0])]
    figures = {f"between_p{p}_ms": np.percentile(between, p) for p in (50, 99)}
    return {**figures, "first_token_ms": 1e3 * (long.timestamps[0] - long.created_time)}


def mixed_settings(model: PreTrainedModel, warming: bool) -> Figures:
    """The mixed workload on one manager: greedy, sampled, and with the top five log-probabilities."""
    figures = {}
    with running(model, **(_SMALL if warming else {})) as manager:
        for name, settings in _SETTINGS.items():
            requests = [(prompt, 4) for prompt, _ in mixed_requests(4)] if warming else mixed_requests()
            figures[name] = sum(length for _, length in requests) / seconds_for(manager, requests, **settings)
    return figures


@contextmanager
def with_adapters(model: PreTrainedModel, names: list[str]) -> Iterator[None]:
    """Within it, each name is a LoRA on every projection but the head. None is active, as in the server."""
    from peft import LoraConfig, LoraModel

    linears = (path for path, module in model.base_model.named_modules() if isinstance(module, torch.nn.Linear))
    targets = {path.rpartition(".")[2] for path in linears if ".experts." not in path} - {"kv_b_proj"}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    configs = {name: LoraConfig(r=RANK, lora_alpha=RANK, target_modules=sorted(targets)) for name in names}
    tuner = LoraModel(model, configs, names[0])
    try:
        for name in names[1:]:
            tuner.inject_adapter(model, name)
        for key, weight in model.named_parameters():
            if ".lora_B." in key:
                torch.nn.init.normal_(weight, std=0.01)
        tuner.disable_adapter_layers()
        model.eval()
        yield
    finally:
        tuner.unload()
        for weight in trained:
            weight.requires_grad_()


def mixed_adapters(model: PreTrainedModel, warming: bool) -> Figures:
    """The mixed workload with no adapter, one and eight.

    One manager serves all, so there are two sets of graphs: without adapters, and with any.
    """
    names = [f"adapter{number}" for number in range(ADAPTERS)]
    with with_adapters(model, names):
        if warming:  # too few requests to capture the graphs
            for named in (names, names[:1], ["__base__"]):
                prompts, small = [random_prompt(PROMPT) for _ in named], ContinuousBatchingConfig(**_SMALL)
                outputs = model.generate_batch(prompts, None, small, max_new_tokens=2, adapter=named)
                assert all(output.error is None for output in outputs.values()), "a request failed"
            return {}
        figures, tokens = {}, sum(length for _, length in mixed_requests())
        with running(model) as manager:
            for key, named in (("none", ["__base__"]), ("one", names[:1]), ("eight", names)):
                figures[key] = tokens / seconds_for(manager, mixed_requests(), named)
    return {
        **figures,
        "one_to_none": figures["one"] / figures["none"],
        "eight_to_one": figures["eight"] / figures["one"],
    }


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
