"""A setting means the same in generate() and in a request. transformers' processors and a forward define it."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import (
    ContinuousBatchingConfig,
    GenerationConfig,
    GenerationMixin,
    StoppingCriteria,
    WatermarkingConfig,
)

from modeling.runtime.runner import ModelRunner

from ..core.test_generation import letter_tokenizer
from ..drafting.helpers import CONSTANT, LOOKUP, perturbed, with_head
from ..ops.compare import DEVICE
from ..tiny import TINY, tiny_model, using
from .test_batching import ask, prompt

TOKENIZER = letter_tokenizer(32)
# In transformers 5.17, `exponential_decay_length_penalty` gives NaN while the end token is banned.
_SLOW = [pytest.mark.slow, pytest.mark.once]


class SumEndsIn(StoppingCriteria):
    def __call__(self, ids, scores):
        return ids.sum(dim=1) % 7 == 0


def draw_settings(rng, ids, likely):
    """`likely` is what the model would write without settings, so that bans and ends take effect."""
    start = rng.randrange(1, len(likely) - 2)
    pair, some = likely[start : start + 2], rng.sample(likely, 2)
    fast = {
        "repetition_penalty": rng.choice([0.7, 1.6]), "suppress_tokens": some, "min_new_tokens": rng.randint(2, 7),
        "min_length": len(ids) + 4, "sequence_bias": [[[likely[0] or 1], -1.5], [[rng.randrange(3, 96)], 2.5]],
    }  # fmt: skip
    slow = {
        "bad_words_ids": [pair, likely[:1]], "no_repeat_ngram_size": rng.randint(1, 2), "forced_eos_token_id": 2,
        "begin_suppress_tokens": likely[:1], "encoder_repetition_penalty": 1.8, "encoder_no_repeat_ngram_size": 1,
        "exponential_decay_length_penalty": (3, 1.5), "renormalize_logits": True, "remove_invalid_values": True,
        "stop_strings": [TOKENIZER.decode(pair)], "stopping_criteria": [SumEndsIn()],
        "logits_processor": [lambda ids, scores: scores.roll(int(ids[0, -1]) % 2, dims=1)],
        "prefix_allowed_tokens_fn": lambda _, ids: list(range(len(ids) % 2, 96, 2)),
        "watermarking_config": WatermarkingConfig(bias=3.0),
    }  # fmt: skip
    cuts = {"temperature": rng.choice([0.3, 1.4]), "top_k": rng.randint(1, 9), "top_p": 0.8, "min_p": 0.2}
    settings = {"do_sample": rng.random() < 0.5, "eos_token_id": [2, rng.choice(likely)]}
    settings |= rng.sample(list(fast.items()), rng.randint(0, 3))
    settings |= rng.sample(list(slow.items()), rng.choice([0, 0, 1, 3]))
    if settings["do_sample"]:
        settings |= {"top_k": 0, **dict(rng.sample([*cuts.items(), ("typical_p", 0.9)], rng.randint(0, 3)))}
    length = {"max_new_tokens": 8} if rng.random() < 0.7 else {"max_length": len(ids) + 8}
    return settings | length | ({"tokenizer": TOKENIZER} if "stop_strings" in settings else {})


def generate(model, ids, **settings):
    torch.manual_seed(5)
    ids = torch.tensor([ids], device=DEVICE)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)


@torch.no_grad()
def logits_of(model, ids):
    with using("torch"):
        return model(torch.tensor([ids], device=DEVICE), use_cache=False).logits[0]


def defined_logprobs(model, ids, tokens, settings):
    """Returns the log-probabilities (tokens, vocabulary) after the settings, and checks where the text ends."""
    with mock.patch.object(GenerationMixin, "_sample") as loop:
        generate(model, ids, use_cache=False, **settings)
    _, processors, criteria, *_ = loop.call_args.args
    text, places = torch.tensor([ids + tokens], device=DEVICE), range(len(ids), len(ids) + len(tokens))
    ends = [bool(criteria(text[:, : place + 1], None)) for place in places]
    assert ends == [False] * (len(tokens) - 1) + [True]
    logits = logits_of(model, ids + tokens)
    return torch.cat([processors(text[:, :place], logits[None, place - 1]) for place in places]).log_softmax(-1).cpu()


def assert_reports(tokens, logprobs, tops, want, top):
    assert logprobs == pytest.approx(want[range(len(tokens)), tokens].tolist(), abs=2e-3)
    for found, row in zip(tops, want, strict=True):
        best = [value for value in row.topk(top).values.tolist() if value > -torch.inf]
        assert list(found.values()) == pytest.approx(best, abs=2e-3) == row[list(found)].tolist()


def answers(model, requests, *arguments, **options):
    """Runs pairs of a prompt and its settings side by side."""
    with model.continuous_batching_context_manager(*arguments, **options) as manager:
        with manager.together():
            names = [manager.add_request(ids, **settings) for ids, settings in requests]
        return [manager.get_result(name, timeout=100) for name in names]


@pytest.mark.parametrize("seed", [*range(7), *(pytest.param(seed, marks=_SLOW) for seed in range(7, 35))])
def test_random_settings_give_the_same_tokens_and_logprobs_everywhere(seed, rounds):
    rng, name = random.Random(seed), list(TINY)[seed % len(TINY)]
    model = with_head() if name == "nemotron_h-moe" else tiny_model(name).to(DEVICE)
    drafts, assistant = {"num_assistant_tokens": rng.randint(1, 4), **CONSTANT}, None
    if name == "nemotron_h-moe":
        drafts["use_mtp"] = True
    elif rng.random() < 0.3:
        drafts = LOOKUP
    else:
        assistant = perturbed(model, 0.01)
    prompts = [prompt(20, seed)[: rng.choice([1, 6, 20])] for _ in range(3)]
    likely = [output.generated_tokens for output in model.generate_batch(prompts, max_new_tokens=8).values()]
    cases = [(ids, draw_settings(rng, ids, own)) for ids, own in zip(prompts, likely)]
    batching = ContinuousBatchingConfig(max_batch_tokens=rng.choice([8, 64]), use_async_batching=rng.random() < 0.7)
    requests = [(ids, {**settings, "logprobs": 3, "prompt_logprobs": 2, "seed": seed}) for ids, settings in cases]
    plain, drafted = (
        answers(model, requests, config, continuous_batching_config=batching, assistant_model=drafter)
        for config, drafter in ((None, None), (GenerationConfig(**drafts), assistant))
    )
    for (ids, settings), one, other in zip(cases, plain, drafted):
        assert (one.error, other.error, one.generated_tokens) == (None, None, other.generated_tokens), settings
        want, own = defined_logprobs(model, ids, one.generated_tokens, settings), logits_of(model, ids).log_softmax(-1)
        for output in (one, other):
            assert_reports(output.generated_tokens, output.logprobs, output.top_logprobs, want, 3)
            assert_reports(ids[1:], output.prompt_logprobs[1:], output.prompt_top_logprobs[1:], own[:-1].cpu(), 2)

        text = generate(model, ids, use_cache=False, **settings)[0].tolist()  # by transformers' own loop
        assert generate(model, ids, **settings)[0].tolist() == text, settings
        settings = {**settings, **drafts, "assistant_model": assistant}
        scored = generate(model, ids, **settings, output_scores=True, return_dict_in_generate=True)
        assert scored.sequences[0].tolist() == text, settings
        want = defined_logprobs(model, ids, text[len(ids) :], cases[plain.index(one)][1])
        torch.testing.assert_close(torch.cat(scored.scores).log_softmax(-1).cpu(), want, atol=2e-3, rtol=1e-5)
        if not settings["do_sample"]:
            assert generate(model, ids, **settings)[0].tolist() == text == ids + one.generated_tokens, settings
    assert rounds


@pytest.fixture(scope="module")
def model():
    return tiny_model("nemotron_h", hybrid_override_pattern="M*", max_position_embeddings=64).to(DEVICE)


def tokens_of(outputs):
    return [output.generated_tokens for output in outputs.values()]


def test_a_temperature_samples_from_all_tokens_unless_someone_set_a_cut(model):
    def drawn(*arguments, **settings):
        outputs = model.generate_batch([[5]], *arguments, max_new_tokens=1, temperature=1e4, n=200, **settings)
        return len({tokens[0] for tokens in tokens_of(outputs)})

    assert drawn() > 70 and drawn(GenerationConfig(top_k=3)) == 3 and drawn(do_sample=False) == 1


def test_each_request_has_its_own_n_and_its_copies_differ(model, read):
    with model.continuous_batching_context_manager() as manager:
        for name, copies in (("a", 3), ("b", 1), ("c", 3)):
            manager.add_request(prompt(20), name, max_new_tokens=6, n=copies, temperature=2.0, seed=1)
    texts = {output.request_id: tuple(output.generated_tokens) for output in manager}
    assert sorted(texts) == ["a", "a__child#0", "a__child#1", "b", "c", "c__child#0", "c__child#1"]
    assert len(set(texts.values())) == 3 and texts["a"] == texts["c"] and sum(read) == 19 + 7 * 6


def test_cancelling_a_request_cancels_its_copies_after_one_has_gone(model):
    with model.continuous_batching_context_manager() as manager:
        name = manager.add_request([5], max_new_tokens=10**5, n=3, streaming=True)
        manager.cancel_request(f"{name}__child#1")
        assert manager.get_result(f"{name}__child#0", timeout=60).generated_tokens
        manager.cancel_request(name)
    assert not list(manager)


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor])
def test_banned_tokens_may_come_in_any_container(model, kind):
    outputs = model.generate_batch([[5]], max_new_tokens=2, suppress_tokens=kind(range(1, 96)))
    assert tokens_of(outputs) == [[0, 0]]


@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings_leave_generate_on_our_own_loops(model, beams, said):
    settings = {"max_new_tokens": 6, "num_beams": beams, "tokenizer": TOKENIZER}
    settings["stop_strings"] = TOKENIZER.decode(generate(model, [5], **settings)[0, 2:4])
    want = generate(model, [5], use_cache=False, **settings).tolist()
    with mock.patch.multiple(GenerationMixin, _sample=None, _beam_search=None):
        assert generate(model, [5], **settings).tolist() == want
    assert not said("`tokenizer`")


def test_openais_bias_and_penalties_count_only_the_generated_tokens(model):
    ids, settings = prompt(9), {"frequency_penalty": 0.7, "presence_penalty": -3.0, "max_new_tokens": 10, "logprobs": 2}
    for drafts in ({}, LOOKUP):
        (output,) = model.generate_batch([ids], logit_bias={ids[0]: 4, 9: -torch.inf}, **settings, **drafts).values()
        tokens = output.generated_tokens
        logits, chosen = logits_of(model, ids + tokens)[8:-1].cpu(), torch.eye(96)[tokens]
        counts, logits[:, ids[0]], logits[:, 9] = chosen.cumsum(0) - chosen, logits[:, ids[0]] + 4, -torch.inf
        want = (logits - 0.7 * counts + 3.0 * (counts > 0)).log_softmax(-1)
        assert_reports(tokens, output.logprobs, output.top_logprobs, want, 2)
        assert tokens == want.argmax(-1).tolist() and counts.max() > 1


def test_raw_logprobs_are_the_models_own_beside_a_request_whose_are_not(model):
    settings = {"max_new_tokens": 4, "logprobs": 2, "top_k": 1, "repetition_penalty": 2.0}
    raw, cut = answers(model, [(prompt(5), {**settings, "raw_logprobs": raw}) for raw in (True, False)])
    want = logits_of(model, prompt(5) + raw.generated_tokens)[4:-1].log_softmax(-1).cpu()
    assert_reports(raw.generated_tokens, raw.logprobs, raw.top_logprobs, want, 2)
    assert cut.top_logprobs == [{token: 0.0} for token in raw.generated_tokens]


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=[pytest.mark.slow, pytest.mark.once])])
def test_a_prompt_is_scored_although_the_prefix_cache_holds_it(model, backend):
    ids, batching = prompt(40), ContinuousBatchingConfig(max_batch_tokens=16)
    want = logits_of(model, ids)[:-1].log_softmax(-1).cpu()
    with using(backend), model.continuous_batching_context_manager(continuous_batching_config=batching) as manager:
        assert ask(manager, ids, max_new_tokens=1).prompt_logprobs is None
        for first, cached in ((1, 0), (23, 0), (24, 23), (39, 23), (40, 39)):
            output = ask(manager, ids, max_new_tokens=1, prompt_logprobs=2, prompt_logprobs_from=first)
            assert output.cached_tokens == cached and output.prompt_logprobs[:first] == [None] * first
            scores = output.prompt_logprobs[first:], output.prompt_top_logprobs[first:]
            assert_reports(ids[first:], *scores, want[first - 1 :], 2)


def test_a_prompts_scores_survive_preemption(model, read):
    prompts, batching = [prompt(60, seed) for seed in range(4)], ContinuousBatchingConfig(num_blocks=1)
    outputs = model.generate_batch(prompts, None, batching, max_new_tokens=9, prompt_logprobs=1)
    assert sum(read) > 4 * 68
    for ids, output in zip(prompts, outputs.values()):
        want = logits_of(model, ids)[:-1].log_softmax(-1).cpu()
        assert_reports(ids[1:], output.prompt_logprobs[1:], output.prompt_top_logprobs[1:], want, 1)


def after(generated):
    """A grammar that is free at every third token, and else wants the last token's remainder by three."""
    return np.arange(96) % 3 == generated[-1] % 3 if len(generated) % 3 else None


def as_bits(generated):
    return None if (mask := after(generated)) is None else np.packbits(mask, bitorder="little").view(np.int32)[None]


@pytest.mark.parametrize("drafts", [False, True])
def test_a_token_mask_means_what_generates_allowed_tokens_mean(model, drafts, rounds):
    def allowed(_, text):
        return list(range(96)) if (mask := after(text[9:].tolist())) is None else np.flatnonzero(mask).tolist()

    def as_tensor(generated):
        assert all(after(generated[:at]) is None or after(generated[:at])[t] for at, t in enumerate(generated))
        return None if (mask := after(generated)) is None else torch.from_numpy(mask)

    ids, settings = prompt(9), {"max_new_tokens": 12, "logprobs": 2}
    requests = [(ids, {**settings, "token_mask": mask}) for mask in (after, None, as_bits, as_tensor)]
    options = {"continuous_batching_config": ContinuousBatchingConfig(use_async_batching=True)}
    config = GenerationConfig(num_assistant_tokens=3, **CONSTANT)
    first, free, *others = answers(model, requests, config, assistant_model=model if drafts else None, **options)
    constrained = {"max_new_tokens": 12, "prefix_allowed_tokens_fn": allowed}
    tokens = generate(model, ids, **constrained)[0, 9:].tolist()
    assert free.generated_tokens == generate(model, ids, max_new_tokens=12)[0, 9:].tolist() != tokens
    for output in (first, *others):
        assert (output.error, output.generated_tokens) == (None, tokens)
        assert_reports(
            tokens, output.logprobs, output.top_logprobs, defined_logprobs(model, ids, tokens, constrained), 2
        )
    assert bool(rounds) == drafts


@pytest.mark.parametrize("drafts", [{}, LOOKUP], ids=["plain", "drafts"])
@pytest.mark.parametrize("ahead", [False, True])
def test_a_requests_own_code_that_fails_costs_no_other_request(model, drafts, ahead, monkeypatch):
    def checked(runner, output, counts, ended):
        assert not counts[list(ended)].any(), "it would write into pages that are free"
        commit(runner, output, counts, ended)

    ids, settings, commit = prompt(9), {"max_new_tokens": 8}, ModelRunner.commit_drafts
    monkeypatch.setattr(ModelRunner, "commit_drafts", checked)
    faults = {
        "ZeroDivisionError": {"token_mask": lambda generated: None if len(generated) < 3 else 1 / 0},
        "a bool for each token": {"token_mask": lambda _: [5, 6]},
        "allow no token": {"token_mask": lambda generated: np.full(96, len(generated) < 2)},
        "TypeError": {"token_mask": lambda generated: len(1) if generated else None},
        "KeyError": {"logits_processor": [lambda text, scores: scores if text.shape[1] < 11 else {}[0]]},
        "IndexError": {"stopping_criteria": [lambda text, scores: text.shape[1] > 11 and [][0]]},
    }
    requests = [(ids, {**settings, **own}) for own in ({}, *faults.values(), {"no_repeat_ngram_size": 9})]
    batching = ContinuousBatchingConfig(use_async_batching=ahead)
    first, *failed, last = answers(model, requests, GenerationConfig(**drafts), continuous_batching_config=batching)
    assert (
        first.error is None
        and first.generated_tokens == last.generated_tokens == generate(model, ids, **settings)[0, 9:].tolist()
    )
    assert all(cause in output.error for cause, output in zip(faults, failed))


def test_guidance_and_the_place_of_a_prompt_mean_what_they_mean_in_generate(model):
    ids = torch.tensor([prompt(5), prompt(5, 1)], device=DEVICE)
    for settings in ({"guidance_scale": 3.0}, {"prefix_allowed_tokens_fn": lambda row, _: [10 + row, 20 + row]}):
        want = model.generate(ids, max_new_tokens=5, **settings)[:, 5:].tolist()
        assert tokens_of(model.generate_batch(ids.tolist(), max_new_tokens=5, **settings)) == want


def test_a_request_without_a_length_ends_with_the_context(model):
    short, full = model.generate_batch([prompt(60), prompt(64)]).values()
    assert (len(short.generated_tokens), short.finish_reason) == (
        4,
        "length",
    ) and "fill the model's context" in full.error


@pytest.mark.parametrize("settings", [{}, {"max_length": 11}, {"max_length": 11, "min_length": 10}], ids=str)
@pytest.mark.parametrize("in_config", [False, True])
def test_lengths_mean_the_same_when_paged(model, settings, in_config):
    ids = torch.tensor([prompt(7), [0, 0, *prompt(5, 1)]], device=DEVICE)
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    settings = {**settings, "eos_token_id": int(model.generate(**inputs, max_new_tokens=1)[0, -1]), "pad_token_id": 0}
    settings = {"generation_config": GenerationConfig(**settings)} if in_config else settings
    paged = model.generate(**inputs, **settings, cache_implementation="paged")
    assert paged[0].tolist() == model.generate(**inputs, **settings).tolist()


@pytest.mark.parametrize("name, value", [("logprobs", 1), ("prompt_logprobs", 0), ("streamer", mock.Mock())])
def test_what_a_paged_generate_cannot_return_is_refused(model, name, value):
    with pytest.raises(ValueError, match=name):
        generate(model, [5], max_new_tokens=1, cache_implementation="paged", **{name: value})


@pytest.mark.parametrize("sampling", [False, True])
def test_generate_raises_where_no_token_is_allowed(model, sampling):
    with pytest.raises(RuntimeError, match="allow no token"):
        generate(model, [5], max_new_tokens=3, do_sample=sampling, suppress_tokens=list(range(96)))
