"""Continuous batching with drafts: each request gets the tokens that it gets without them, and nothing stays held."""

import random

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from modeling.core.drafting import batching_method
from modeling.runtime.batching.online import OnlineEngine
from modeling.runtime.batching.outbox import Report
from modeling.runtime.drafting import speculator
from modeling.runtime.drafting.policy import DraftPolicy
from modeling.runtime.request import Request, SamplingParams

from ..ops.compare import DEVICE
from ..runtime.test_batching import assert_nothing_held, ended_into, prompt
from ..tiny import tiny_model
from .helpers import CONSTANT, perturbed, with_head

SAMPLINGS = [
    SamplingParams(logprobs=0),
    SamplingParams(temperature=0.3, top_p=0.9, logprobs=2),
    SamplingParams(
        repetition_penalty=1.3, frequency_penalty=0.4, min_tokens=5, banned_early=frozenset(range(48)), logprobs=0
    ),
]


@torch.no_grad()
def play(model, method, seed, count=6, longest=58, most=12, cancels=True):
    """Requests arrive, share prefixes, end and are cancelled at random, with room for four pages. Returns outputs."""
    rng, ended = random.Random(seed), []
    config = ContinuousBatchingConfig(
        num_blocks=1, max_batch_tokens=40, max_requests_per_batch=3, use_async_batching=True, return_logprobs=True
    )
    engine, unsent = OnlineEngine(model, config, None, ended_into(ended), method), []
    for index in range(count):
        ids = prompt(longest, index % 2)[: rng.choice([1, longest // 2, longest, longest])]
        ends = frozenset(rng.sample(range(96), 4))
        unsent.append(Request(str(index), ids, rng.randint(most // 2, most), ends, SAMPLINGS[index % 3], index))
    victim = unsent[-1] if cancels else None
    while unsent or engine.busy:
        if unsent and rng.random() < 0.6:
            engine.scheduler.add(unsent.pop(0))
        if victim and len(victim.generated) > 2 and not victim.ended:
            engine.end(victim, "cancelled")
        if rng.random() < 0.05:
            engine.expect_changes()
            engine.scheduler.release_memory()
        engine.step()
    assert_nothing_held(engine)
    return {request.id: Report.of(request).output() for request in ended if request is not victim}


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, output in got.items():
        assert (output.generated_tokens, output.error) == (want[name].generated_tokens, None)
        assert output.logprobs == pytest.approx(want[name].logprobs, abs=1e-3)


@pytest.mark.once
@pytest.mark.parametrize(
    "name, drafter",
    [
        ("jamba", "assistant"),
        ("plamo2", "assistant"),
        ("kimi_linear", "lookup"),
        ("phi4flash", "lookup"),
        (None, "head"),
    ],
)
def test_random_traffic(name, drafter, monkeypatch, rounds):
    """A seeded request draws the same numbers with drafts, so sampled tokens are equal too."""
    model, counts = with_head() if name is None else tiny_model(name).to(DEVICE), random.Random(0)
    config = GenerationConfig(prompt_lookup_num_tokens=3 if drafter == "lookup" else None, use_mtp=drafter == "head")
    method = batching_method(model, config, perturbed(model, 0.01) if drafter == "assistant" else None)
    monkeypatch.setattr(DraftPolicy, "drafts", lambda *_: counts.choice([0, 1, 3, 3]))
    monkeypatch.setattr(speculator, "_MAX_UNREAD", 50)
    assert_same(play(model, method, len(drafter)), play(model, None, len(drafter)))
    accepted = [count for _, counts in rounds for count in counts]
    assert len(rounds) >= 4 and (drafter != "assistant" or {0, 1, 3} <= set(accepted))


def test_a_request_that_ends_amid_its_drafts_leaves_a_snapshot_for_the_next_turn(rounds):
    model, ids = tiny_model("nemotron_h", hybrid_override_pattern="M*").to(DEVICE), prompt(9)
    text = model.generate_batch([ids], max_new_tokens=12)["req_0"].generated_tokens
    settings = GenerationConfig(num_assistant_tokens=4, **CONSTANT)
    with model.continuous_batching_context_manager(settings, assistant_model=model) as manager:
        manager.add_request(ids, max_new_tokens=12, eos_token_id=text[7], streaming=True, record_timestamps=True)
        *_, last = manager.request_id_iter("req_0")
        assert last.generated_tokens == text[:8] and len(last.timestamps) == 8 and rounds == [(4, [4]), (4, [2])]
        assert manager.scheduler.prefixes.best(Request("", ids + text).key(20)).length == 9 + 7
        manager.add_request(ids + text[:8], max_new_tokens=4)
        assert manager.get_result("req_1").generated_tokens == text[8:]
