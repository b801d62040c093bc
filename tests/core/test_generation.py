"""Every mode of generate() against the same call without a cache."""

import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    GenerationConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    TextIteratorStreamer,
    pipeline,
)

from modeling import HybridCache
from modeling.core.cache import CACHE_KEY

from ..ops.compare import DEVICE
from ..tiny import TINY, close, lengths_at, random_ids, tiny_model, using


@pytest.fixture(scope="module", params=TINY)
def model(request):
    return tiny_model(request.param).to(DEVICE)


class OrderedTokenizer(PreTrainedTokenizerFast):
    """transformers cuts a drafter's head in the order of get_vocab(), and reads its logits in the order of the ids.

    The tokenizers library returns a new random order on every call, whatever the seeds.
    """

    def get_vocab(self):
        return dict(sorted(super().get_vocab().items(), key=lambda entry: entry[1]))


def letter_tokenizer(first, **options):
    letters = Tokenizer(models.BPE({chr(code): code - first for code in range(first, 128)}, []))
    letters.decoder = decoders.Fuse()
    return OrderedTokenizer(tokenizer_object=letters, **options)


@pytest.fixture(scope="module")
def tokenizer():
    return letter_tokenizer(32, pad_token=" ", padding_side="left")


def prompt(rows=2, time=11, seed=0):
    """Row 1 is padded on the left and in the middle."""
    ids = random_ids(rows, time, seed).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[1:, [0, 1, 5]] = 0
    return ids, mask


def run(model, ids, mask, new=8, **options):
    torch.manual_seed(7)
    return model.generate(ids, attention_mask=mask, max_new_tokens=new, **options)


def same(got, want):
    assert got.tolist() == want.tolist()


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [4, 5]},
    ],
    ids=["greedy", "sampling", "beams", "processors"],
)
def test_modes(model, mode):
    want = run(model, *prompt(), use_cache=False, **mode)
    for options in ({}, {"prefill_chunk_size": 4}, {"cache_implementation": "static"}):
        same(run(model, *prompt(), **mode, **options), want)


def test_inputs_embeds(model):
    ids, mask = prompt()
    embeddings = model.get_input_embeddings()(ids).detach().masked_fill(mask[..., None] == 0, torch.nan)
    for options in ({}, {"prefill_chunk_size": 4}):
        same(run(model, None, mask, inputs_embeds=embeddings, **options), run(model, ids, mask)[:, 11:])


def test_streamer_stop_strings_and_pipeline(model, tokenizer):
    ids, mask = prompt(rows=1)
    text = tokenizer.decode(run(model, ids, mask, use_cache=False)[0, 11:])
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run, model, ids, mask, streamer=streamer, stop_strings=[text[3:5]], tokenizer=tokenizer)
        assert "".join(streamer) == text[: text.index(text[3:5]) + 2]
        job.result()
    generator = pipeline(
        "text-generation", model, tokenizer=tokenizer, max_new_tokens=5, do_sample=False, device=DEVICE
    )
    assert generator(["Hello", "Hi"], batch_size=2) == [generator("Hello"), generator("Hi")]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}, {"prefill_chunk_size": 3}], ids=str)
def test_a_second_turn_in_a_batch_with_padding_between(model, mode):
    ids, mask = prompt()
    first = run(model, ids, mask, 4, return_dict_in_generate=True)
    more, more_mask = prompt(time=9, seed=1)
    talk = torch.cat([first.sequences, more], 1)
    talk_mask = torch.cat([mask, torch.ones_like(mask[:, :4]), more_mask], 1)
    want = run(model, talk, talk_mask, use_cache=False, num_beams=mode.get("num_beams", 1))
    lengths = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        same(run(model, talk, talk_mask, past_key_values=copy.deepcopy(first[CACHE_KEY]), **mode), want)
    assert sum(lengths) == 1 + 9 + 7, "the cached tokens were read again"
    same(run(model, talk[:, 14:], talk_mask, cache=first[CACHE_KEY], **mode), want[:, 14:])


def test_a_cache_that_the_input_contradicts_is_read_again(model):
    ids, mask = prompt()
    with torch.no_grad():
        whole, unpadded = (model(x, m, use_cache=True)[CACHE_KEY] for x, m in ((ids, mask), (ids[:, :8], None)))
    for cache in (whole, unpadded, whole):  # the last holds more than the input
        same(run(model, ids, mask, past_key_values=cache), run(model, ids, mask, use_cache=False))
    with pytest.raises(ValueError, match="Pass the whole conversation"):
        run(model, ids[:, 2:5], mask[:, 2:5], past_key_values=whole)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_turn_after_a_beam_search_follows_the_text_that_it_returned(beams):
    model, ids = tiny_model("plamo2").to(DEVICE), prompt()[0]
    first = run(model, ids, torch.ones_like(ids), 4, num_beams=3, return_dict_in_generate=True)
    talk = torch.cat([first.sequences, ids[:, :2]], 1)
    mask, options = torch.ones_like(talk), {"num_beams": beams, "past_key_values": first[CACHE_KEY]}
    with pytest.raises(ValueError, match="unfinished beams"):
        run(model, talk[:, 14:], mask, **options)
    same(run(model, talk, mask, **options), run(model, talk, mask, num_beams=beams, use_cache=False))


def test_prompt_lookup_and_assisted_decoding(model):
    ids = torch.arange(3, 96, device=DEVICE)[None]  # every token has a continuation to propose
    mask, draft = torch.ones_like(ids), copy.deepcopy(model)
    with torch.no_grad():
        for weight in draft.parameters():
            weight.mul_(1 + 0.15 * torch.randn_like(weight))
        head = model(ids[:, :50], use_cache=True)[CACHE_KEY]
    draft.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=3)
    want = run(model, ids, mask, 22, use_cache=False)
    for options in ({"prompt_lookup_num_tokens": 4}, {"assistant_model": draft}):
        same(run(model, ids, mask, 18, **options), want[:, :-4])
        out = run(model, ids, mask, 18, past_key_values=copy.deepcopy(head), return_dict_in_generate=True, **options)
        same(run(model, out.sequences, torch.ones_like(out.sequences), 4, past_key_values=out[CACHE_KEY]), want)
        assert not out[CACHE_KEY].is_recording_past()


@pytest.mark.parametrize("passed", ["whole", "new", "all cached", "nothing new", "new embeddings"])
@pytest.mark.parametrize("mode", ["greedy", "beams", "sampling", "chunks", "lookup", "assistant"])
def test_every_mode_with_every_way_to_pass_a_cache(mode, passed):
    model = tiny_model("plamo2" if mode in ("beams", "lookup") else "jamba").to(DEVICE)
    options = {
        "beams": {"num_beams": 2},
        "sampling": {"do_sample": True, "num_return_sequences": 2},
        "chunks": {"prefill_chunk_size": 2},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assistant": {"assistant_model": copy.deepcopy(model)},
    }.get(mode, {})
    drafting = mode in ("lookup", "assistant")
    ids, mask = (x[drafting:] for x in prompt())
    ids[:, 9:] = ids[:, 6:8]  # something to look up
    if passed == "nothing new":
        mask[-1, 7:] = 0
    want = run(model, ids, mask, 5, use_cache=False, **(options if mode in ("beams", "sampling") else {}))[:, -5:]
    cached = 11 if passed == "all cached" else 7
    with torch.no_grad():
        options["past_key_values"] = model(ids[:, :cached], mask[:, :cached], use_cache=True)[CACHE_KEY]
        if passed == "new embeddings":
            options["inputs_embeds"] = model.get_input_embeddings()(ids[:, 7:])
    given = {"new": ids[:, 7:], "nothing new": ids[:, 7:], "new embeddings": None}.get(passed, ids)
    if (mode, passed) == ("assistant", "new embeddings"):
        with pytest.raises(ValueError, match="draft model cannot read"):
            run(model, given, mask, 5, **options)
    else:
        same(run(model, given, mask, 5, **options)[:, -5:], want)


def test_drafting_ends_only_the_recording_that_it_began():
    model, (ids, mask), cache = tiny_model("jamba").to(DEVICE), prompt(rows=1), HybridCache()
    out = run(model, ids, mask, 3, past_key_values=cache, prompt_lookup_num_tokens=2)
    assert not cache.is_recording_past()
    cache.activate_past_recording()
    for options in ({}, {"prompt_lookup_num_tokens": 2}):
        out = run(model, out, torch.ones_like(out), 3, past_key_values=cache, **options)
    cache.crop(-5)
    same(run(model, out[:, :-4], torch.ones_like(out[:, :-4]), 4, past_key_values=cache), out)


def llama(vocabulary):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, eos_token_id=None, **sizes))


def test_drafting_for_another_librarys_model_with_another_vocabulary(tokenizer):
    """transformers then cuts the drafter's head, and wraps its embedding in a module that maps one token a call."""
    model, draft = llama(96).to(DEVICE), tiny_model("nemotron_h", vocab_size=100).to(DEVICE)
    draft.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=3)
    options = {"tokenizer": tokenizer, "assistant_tokenizer": letter_tokenizer(28)}
    got = run(model, *prompt(rows=1), do_sample=True, top_k=1, assistant_model=draft, **options)
    same(got, run(model, *prompt(rows=1)))


@pytest.mark.parametrize("library", ["ours", "transformers'"])
def test_a_drafter_with_another_vocabulary_samples_what_greedy_search_finds(library):
    """The two cut a text into different numbers of tokens, and the drafter has a letter that the model lacks."""

    def tokenizer(letters, merges):
        ids = {token: number for number, token in enumerate([*letters, *map("".join, merges)])}
        pieces = Tokenizer(models.BPE(ids, merges))
        pieces.decoder = decoders.Fuse()
        return PreTrainedTokenizerFast(tokenizer_object=pieces)

    pairs = list(itertools.product("abcdef", repeat=2))
    options = {"tokenizer": tokenizer("abcdef", pairs[30:]), "assistant_tokenizer": tokenizer("xabcdef", pairs[:20])}
    model = tiny_model("nemotron_h", hybrid_override_pattern="M*", vocab_size=12).to(DEVICE)
    draft = (tiny_model("jamba", vocab_size=27) if library == "ours" else llama(27)).to(DEVICE)
    draft.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=3)
    for ids in (random_ids(3, 30) % 11 + 1).to(DEVICE).split(1):
        got = run(model, ids, torch.ones_like(ids), do_sample=True, top_k=1, assistant_model=draft, **options)
        same(got, run(model, ids, torch.ones_like(ids)))


def test_early_exit_finds_kimi_k3s_inner_model():
    model = tiny_model("kimi_k3").to(DEVICE)
    same(run(model, *prompt(rows=1), 4, assistant_early_exit=2), run(model, *prompt(rows=1), 4))


def test_hidden_states_and_attentions(model):
    ids, mask = prompt()
    options = {"output_hidden_states": True, "output_attentions": True}
    out = run(model, ids, mask, 4, return_dict_in_generate=True, **options)
    mask = torch.cat([mask, torch.ones_like(mask[:, :3])], 1)
    with torch.no_grad():
        want = model(out.sequences[:, :-1], mask, use_cache=False, **options)
        bare = model(out.sequences[1:, :-1][:, mask[1].bool()], **options)
    assert len(want.hidden_states) == model.config.num_hidden_layers + 1
    for layer, states in enumerate(want.hidden_states):
        close(torch.cat([step[layer] for step in out.hidden_states], 1), states)
    for layer, weights in enumerate(want.attentions):
        real = mask[1].bool()
        torch.testing.assert_close(out.attentions[-1][layer], weights[:, :, -1:], atol=1e-4, rtol=0)
        torch.testing.assert_close(weights[1][:, real][:, :, real], bare.attentions[layer][0], atol=1e-4, rtol=0)
        assert not weights[1][:, :, ~real].any()


@pytest.mark.slow
@torch.no_grad()
def test_a_decode_step_compiles_whole(model):
    """With a mask, one of the steps is padding in one row."""
    (ids, mask), masked = prompt(time=70), model.config.model_type not in ("jamba", "kimi_k3")
    mask[1, 61] = int(not masked)
    want, graphs = model(ids, mask, use_cache=False).logits, []
    cache = model(ids[:, :58], mask[:, :58], use_cache=True)[CACHE_KEY]
    torch.compiler.reset()
    step = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for t in range(58, 63):
        got = step(ids[:, t : t + 1].clone(), mask[:, : t + 1].clone() if masked else None, **{CACHE_KEY: cache}).logits
        real = mask[:, t].bool()
        close(got[real, 0], want[real, t])
    assert 1 <= len(graphs) <= 2


def test_generate_on_a_forward_that_compiles_whole():
    model, graphs = tiny_model("nemotron_h", hybrid_override_pattern="M*").to(DEVICE), []
    want = run(model, *prompt(), use_cache=False)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend=lambda g, _: graphs.append(g) or g.forward)
    same(run(model, *prompt(), cache_implementation="static"), want)
    assert 1 <= len(graphs) <= 3


def test_phi4flash_sends_only_the_kept_positions_through_its_cross_decoder(monkeypatch):
    model = tiny_model("phi4flash").to(DEVICE)
    run(model, *prompt(rows=1, time=16), new=1)  # on a GPU this precompiles
    before, after = (lengths_at(layer, monkeypatch) for layer in model.model.layers[5:7])
    run(model, *prompt(rows=1, time=16), new=1)
    assert (before, after) == ([16], [1])


@pytest.mark.once
@torch.no_grad()
def test_the_last_mlp_reads_only_the_kept_positions_unless_it_holds_a_module_of_the_callers(monkeypatch):
    class Own(torch.nn.Sequential):
        pass

    model, ids = tiny_model("nemotron_h", hybrid_override_pattern="M-").to(DEVICE), prompt(rows=1, time=16)[0]
    want, last = model(ids).logits[:, -1:], model.backbone.layers[-1]
    lengths = lengths_at(last, monkeypatch)
    with using("triton"):
        for expected in (1, 16):
            close(model(ids, logits_to_keep=1).logits, want)
            assert lengths[-1] == expected
            last.mixer.up_proj = Own(last.mixer.up_proj)


def test_a_checkpoint_that_says_use_cache_false_still_generates_with_one():
    model = tiny_model("plamo2", use_cache=False).to(DEVICE)
    assert run(model, *prompt(), return_dict_in_generate=True)[CACHE_KEY].get_seq_length() == 18
    settings = GenerationConfig(use_cache=False, max_new_tokens=8, return_dict_in_generate=True)  # a pipeline's copy
    with mock.patch("transformers.generation.utils.logger") as logger:
        assert model.generate(prompt()[0], generation_config=settings)[CACHE_KEY].get_seq_length() == 18
    assert "use_cache" not in str(logger.mock_calls) and settings.use_cache is False


@pytest.mark.parametrize("kind", ["offloaded", "offloaded_static", "quantized"])
def test_other_caches_are_refused_by_name(kind):
    with pytest.raises(ValueError, match=f"{kind}.*is not supported"):
        run(tiny_model("jamba").to(DEVICE), *prompt(), cache_implementation=kind)


@pytest.mark.parametrize("seed", range(24))
def test_our_beam_search_equals_transformers(seed):
    rng, model = random.Random(seed), tiny_model("nemotron_h", hybrid_override_pattern="M*").to(DEVICE)
    ids, width = random_ids(rng.randint(1, 3), 4, seed).to(DEVICE), rng.randint(2, 4)
    free = model.generate(ids, max_new_tokens=5, num_beams=width, num_return_sequences=width)[:, 4:]
    options = {
        "max_new_tokens": 8, "num_beams": width, "num_return_sequences": rng.randint(1, width),
        "eos_token_id": rng.sample(free.unique().tolist(), rng.randint(0, 4)) or None,
        "pad_token_id": rng.randint(0, 1),
        "early_stopping": rng.choice([True, False, "never"]), "length_penalty": rng.choice([-0.5, 0.0, 1.0, 2.0]),
        "no_repeat_ngram_size": rng.choice([0, 2]), "return_dict_in_generate": True,
        "output_scores": rng.random() < 0.7, "output_logits": rng.random() < 0.5,
    }  # fmt: skip
    ours, stock = model.generate(ids, **options), model.generate(ids, **options, output_hidden_states=True)
    assert list(ours) == [key for key in stock if key != "hidden_states"]
    for key in ours.keys() - {CACHE_KEY, "scores", "logits"}:
        close(ours[key], stock[key])
    for key in ours.keys() & {"scores", "logits"}:  # which of the beams that have ended stay in their rows is a tie
        assert len(ours[key]) == len(stock[key])
        close(ours[key][:2], stock[key][:2])
    assert ours[CACHE_KEY].get_seq_length() == stock[CACHE_KEY].get_seq_length()
