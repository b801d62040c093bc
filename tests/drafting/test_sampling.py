"""Sampled texts follow the model's own distribution, whatever is drafted. A broken rule of acceptance is noticed."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
)

from modeling.runtime.decoding import Loop
from modeling.runtime.drafting import judges

from ..ops.compare import DEVICE
from ..tiny import tiny_model
from .helpers import CONSTANT

pytestmark = pytest.mark.once
VOCABULARY, LENGTH, PROMPT = 4, 3, [1, 3]


@pytest.fixture(params=["sound", "broken"])
def broken(request, monkeypatch):
    if request.param == "broken":
        monkeypatch.setattr(judges, "agreeing", lambda tokens, drafts: torch.ones_like(drafts, dtype=torch.bool))
    return request.param == "broken"


def fits(samples, logits_of, processors):
    """Pearson's test against the exact probability of each text, at a level of one in ten thousand."""
    texts = list(itertools.product(range(VOCABULARY), repeat=LENGTH))
    ids = torch.tensor([[*PROMPT, *text] for text in texts], device=DEVICE)
    logits, expected = logits_of(ids), torch.full((len(texts),), float(len(samples)), device=DEVICE)
    for at in range(len(PROMPT), ids.shape[1]):
        expected *= processors(ids[:, :at], logits[:, at - 1]).softmax(-1).gather(1, ids[:, at, None])[:, 0]
    counts, expected = Counter(map(tuple, samples)), expected.cpu()
    observed, rare = torch.tensor([counts[text] for text in texts]), expected < 5
    if observed[expected == 0].any():
        return False
    observed, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (observed, expected))
    statistic = ((observed - expected) ** 2 / expected.clamp(min=1)).sum()
    return torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2) > 1e-4


@torch.no_grad()
def test_rows_that_go_at_their_own_speed(broken, rounds):
    """The second and third token come from a round."""
    model = tiny_model("nemotron_h", hybrid_override_pattern="M*", vocab_size=VOCABULARY).to(DEVICE)
    ids, settings = torch.tensor([PROMPT] * 1500, device=DEVICE), {"do_sample": True, "temperature": 0.8, "top_k": 3}
    texts = model.generate(ids, max_new_tokens=LENGTH, prompt_lookup_num_tokens=2, **settings, **CONSTANT)
    processors = LogitsProcessorList([TemperatureLogitsWarper(0.8), TopKLogitsWarper(3)])
    assert fits(texts[:, len(PROMPT) :].tolist(), lambda ids: model(ids).logits, processors) != broken
    assert broken or set(rounds[0][1]) == {0, 1, 2}


def test_a_processor_that_reads_the_text(broken):
    """Such rows go together, so each sample needs a call of its own. A table of bigrams stands in for the model."""
    table, samples = torch.randn(VOCABULARY, VOCABULARY).to(DEVICE), []
    processors = LogitsProcessorList([RepetitionPenaltyLogitsProcessor(2.0), TemperatureLogitsWarper(0.8)])
    criteria = StoppingCriteriaList([MaxLengthCriteria(len(PROMPT) + LENGTH)])
    loop = Loop(SimpleNamespace(private=True), processors, criteria, GenerationConfig(do_sample=True), None, None)
    prompt, drafts = torch.tensor([PROMPT], device=DEVICE), torch.tensor([[2, 0]], device=DEVICE)
    for _ in range(600):
        judge, last = judges.judge_for(loop, prompt, VOCABULARY, stateful=False), prompt[:, -1:]
        while judge.room:
            last = judge.choose(table[torch.cat([last, drafts], dim=1)], drafts).last
            judge.collect()
        samples.append(judge.result().sequences[0, len(PROMPT) :].tolist())
    assert fits(samples, lambda ids: table[ids], processors) != broken
