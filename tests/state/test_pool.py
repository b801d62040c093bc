"""Slots and pages: what is copied, what is shared, and what is given back."""

import copy

import pytest
import torch

from modeling import HybridCache
from modeling.core.cache import rows_of
from modeling.ops.access import PAGE_TABLE
from modeling.state import pool as pool_module
from modeling.state.journal import Call, Journal
from modeling.state.sequence import Progress
from modeling.state.specs import KeyValueSpec

from ..tiny import close, random_ids, tiny_model


@pytest.fixture
def copied(monkeypatch):
    """The number of slots or pages of each copy within the pool."""
    rows, row_copier = [], pool_module.row_copier

    def spy(tensors):
        return lambda sources, targets: rows.append(len(sources)) or row_copier(tensors)(sources, targets)

    monkeypatch.setattr(pool_module, "row_copier", spy)
    return rows


@torch.no_grad()
def test_only_a_fork_copies_state_and_it_shares_the_full_pages(copied):
    model = tiny_model("nemotron_h")
    cache = model(random_ids(3, 200), use_cache=True).past_key_values
    pool, before = rows_of(cache).pool, cache.nbytes
    storage = pool.stored(0, 0).data_ptr()
    cache.reorder_cache(torch.tensor([2, 0, 1]))
    cache.batch_select_indices([2, 0])
    assert not copied and (pool.used, pool.tables[None].used) == (2, 8)
    cache.reorder_cache(torch.tensor([0, 1, 1]))
    assert copied == [1] and pool.tables[None].used == 8
    model(random_ids(3, 1), past_key_values=cache)
    assert copied == [1, 1] and pool.tables[None].used == 9
    assert (cache.nbytes, pool.stored(0, 0).data_ptr()) == (before, storage)


@torch.no_grad()
def test_a_large_page_table_goes_to_the_device_by_its_changed_rows(monkeypatch):
    """The table is first sent in inference mode, and then changed outside it."""
    pool, sent, upload = pool_module.StatePool({0: KeyValueSpec(2)}), [], pool_module.upload
    monkeypatch.setattr(pool_module, "upload", lambda *arguments: sent.append(upload(*arguments)) or sent[-1])
    pool.resize(64)
    (first,), table = pool.add(1), pool.tables[None]
    pool.reserve([first], [2**16 - 1])
    first.progress = Progress(2**16 - 1)
    with torch.inference_mode():
        pool.addresses(torch.float32, torch.device("cpu"), {})
    (second,) = pool.fork([first])
    pool.reserve([first], [2])
    for _ in range(2):
        addresses = pool.addresses(torch.float32, torch.device("cpu"), {})
    assert [len(tensor) for tensor in sent] == [64, 2, 2] and addresses[0, PAGE_TABLE] == sent[0].data_ptr()
    assert sent[0].tolist() == table.rows.tolist() and len(table.held(second.slot)) == 1024


@torch.no_grad()
def test_a_copy_holds_only_the_rows_that_are_left():
    model, ids = tiny_model("plamo2"), random_ids(4, 70)
    cache = model(ids, use_cache=True).past_key_values
    cache.batch_select_indices([3])
    assert copy.deepcopy(cache).nbytes == model(ids[3:], use_cache=True).past_key_values.nbytes


@pytest.mark.parametrize("name", ["jamba", "phi4flash", "plamo2", "kimi_linear"])
@torch.no_grad()
def test_nan_reaches_no_other_row_and_outlives_no_crop(name):
    model, ids, cache = tiny_model(name), random_ids(2, 12), HybridCache()
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    want = model(ids, mask, use_cache=False).logits
    model(ids[:, :8], mask[:, :8], past_key_values=cache)
    cache.activate_past_recording()
    poisoned = model.get_input_embeddings()(ids[:, 8:]) * torch.tensor([torch.nan, 1])[:, None, None]
    got = model(inputs_embeds=poisoned, attention_mask=mask, past_key_values=cache).logits
    close(got[1], want[1, 8:])
    cache.crop(-4)
    close(model(ids[:, 8:9], past_key_values=cache).logits, want[:, 8:9])


def test_the_journal_touches_only_the_calls_that_it_returns_or_drops():
    class Untouchable:
        def __getattr__(self, name):
            raise AssertionError("an old call was read")

    journal = Journal()
    journal.append(Untouchable())
    journal.append(Call(torch.tensor([[1, 2], [3, 4]]), None))
    journal.select([1, 1, 0])
    journal.append(Call(torch.tensor([[5, 6], [7, 8], [9, 10]]), None))
    journal.select([2, 1])
    assert [call.tokens.tolist() for call in journal.last(3)] == [[[2], [4]], [[9, 10], [7, 8]]]
    journal.drop(3)
    assert [call.tokens.tolist() for call in journal.last(1)] == [[[1], [3]]]
