"""Sampled texts follow the model's own distribution, whatever is drafted. A broken rule of acceptance is noticed."""

import itertools
from collections import Counter

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
)

from modeling.runtime import sampler
from modeling.state.cache_rows import CacheRows

from ..core.test_generation import letter_tokenizer
from ..ops.compare import DEVICE
from ..tiny import tiny_model
from .helpers import CONSTANT, block_drafter

pytestmark = pytest.mark.once
VOCABULARY, LENGTH, PROMPT = 4, 3, [1, 3]


@pytest.fixture(params=["sound", "broken"])
def broken(request, monkeypatch):
    if request.param == "broken":
        monkeypatch.setattr(sampler, "agreeing", lambda tokens, drafts: torch.ones_like(drafts, dtype=torch.bool))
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
    texts = model.generate(ids, max_new_tokens=LENGTH + 1, prompt_lookup_num_tokens=2, **settings, **CONSTANT)
    processors = LogitsProcessorList([TemperatureLogitsWarper(0.8), TopKLogitsWarper(3)])
    assert fits(texts[:, len(PROMPT) : -1].tolist(), lambda ids: model(ids).logits, processors) != broken
    assert broken or set(rounds[0][1]) == {0, 1, 2}


@pytest.mark.parametrize("drafter", ["lookup", "dspark"])
@torch.no_grad()
def test_requests_whose_penalty_reads_the_text(drafter, broken, rounds):
    """All but the first begin from a snapshot."""
    model = tiny_model("nemotron_h", hybrid_override_pattern="M*", vocab_size=VOCABULARY).to(DEVICE)
    settings = {"max_new_tokens": LENGTH, "temperature": 0.8, "repetition_penalty": 2.0, "n": 1000}
    block = block_drafter(model, pard_token=0, dflash_config={"causal": True})
    blocks = {"assistant_model": block, "num_assistant_tokens": 2}
    settings |= blocks if drafter == "dspark" else {"prompt_lookup_num_tokens": 2}
    outputs = model.generate_batch([PROMPT], **settings, **CONSTANT)
    processors = LogitsProcessorList([RepetitionPenaltyLogitsProcessor(2.0), TemperatureLogitsWarper(0.8)])
    texts = [output.generated_tokens for output in outputs.values()]
    assert rounds and fits(texts, lambda ids: model(ids).logits, processors) != broken


@pytest.mark.slow
@torch.no_grad()
def test_a_drafter_with_a_larger_vocabulary(spy):
    """Its first four ids are tokens that the model lacks, so the same token has another id in each."""
    model, draft = (tiny_model("nemotron_h", hybrid_override_pattern="*", vocab_size=n).to(DEVICE) for n in (4, 8))
    options = {"tokenizer": letter_tokenizer(124), "assistant_tokenizer": letter_tokenizer(120), "do_sample": True}
    draft.generation_config.num_assistant_tokens = 2
    ids, rollbacks = torch.tensor([PROMPT], device=DEVICE), spy((CacheRows, "roll_back"))
    texts = [model.generate(ids, max_new_tokens=LENGTH, assistant_model=draft, **options) for _ in range(400)]
    samples = [text[0, len(PROMPT) :].tolist() for text in texts]
    assert rollbacks and fits(samples, lambda ids: model(ids).logits, LogitsProcessorList())
