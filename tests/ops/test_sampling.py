"""Both forms of sampling against transformers' warpers and torch.multinomial's rule."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from modeling.ops.sampling import torch_form
from modeling.ops.sampling.entry import sample
from modeling.ops.sampling.settings import NO_TOKEN, Needs, pack_settings

from ..tiny import using
from .compare import DEVICE

ON_GPU = DEVICE.type == "cuda"


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    if request.param == "triton" and not ON_GPU:
        monkeypatch.setattr("modeling.ops.sampling.kernels.BLOCK", 32)
    with using(request.param):
        yield request.param


def packed(rows, seeds=None, positions=None):
    seeds, positions = seeds or range(len(rows)), positions or [0] * len(rows)
    table = [(*pack_settings(*row, seed), position) for row, seed, position in zip(rows, seeds, positions)]
    return torch.tensor(table, dtype=torch.int32, device=DEVICE)


@mock.patch("torch.sort", partial(torch.sort, stable=True))
def warped(logits, temperature, top_k, top_p, min_p):
    """In float64, and by a stable sort, as on a GPU. The CPU's own leaves the order of ties open."""
    scores = logits[None].double().cpu()
    if temperature:
        scores = TemperatureLogitsWarper(temperature)(None, scores)
        scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
        scores = TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
        scores = MinPLogitsWarper(min_p)(None, scores)
    return scores[0].log_softmax(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_tokens_and_log_probabilities_are_those_of_transformers_warpers(backend, dtype):
    """Row 1 has many ties, row 2 banned tokens, and row 3 both zeros. The scores are a slice, as of a padded head."""
    rng, size = random.Random(0), 100_003 if ON_GPU else 75
    rows = [(0.0, 3, 0.5, 0.0), (1.0, 0, 0.57, 0.0), (0.7, 10**6, 0.9, 0.0), (2.0, 40, 0.0, 0.0), (0.6, 5, 1.0, 0.3)]
    rows += [(rng.uniform(0.3, 2), rng.choice([0, 20]), rng.uniform(0.5, 1), 0.0) for _ in range(20 if ON_GPU else 1)]
    logits = 3 * torch.randn(len(rows), size + 5, device=DEVICE)
    logits[1], logits[2, ::2], logits[3, :8] = logits[1].div(3).round(), -torch.inf, torch.tensor([0.0, -0.0] * 4)
    logits, noise = logits.to(dtype)[:, :size], torch.empty(len(rows), size, device=DEVICE).exponential_()
    tokens, logprobs, top = (x.cpu() for x in sample(logits, packed(rows), Needs(True, True, True, 4), noise))
    assert sample(logits, packed(rows), Needs(True, True, True), noise).tokens.tolist() == tokens.tolist()
    for index, row in enumerate(rows):
        want = warped(logits[index], *row)
        assert tokens[index] == (want - noise[index].log().cpu() if row[0] else want).argmax(), row
        expected = torch.cat([want[tokens[index, None]], want.topk(4).values]).float()
        torch.testing.assert_close(logprobs[index], expected, atol=1e-3, rtol=0)
        finite = expected[1:].isfinite()
        torch.testing.assert_close(want[top[index][finite]].float(), expected[1:][finite], atol=1e-3, rtol=0)


def test_given_targets_it_reports_theirs(backend):
    logits, targets = torch.randn(2, 75, device=DEVICE), torch.tensor([74, 3], device=DEVICE)
    choice = sample(logits, packed([(0, 0, 1, 0)] * 2), Needs(logprobs=0), targets=targets)
    torch.testing.assert_close(choice.logprobs, logits.log_softmax(-1).gather(1, targets[:, None]))


def test_only_a_row_without_a_valid_choice_fails(backend):
    logits = torch.zeros(5, 75, device=DEVICE)
    logits[0, 70], logits[1], logits[2:4, 40], logits[4, [9, 50]] = torch.nan, -torch.inf, torch.inf, 99.0
    rows = [(0, 0, 1, 0), (1, 2, 0.5, 0), (1, 2, 0.5, 0), (0, 0, 1, 0), (0, 0, 1, 0)]
    assert sample(logits, packed(rows), Needs(True, True, True, 1)).tokens.tolist() == [NO_TOKEN] * 3 + [40, 9]


def test_a_token_drawn_before_the_cut_is_drawn_again_unless_the_cut_keeps_it():
    """Half the rows have ties at the cut, and a top-p of 0.5 rejects about half of the first draws."""
    rows = [(1.0, top_k, 0.5, 0.0) for top_k in (0, 0, 30, 30) * 2]
    logits = torch.randn(8, 40, device=DEVICE).half().float()
    logits[::2], noise = logits[::2].round(), torch.empty(8, 40, device=DEVICE).exponential_()
    with using("torch"):
        want = sample(logits, packed(rows), Needs(True, True, True), noise).tokens.tolist()
    assert want != (logits - noise.log()).argmax(dim=1).tolist()
    with using("triton"):
        assert sample(logits.half(), packed(rows), Needs(True, True, True), noise).tokens.tolist() == want


def test_both_forms_make_the_same_noise_from_a_seed_and_a_position():
    settings, logits = packed([(1, 0, 1, 0)] * 4, [5, 5, 2**64 - 1, 2**32 + 5], [0, 1, 0, 0]), torch.zeros(4, 3000)
    with using("torch"):
        want = sample(logits.to(DEVICE), settings, Needs(draws=True)).tokens.tolist()
    with using("triton"):
        assert sample(logits.to(DEVICE), settings, Needs(draws=True)).tokens.tolist() == want
    assert len(set(want)) == 4


def fits(tokens, probabilities):
    """Pearson's test, at a level of one in ten thousand. Rare tokens count as one."""
    observed, expected = tokens.cpu().bincount(minlength=len(probabilities)), probabilities * len(tokens)
    if observed[expected == 0].any():
        return False
    observed, expected = (torch.cat([x[expected >= 5], x[expected < 5].sum()[None]]) for x in (observed, expected))
    statistic = ((observed - expected) ** 2 / expected.clamp(min=1)).sum()
    return torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2) > 1e-4


@pytest.mark.parametrize("vary", ["seeds", "positions"])
def test_seeded_top_p_follows_the_exact_distribution(vary):
    """A GPU draws by the kernels, at a real vocabulary's size. The test can tell top-p from a slightly wider one."""
    size, count, calls = (131072, 2000, 50) if ON_GPU else (64, 20000, 1)
    logits, row, tokens = (2 * torch.randn(size, device=DEVICE)).bfloat16(), (0.6, 0, 0.95, 0.0), []
    for call in range(calls):
        numbers = list(range(call * count, (call + 1) * count))
        settings = packed([row] * count, **{"seeds": [7] * count, vary: numbers})
        tokens.append(sample(logits.expand(count, -1), settings, Needs(draws=True, top_p=True)).tokens)
    assert fits(torch.cat(tokens), warped(logits, *row).exp())
    assert not fits(torch.cat(tokens), warped(logits, 0.6, 0, 0.97, 0.0).exp())


@pytest.mark.parametrize("seed", range(4))
def test_sorting_only_the_candidates_cuts_as_sorting_all_does(seed):
    """bfloat16 makes many ties, and some tokens are banned."""
    generator = torch.Generator().manual_seed(seed)
    scores = (torch.randn(6, 3000, generator=generator) * (1 + seed)).bfloat16().float()
    scores[:, ::7] = -torch.inf
    top_k, top_p = torch.tensor([0, 0, 0, 1, 40, 40 + 5000 * seed])[:, None], torch.tensor([1, 0.9, 0.01, 1, 0.8, 1])
    arguments = scores, scores - scores.amax(1, keepdim=True), top_k, top_p[:, None]
    few, whole = (cut(*arguments) | scores.isinf() for cut in (torch_form._cut_few, torch_form._cut))
    assert torch.equal(few, whole)
