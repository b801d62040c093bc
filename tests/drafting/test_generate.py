"""generate() with drafts against generate() without them, in float32."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from modeling import HybridCache
from modeling.core.cache import CACHE_KEY
from modeling.runtime.drafting.drafters import Lookup
from modeling.runtime.drafting.policy import DraftPolicy

from ..core.test_generation import letter_tokenizer
from ..ops.compare import DEVICE
from ..tiny import TINY, random_ids, tiny_model
from .helpers import CONSTANT, LOOKUP, padded_prompt, perturbed, script, with_head

WRONG = {"right": lambda *_: False, "wrong": lambda *_: True, "partly": lambda seat, at: (at + seat) % 7 in (2, 5, 6)}


@pytest.fixture(scope="module")
def small():
    return tiny_model("nemotron_h", hybrid_override_pattern="M*").to(DEVICE)


@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_any_drafts_give_the_plain_tokens_and_the_plain_cache(name, monkeypatch, rounds):
    """The windows hold 6 or 7 tokens, and the cache needs a second page after 64."""
    model, prompt, more = tiny_model(name).to(DEVICE), padded_prompt(2, 59), random_ids(2, 3, 1).to(DEVICE)
    want = model.generate(**prompt, max_new_tokens=12, return_dict_in_generate=True)
    later = model(more, past_key_values=want[CACHE_KEY]).logits
    for kind, wrong in WRONG.items():
        script(monkeypatch, want.sequences, prompt["attention_mask"], wrong)
        rounds.clear()
        got = model.generate(**prompt, max_new_tokens=12, return_dict_in_generate=True, **LOOKUP)
        assert got.sequences.tolist() == want.sequences.tolist() and got[CACHE_KEY].get_seq_length() == 70
        torch.testing.assert_close(model(more, past_key_values=got[CACHE_KEY]).logits, later, atol=3e-4, rtol=0)
        assert len(rounds) in {"right": [3], "wrong": [11], "partly": range(4, 11)}[kind]
    rounds.clear()
    assert model.generate(**prompt, max_new_tokens=12, **LOOKUP).tolist() == want.sequences.tolist()
    assert any(len(set(accepted)) > 1 for _, accepted in rounds), "each row goes at its own speed"


@pytest.mark.parametrize("drafter", ["lookup", "assistant", "head"])
def test_each_drafter_in_a_padded_batch_whose_rows_end_apart(drafter, rounds, monkeypatch):
    """Rounds and plain steps take turns, so the drafter has to catch up."""
    model, prompt = with_head(), padded_prompt(4, 9)
    free = model.generate(**prompt, max_new_tokens=14)[:, 9:]
    settings = {"max_new_tokens": 14, "eos_token_id": [int(free[0, 2]), int(free[2, 5])], "pad_token_id": 1}
    want = model.generate(**prompt, **settings)
    options = {"lookup": LOOKUP, "assistant": {"assistant_model": copy.deepcopy(model)}, "head": {"use_mtp": True}}
    counts = itertools.cycle([2, 0, 0, 3, 1])
    monkeypatch.setattr(DraftPolicy, "drafts", lambda *_: next(counts))
    assert model.generate(**prompt, **settings, **{**CONSTANT, **options[drafter]}).tolist() == want.tolist()
    assert len(rounds[0][1]) == 4 > len(rounds[-1][1])
    if drafter == "assistant":  # it is the model itself, so it is wrong only if it has lost track of a text
        for (drafted, accepted), (_, later) in itertools.pairwise(rounds):
            assert accepted.count(drafted) >= len(later), "only a row that ends may accept fewer"


class Collected:
    def __init__(self):
        self.puts = []

    def put(self, tokens):
        self.puts.append(tokens.tolist())

    def end(self):
        self.puts.append("end")


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("stop", ["end token", "stop string", "length"])
@torch.no_grad()
def test_an_end_amid_accepted_drafts_cuts_text_stream_scores_and_cache(small, stop, rows, monkeypatch):
    prompt, tokenizer = padded_prompt(rows, 9), letter_tokenizer(32)
    free = small.generate(**prompt, max_new_tokens=12, repetition_penalty=1.3)
    ends = [row[12 + index : 14 + index] for index, row in enumerate(free.tolist())]
    settings = {
        "end token": {"eos_token_id": [end[0] for end in ends]},
        "stop string": {"stop_strings": [tokenizer.decode(end) for end in ends], "tokenizer": tokenizer},
        "length": {"max_new_tokens": 4},
    }[stop]
    settings = {"max_new_tokens": 12, "repetition_penalty": 1.3, **settings}
    settings.update(return_dict_in_generate=True, output_scores=True, output_logits=True)
    script(monkeypatch, free, prompt["attention_mask"], WRONG["right"], checked=False)
    streams = Collected(), Collected()
    want, got = (small.generate(**prompt, **settings, streamer=s, **o) for s, o in zip(streams, ({}, LOOKUP)))
    assert got.sequences.tolist() == want.sequences.tolist() and got.sequences.shape[1] < 16
    assert streams[0].puts == streams[1].puts
    torch.testing.assert_close((got.scores, got.logits), (want.scores, want.logits), atol=3e-4, rtol=0)
    later = [small(free[:, :2], past_key_values=out[CACHE_KEY]).logits for out in (got, want)]
    torch.testing.assert_close(*later, atol=3e-4, rtol=0)


def test_a_callers_processor_sees_the_calls_of_plain_sampling(small, rounds):
    def run(**options):
        calls = []
        torch.manual_seed(3)
        processor = [lambda ids, scores: calls.append(ids.tolist()) or scores]
        settings = {"max_new_tokens": 12, "do_sample": True, "temperature": 0.2, "logits_processor": processor}
        return small.generate(**padded_prompt(1, 9), **settings, **options).tolist(), calls

    assert run(assistant_model=perturbed(small), num_assistant_tokens=3, **CONSTANT) == run()
    assert len({accepted[0] for _, accepted in rounds}) > 1


def test_the_head_with_a_kept_cache_copies_and_embeddings():
    model, prompt, head = with_head(), padded_prompt(2, 9), {"use_mtp": True, "num_assistant_tokens": 2, **CONSTANT}
    want, cache = model.generate(**prompt, max_new_tokens=4), HybridCache()
    with torch.no_grad():
        model(**{name: tensor[:, :6] for name, tensor in prompt.items()}, past_key_values=cache)
        embeddings = {**prompt, "input_ids": None, "inputs_embeds": model.get_input_embeddings()(prompt["input_ids"])}
    assert model.generate(**prompt, max_new_tokens=4, past_key_values=cache, **head).tolist() == want.tolist()
    assert model.generate(**embeddings, max_new_tokens=4, **head).tolist() == want[:, 9:].tolist()
    copies = model.generate(**prompt, max_new_tokens=4, do_sample=True, top_k=1, num_return_sequences=2, **head)
    assert copies.tolist() == want.repeat_interleave(2, dim=0).tolist()


@pytest.mark.parametrize(
    "text, drafts",
    [
        ([1, 2, 3, 4, 9, 2, 5, 6, 1, 2], [3, 4, 9]),
        ([7, 1, 2, 7, 3, 4, 5, 7], [3, 4, 5]),
        ([9, 4, 5, 4], [5, 4, 5]),
        ([1, 2, 3, 4, *range(10, 400), 1], [2, 3, 4]),
    ],
    ids=["the longest match", "the latest match", "a loop", "a long text"],
)
def test_lookup_proposes_what_followed_before(text, drafts):
    lookup, text = Lookup(4, DEVICE), torch.tensor(text, device=DEVICE)
    lookup.read([2, 0], [text[-3:], text])
    lookup.forget(2)
    lookup.read([2], [text[:-2]])
    lookup.follow([2], torch.cat([text[-2:], text[:2]])[None], text.new_tensor([2]))
    assert lookup.propose([0, 2], 3).tolist() == [drafts] * 2


@pytest.mark.parametrize("kind", ["right", "wrong"])
def test_the_number_of_drafts_follows_their_acceptance(small, kind, monkeypatch, rounds):
    prompt = padded_prompt(1, 9)
    want = small.generate(**prompt, max_new_tokens=50)
    script(monkeypatch, want, prompt["attention_mask"], WRONG[kind])
    assert small.generate(**prompt, max_new_tokens=50, prompt_lookup_num_tokens=7).tolist() == want.tolist()
    assert len(rounds) < 10 and rounds[-1][0] == (7 if kind == "right" else 1)


def test_a_hook_on_a_layer_is_honoured_and_one_on_the_model_turns_drafts_off(said, rounds):
    model, prompt = tiny_model("jamba").to(DEVICE), {**padded_prompt(2, 9), "max_new_tokens": 4}
    plain = model.generate(**prompt).tolist()
    model.model.layers[1].register_forward_hook(lambda module, inputs, output: -output)
    assert model.generate(**prompt, **LOOKUP).tolist() == model.generate(**prompt).tolist() != plain and rounds
    rounds.clear()
    model.register_forward_hook(lambda module, inputs, output: setattr(output, "logits", -output.logits))
    assert model.generate(**prompt, **LOOKUP).tolist() == model.generate(**prompt).tolist() and not rounds
    assert said("decodes without drafts") == 1


def test_another_librarys_model_drafts_by_transformers_loop(small, said):
    config = LlamaConfig(
        vocab_size=96, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    llama, prompt = LlamaForCausalLM(config).to(DEVICE), {**padded_prompt(1, 9), "max_new_tokens": 4}
    assert small.generate(**prompt, assistant_model=llama).tolist() == small.generate(**prompt).tolist()
    assert said("transformers' own loop") == 1
    with pytest.raises(ValueError, match="hybridlm model with the same vocabulary"):
        small.generate_batch([[5]], assistant_model=llama)


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("kimi_k3", {"use_mtp": True}, "kimi_k3 model has none"),
        ("nemotron_h", {"use_mtp": True}, "its config declares no head"),
        ("jamba", {"prompt_lookup_num_tokens": 0}, "`prompt_lookup_num_tokens` is 0"),
        ("jamba", {**LOOKUP, "num_assistant_tokens_schedule": "often"}, "'often'. It must be one of"),
    ],
)
def test_refusals_come_before_anything_is_streamed(name, options, message):
    streamer = mock.Mock()
    with pytest.raises(ValueError, match=message):
        tiny_model(name).generate(random_ids(1, 3), max_new_tokens=2, streamer=streamer, **options)
    assert not streamer.mock_calls
