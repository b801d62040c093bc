"""HybridCache against an uncached forward."""

import copy
import pickle
import random

import pytest
import torch
from transformers import DynamicCache, StaticCache

from modeling import HybridCache
from modeling.core.cache import CACHE_KEY, rows_of
from modeling.runtime import prefill

from ..ops.compare import DEVICE
from ..tiny import TINY, close, lengths_at, random_ids, tiny_model


def alone(model, ids, mask):
    """The logits of a row's real tokens, with no padding and no cache."""
    return model(ids[mask.bool()][None], use_cache=False).logits[0]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.once)])
@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_random_cuts_padding_reordering_and_rollback(name, seed):
    model, rng = tiny_model(name).to(DEVICE), random.Random(f"{name}{seed}")
    ids = mask = torch.zeros(2, 0, dtype=torch.long, device=DEVICE)
    cache, floor, checked = HybridCache(), None, 0
    for turn in range(36):
        action = rng.choice(["read", "read", "read", "crop", "crop", "rows", "copy"])
        if turn == 4 * seed:
            cache.activate_past_recording()
            floor = ids.shape[1]
        if action == "read" or not ids.shape[1]:
            time = rng.choice([1, 1, 1, 2, 5, 23, 55])
            new = random_ids(len(ids), time, rng.randrange(1000)).to(DEVICE)
            odds = [rng.choice([1, 1, 1, 0.6, 0]) for _ in ids]
            real = torch.tensor([[int(rng.random() < p) for _ in range(time)] for p in odds], device=DEVICE)
            ids, mask = torch.cat([ids, new], 1), torch.cat([mask, real], 1)
            tokens = {"input_ids": new} if rng.random() < 0.7 else {"inputs_embeds": model.get_input_embeddings()(new)}
            kept = rng.choice([0, 0, 1, 3])
            got = model(**tokens, attention_mask=mask, past_key_values=cache, logits_to_keep=kept).logits
            assert got.shape[1] == min(kept or time, time) and got.isfinite().all()
            for row, read in enumerate(mask.cumsum(1)[:, -got.shape[1] :]):
                if read.any():  # a padded position repeats the last real one, of whichever call
                    close(got[row, read > 0], alone(model, ids[row], mask[row])[read[read > 0] - 1])
                    checked += 1
        elif action == "crop" and floor is not None:
            count = min(rng.choice([0, 1, 2, 4, 9, 70]), ids.shape[1] - floor)
            cache.crop(-count)
            ids, mask = ids[:, : ids.shape[1] - count], mask[:, : ids.shape[1] - count]
        elif action == "rows":
            rows = torch.tensor([rng.randrange(2 * len(ids)) for _ in range(rng.randint(1, 3))], device=DEVICE)
            cache.batch_repeat_interleave(2)
            rng.choice([cache.reorder_cache, cache.batch_select_indices])(rows)
            ids, mask = ids[rows // 2], mask[rows // 2]
        elif action == "copy":
            cache, old = rng.choice([copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])(cache), cache
            model(random_ids(len(ids), 1).to(DEVICE), past_key_values=old)  # must not reach the copy
        assert cache.get_seq_length() == ids.shape[1]
    assert checked > 5


@pytest.mark.once
@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_a_long_prompt_in_pieces_equals_one_pass(name, monkeypatch, without_numba):
    model, ids = tiny_model(name), random_ids(3, 50)
    mask = torch.ones_like(ids)
    mask[0, :20], mask[1, 30:], mask[2, 10:35] = 0, 0, 0
    options = {"attention_mask": mask, "use_cache": False}
    want = model(ids, **options, output_hidden_states=True)
    close(want.logits[1, -1], want.logits[1, 29])
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 3 * 16)
    monkeypatch.setattr(prefill, "_MIN_CHUNK", 1)
    lengths = lengths_at(model.base_model.blocks[0], monkeypatch)
    got = model(ids, **options, output_hidden_states=True)
    assert lengths == [16, 16, 16, 2]
    close(got.hidden_states, want.hidden_states)
    close(model(ids, **options, logits_to_keep=4).logits, want.logits[:, -4:])


@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_a_packed_row_leaves_its_last_sample_in_the_cache(name):
    model, ids = tiny_model(name), random_ids(2, 25)
    positions = torch.tensor([[*range(10), *range(14)], [*range(21), *range(3)]])
    cache = model(ids[:, :24], position_ids=positions, use_cache=True)[CACHE_KEY]
    got = model(ids[:, 24:], past_key_values=cache).logits[:, 0]
    close(got, torch.cat([model(ids[:1, 10:]).logits[:, -1], model(ids[1:, 21:]).logits[:, -1]]))


@pytest.mark.once
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", TINY)
def test_the_kept_positions_of_packed_rows(name, padded, monkeypatch):
    """The last samples have 14, 3 and 24 tokens, or with padding 9, 3 and 2."""
    model, ids = tiny_model(name).to(DEVICE), random_ids(3, 24).to(DEVICE)
    positions = torch.tensor([[*range(10), *range(14)], [*range(21), *range(3)], [*range(24)]], device=DEVICE)
    mask = torch.ones_like(ids)
    if padded:
        mask[0, 19:], mask[1, :4], mask[2, :22] = 0, 0, 0
    options = {"attention_mask": mask, "position_ids": positions}
    whole, weight = model(ids, **options).logits, model.get_input_embeddings().weight
    reached = lengths_at(model.base_model.blocks[-1], monkeypatch)
    for kept, use_cache in ((1, True), (3, False), (4, True)):
        got, want = model(ids, **options, logits_to_keep=kept, use_cache=use_cache).logits, whole[:, -kept:]
        close(got, want)
        close(*(torch.autograd.grad(x.sin().mean(), weight, retain_graph=True) for x in (got, want)))
    assert reached == ([1, 3, 24] if name == "phi4flash" else [24] * 3)


@pytest.mark.parametrize(
    "name, numbers_a_token", [("phi4flash", 2 * 4 * 8), ("kimi_linear", 24 + 8), ("plamo2", 2 * 2 * 16)]
)
@torch.no_grad()
def test_only_one_shared_kv_the_latent_and_full_layers_grow(name, numbers_a_token):
    model = tiny_model(name)
    short, long = (model(random_ids(1, time), use_cache=True)[CACHE_KEY].nbytes for time in (60, 1024))
    assert long - short == 4 * numbers_a_token * (1024 + 64 - 64)  # a sixteenth spare, against the first 64 entries


@torch.no_grad()
def test_rollback_keeps_no_state_for_each_position():
    model, cache = tiny_model("nemotron_h"), HybridCache()
    cache.activate_past_recording()
    for time in (500, *[5] * 40):
        model(random_ids(1, time), past_key_values=cache, logits_to_keep=5)
        cache.crop(-3)
        assert rows_of(cache).pool.capacity <= 4 and rows_of(cache).replay < 40


@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_a_foreign_empty_cache_is_filled_in_place(name):
    model, ids = tiny_model(name), random_ids(1, 9)
    for cache in (DynamicCache(), DynamicCache(config=model.config), StaticCache(config=model.config, max_cache_len=4)):
        model(ids[:, :6], past_key_values=cache)
        close(model(ids[:, 6:], cache=cache).logits, model(ids).logits[:, 6:])
        assert cache and cache.get_seq_length() == 9


@torch.no_grad()
def test_misuse_is_refused_and_loses_nothing():
    model, ids = tiny_model("jamba"), random_ids(2, 9)
    cache, foreign = model(ids[:, :6], use_cache=True)[CACHE_KEY], DynamicCache()
    foreign.update(torch.ones(2, 2, 3, 8), torch.ones(2, 2, 3, 8), 0)
    rest, late_padding = ids[:, 6:], torch.tensor([[0] + [1] * 8] * 2)
    for message, call in {
        "DynamicCache is filled": lambda: model(rest, past_key_values=foreign),
        "A tuple is not supported": lambda: model(rest, past_key_values=((), ())),
        "activate_past_recording": lambda: cache.crop(-1),
        "another shape": lambda: tiny_model("nemotron_h")(rest, cache=cache),
        "2 rows and the input 1": lambda: model(rest[:1], cache=cache),
        r"Pass a mask of \(2, 9\)": lambda: model(rest, torch.ones(2, 7), cache=cache),
        "cannot forget a token": lambda: model(rest, late_padding, cache=cache),
        "pairs of tokens": lambda: model(rest, torch.ones(2, 1, 3, 9), cache=cache),
        "Packed samples": lambda: model(rest, position_ids=torch.tensor([[6, 0, 1]]), cache=cache),
        "at least one token": lambda: model(ids[:, :0], cache=cache),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(IndexError):
        model(rest + 1000, cache=cache)
    close(model(rest, cache=cache).logits, model(ids).logits[:, 6:])


@pytest.mark.parametrize("read, recording", [(0, False), (6, False), (6, True)])
@torch.no_grad()
def test_a_cache_that_an_interrupt_left_half_written_is_refused_until_reset(read, recording):
    model, ids, cache = tiny_model("jamba"), random_ids(1, 9), HybridCache()
    if recording:
        cache.activate_past_recording()
    if read:
        model(ids[:, :read], cache=cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(ids[:, read:], cache=cache)
    with pytest.raises(ValueError, match=r"interrupted.*cache.reset\(\)"):
        model(ids[:, read:], cache=cache)
    cache.reset()
    close(model(ids, cache=cache).logits, model(ids).logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_cache_filled_in_inference_mode_goes_on_outside_it(mode):
    model, ids = tiny_model("plamo2"), random_ids(1, 9)
    with torch.inference_mode():
        cache = model(ids[:, :5])[CACHE_KEY]
    with mode():
        got = [model(piece, cache=cache).logits for piece in ids[:, 5:].split([1, 3], 1)]
    close(torch.cat(got, 1), model(ids).logits[:, 5:])
