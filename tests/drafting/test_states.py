"""The head and the block drafters in continuous batching, where their caches have to follow the model's sequences.

No drafter can change the output, so these tests compare each draft with the one that the whole text gives afresh.
"""

import random

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from modeling.core.drafting import batching_method
from modeling.runtime.batching import budget, online
from modeling.runtime.batching.online import OnlineEngine
from modeling.runtime.batching.scheduler import Scheduler
from modeling.runtime.drafting import speculator
from modeling.runtime.drafting.policy import DraftPolicy
from modeling.runtime.request import Request

from ..loading.checkpoints import read
from ..ops.compare import DEVICE
from ..runtime.test_batching import assert_greedy, assert_nothing_held, prompt
from ..tiny import using
from .helpers import CONSTANT, block_drafter, overhear, with_head
from .test_batching import assert_same, play
from .test_head import plain_drafts

pytestmark = pytest.mark.once
DRAFTERS = ["dspark", "dflash", "head"]


@pytest.fixture(scope="module")
def model():
    return with_head()


@pytest.fixture
def drafting(model, tmp_path):
    """From a drafter's name to its method, and a check of what it has proposed."""

    def prepare(kind, model=model, **settings):
        drafter = None if kind == "head" else block_drafter(model, kind)
        model.save_pretrained(tmp_path)
        tensors = read(tmp_path)

        def check(heard):
            for text, drafts in heard:
                text = torch.tensor(text, device=DEVICE)
                with using("torch"):
                    if drafter is None:
                        assert len(text) == 1 or drafts == plain_drafts(model, tensors, text, len(drafts))
                    else:
                        assert drafts == drafter.propose(model, text[None], len(drafts))[0].argmax(-1).tolist()

        return batching_method(model, GenerationConfig(use_mtp=drafter is None, **settings), drafter), check

    return prepare


def texts_of(outputs):
    return lambda request: request.prompt + outputs[request.id].generated_tokens


@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize("backend", ["", "torch"])
def test_random_traffic(model, drafting, kind, backend, monkeypatch, rounds, spy):
    """Requests share prefixes, are pre-empted and cancelled, and draft while others prefill."""
    (method, check), counts, loads, sizes = drafting(kind), random.Random(0), [], {"count": 9, "most": 24}
    want = play(model, None, 0, **sizes, cancels=False)
    heard, preempted = overhear(monkeypatch, texts_of(want)), spy((Scheduler, "_preempt"))
    monkeypatch.setattr(DraftPolicy, "drafts", lambda _, load: loads.append(load) or counts.choice([0, 0, 1, 3, 3]))
    monkeypatch.setattr(speculator, "_MAX_UNREAD", 3)
    with using(backend):
        got = play(model, method, 0, **sizes)
    assert_same(got, {name: want[name] for name in got})
    check(heard)
    assert preempted and any(load.prefill for load in loads) and {0, 1, 3} <= {n for _, row in rounds for n in row}


@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize("drafts_at_the_end", [0, 3])
@torch.no_grad()
def test_a_snapshot_holds_the_drafters_cache(model, drafting, kind, drafts_at_the_end, monkeypatch):
    """Later turns begin where the first ended, with its last token or another, at its prompt's end, and before that."""
    (method, check), first = drafting(kind), Request("", prompt(60), 9)
    engine = OnlineEngine(model, ContinuousBatchingConfig(num_blocks=8), None, lambda _: None, method)

    def answer(request):
        ids = torch.tensor([request.prompt], device=DEVICE)
        texts[request] = model.generate(ids, max_new_tokens=request.max_tokens)[0].tolist()
        engine.scheduler.add(request)
        while engine.busy:
            engine.step()
        assert request.tokens == texts[request]
        return request.cached_tokens

    texts = {}
    heard = overhear(monkeypatch, texts.get)
    monkeypatch.setattr(
        DraftPolicy, "drafts", lambda *_: drafts_at_the_end if len(first.generated) in range(4, 9) else 3
    )
    answer(first)
    turns = [first.tokens + prompt(7, 1), first.tokens[:-1] + [1], first.prompt, first.prompt[:50] + prompt(3, 2)]
    assert [answer(Request("", turn, 5)) for turn in turns] == [68, 68, 59, 43]
    check(heard)
    assert_nothing_held(engine)
    drafter = engine.speculator.drafter
    pool = (drafter._head if kind == "head" else drafter).cache.pool
    assert not pool.used and not any(table.used for table in pool.tables.values())


@pytest.mark.parametrize("kind", ["dspark", "head"])
def test_a_token_mask_holds_amid_drafts(model, kind, monkeypatch, rounds):
    """The mask is a grammar's: what it allows depends on the tokens before."""
    options = {"max_new_tokens": 12, "token_mask": lambda tokens: torch.arange(96) % 3 == sum(tokens) % 3}
    prompts, batching = [prompt(5), prompt(40, 1)], ContinuousBatchingConfig(max_batch_tokens=16, num_blocks=4)
    want = model.generate_batch(prompts, None, batching, **options)
    overhear(monkeypatch, texts_of(want))
    drafter = {"use_mtp": True} if kind == "head" else {"assistant_model": block_drafter(model)}
    got = model.generate_batch(prompts, None, batching, **options, **drafter, num_assistant_tokens=3, **CONSTANT)
    assert [output.generated_tokens for output in got.values()] == [output.generated_tokens for output in want.values()]
    assert all(
        token % 3 == sum(want["req_0"].generated_tokens[:at]) % 3
        for at, token in enumerate(got["req_0"].generated_tokens)
    )
    assert {0, 3} <= {count for _, accepted in rounds for count in accepted}


def test_requests_go_on_after_a_pause_with_a_new_drafter(model):
    settings, drafter = GenerationConfig(num_assistant_tokens=2, **CONSTANT), block_drafter(model)
    with model.continuous_batching_context_manager(settings, assistant_model=drafter) as manager:
        manager.add_request(prompt(9), max_new_tokens=40, streaming=True)
        next(outputs := manager.request_id_iter("req_0"))
        with manager.pause():
            drafter.fc.weight.data = -drafter.fc.weight.data
        *_, last = outputs
    assert_greedy(model, prompt(9), last.generated_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("kind", DRAFTERS)
def test_the_kernels_and_graphs_a_round_ahead(drafting, kind, monkeypatch, log, passes):
    model = with_head(hybrid_override_pattern="M*", mtp_hybrid_override_pattern="*E", mamba_num_heads=2)
    (method, check), sizes = (
        drafting(kind, model, num_assistant_tokens=2, **CONSTANT),
        {"count": 3, "longest": 9, "most": 7},
    )
    with using("torch"):
        want = play(model, None, 1, **sizes, cancels=False)
    heard = overhear(monkeypatch, texts_of(want))
    with using("triton"):
        assert_same(play(model, method, 1, **sizes, cancels=False), want)
    check(heard)
    assert "replay" in log and any(shape.width and shape.prefills for shape in passes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dspark", "head", "lookup"])
@torch.no_grad()
def test_a_warm_up_captures_the_rounds(kind, monkeypatch, log):
    model = with_head(hybrid_override_pattern="*", mtp_hybrid_override_pattern="*")
    lookup = {"prompt_lookup_num_tokens": 1} if kind == "lookup" else {"num_assistant_tokens": 1}
    settings = GenerationConfig(use_mtp=kind == "head", **lookup, **CONSTANT)
    method = batching_method(model, settings, block_drafter(model, num_hidden_layers=1) if kind == "dspark" else None)
    config = ContinuousBatchingConfig(num_blocks=2, max_batch_tokens=16, max_requests_per_batch=2)
    engine, requests = OnlineEngine(model, config, None, lambda _: None, method), [Request("", [5], n) for n in (3, 6)]
    monkeypatch.setattr(online, "has_kernels", lambda _: True)
    with using("triton"):
        engine.warm_up(capture=True)
        assert_nothing_held(engine)
        log.clear()
        for request in requests:
            engine.scheduler.add(request)
        while engine.busy:
            engine.step()
    assert set(log) == {"replay"}
    assert_greedy(model, [5], requests[1].generated)


def test_the_budget_counts_a_window_by_slots_and_a_whole_context_by_pages(model, drafting, monkeypatch):
    """A page takes 16 KiB in the model's attention layer, and as much in each of the drafter's two."""
    monkeypatch.setattr(budget, "free_bytes", lambda _: 2**28)
    config = ContinuousBatchingConfig(max_requests_per_batch=8)
    plain, dspark, dflash = (
        OnlineEngine(model, config, None, None, kind and drafting(kind)[0]).budget
        for kind in (None, "dspark", "dflash")
    )
    assert dspark.pages == plain.pages - 2 * plain.slots and dflash.pages == plain.pages // 3
