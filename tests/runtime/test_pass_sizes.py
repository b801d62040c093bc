"""The size of a pass follows the load, and long chunks take the fast form of attention."""

import pytest
import torch
from transformers import ContinuousBatchingConfig

from modeling.ops.attention import prefill
from modeling.runtime import runner
from modeling.runtime.batching import budget
from modeling.runtime.batching.scheduler import Scheduler
from modeling.runtime.buckets import batched, batched_shapes
from modeling.runtime.request import Request
from modeling.state.flat_batch import BatchShape
from modeling.state.pool import StatePool
from modeling.state.prefixes import key_of
from modeling.state.sequence import Progress
from modeling.state.specs import KeyValueSpec, RecurrentSpec

from ..ops.compare import DEVICE
from ..tiny import close, random_ids, tiny_model, using

SPECS = {0: RecurrentSpec((64, 64, 128), 6144, 4, groups=8), 1: KeyValueSpec(512)}
GIB = 2**30


def planned(monkeypatch, free=60 * GIB, gpu=True, **settings):
    monkeypatch.setattr(budget, "free_bytes", lambda device: free)
    monkeypatch.setattr(budget, "has_kernels", lambda device: gpu)
    return budget.plan_budget(ContinuousBatchingConfig(**settings), SPECS, torch.bfloat16, DEVICE, None, {})


def chunks(plan, **first):
    """Returns the chunks in which a long prompt is read while another request decodes."""
    scheduler, sizes = Scheduler(StatePool(SPECS), plan, False), []
    decoding, long = Request("a", [1], 9), Request("b", [2] * 70001, 9)
    vars(decoding).update(first)
    for request in (decoding, long):
        scheduler.add(request)
    scheduler.admit(lambda request: 0)
    while not (output := scheduler.schedule()).only_decodes:
        assert output.decodes == 1
        sizes.append(output.counts[1])
        long.state.progress = Progress(long.state.length + sizes[-1])
    assert sum(sizes) == 70000
    return sizes


def test_a_pass_is_large_unless_a_caller_waits_for_each_token(monkeypatch):
    plan = planned(monkeypatch)
    assert chunks(plan)[:4] == [16383] * 4
    for waiting in ({"streaming": True}, {"timestamps": []}):
        sizes = chunks(plan, **waiting)
        assert sizes[0] == 2047 and sizes == sorted(sizes, reverse=True) and 1300 < sizes[-2] < 1400


def test_the_callers_size_holds_for_every_pass(monkeypatch):
    plan = planned(monkeypatch, max_batch_tokens=5001)
    assert chunks(plan) == chunks(plan, streaming=True) == [5000] * 14


@pytest.mark.parametrize(
    "settings, tokens",
    [({"free": 7 * GIB}, 4096), ({"free": GIB}, 2048), ({"max_memory_percent": 1}, 2048), ({"gpu": False}, 2048)],
)
def test_a_large_pass_fits_the_memory_that_is_left(settings, tokens, monkeypatch):
    assert planned(monkeypatch, **settings).tokens == tokens


@torch.no_grad()
def test_latent_attention_is_expanded_for_long_chunks_and_absorbed_for_short_ones(monkeypatch, spy):
    monkeypatch.setattr(runner, "_MAX_LATENT_SCORES", 100)
    monkeypatch.setattr("modeling.state.flat_batch._QUERIES_A_KEY", 6)
    model, ids = tiny_model("kimi_linear").to(DEVICE), random_ids(1, 40).to(DEVICE)
    with using("torch"):
        want = model(ids).logits
    with using("triton"):
        cache, expanded = model(ids[:, :4]).past_key_values, []
        calls = spy((prefill, "attend_gathered"))
        for start, end in ((4, 34), (34, 40)):
            close(model(ids[:, start:end], past_key_values=cache).logits, want[:, start:end])
            expanded.append(len(calls))
    assert expanded == [1, 1]


@pytest.mark.parametrize("count, most, checkpoints", [(1, 1, [183, 199]), (40, 2, [183, 199]), (40, 1, [199])])
def test_only_many_labels_go_without_a_snapshot_for_a_next_turn(count, most, checkpoints, monkeypatch):
    scheduler = Scheduler(StatePool(SPECS), planned(monkeypatch), True)
    for first in range(count):
        scheduler.add(Request(str(first), [first] * 200, most))
    assert [request.checkpoints for request in scheduler.admit(lambda request: 0)] == [checkpoints] * count


@pytest.mark.parametrize("prompt", [1, 2, 5])
def test_a_requests_key_follows_its_tokens_and_its_salt(prompt):
    request = Request("", list(range(1, prompt + 1)))
    request.tokens += [20, 21]
    for request.salt in (0, 3, 0):
        salted = [1 + (request.salt << 24), *request.tokens[1:]]
        assert all(request.key(length) == key_of(salted[:length]) for length in range(prompt + 3))


@pytest.mark.parametrize("width", [0, 8])
def test_a_pass_of_up_to_32_requests_has_at_most_three_rows_of_padding(width):
    buckets = [batched(BatchShape(rows, 0, rows * (width or 1), width=width), 128, 32, 1) for rows in range(1, 129)]
    assert all(0 <= bucket.decodes - rows <= 3 for rows, bucket in enumerate(buckets[:32], 1))
    assert len(set(buckets)) == 14


def test_large_passes_get_few_graphs_and_only_if_those_keep_few_outputs():
    sizes = [[shape.tokens for shape in batched_shapes(128, 32, 16384, kept)] for kept in (0, 1)]
    assert max(sizes[0]) == 2048 and [size for size in sizes[1] if size > 2048] == list(range(8192, 2048, -512))
