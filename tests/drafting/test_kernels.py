"""The kernels that read and commit drafts against the torch back end, and the loops that run ahead of them."""

import copy
import itertools

import pytest
import torch
from transformers import GenerationConfig

from modeling import HybridCache
from modeling.core.cache import CACHE_KEY, rows_of
from modeling.core.drafting import batching_method
from modeling.core.narrow_caches import NarrowCaches
from modeling.runtime.drafting.policy import DraftPolicy
from modeling.runtime.runner import ModelRunner
from modeling.state.flat_batch import ForwardBatch
from modeling.state.pool import StatePool

from ..ops.compare import DEVICE
from ..runtime.test_stages import A, B, spread
from ..tiny import TINY, random_ids, tiny_model, using
from .helpers import CONSTANT, LOOKUP, block_drafter, padded_prompt, script, with_head
from .test_batching import assert_same, play

pytestmark = pytest.mark.once
KDA = {**TINY["kimi_k3"]["text_config"]["linear_attn_config"], "kda_layers": [1]}
SHALLOW = {
    "nemotron_h": {"hybrid_override_pattern": "M*"},
    "plamo2": {"num_hidden_layers": 2, "full_attention_idx": [], "attention_window_size": 3},
    "jamba": {"num_hidden_layers": 2, "num_experts": 1, "num_experts_per_tok": 1},
    "kimi_k3": {"num_hidden_layers": 2, "linear_attn_config": KDA, "first_k_dense_replace": 2},
    "phi4flash": {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2},
}


def three_rows(shape):
    return shape._replace(decodes=3, tokens=3 * shape.width) if shape.width else None


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "nemotron_h")) for n in SHALLOW])
@torch.no_grad()
def test_two_rounds_whose_counts_the_host_has_not_seen(name):
    """A step leaves Mamba-2 a log. One row crosses into a new page, and the other leaves before the second commit."""
    model, cache = tiny_model(name, **SHALLOW[name]).to(DEVICE), HybridCache()
    ids, mask = random_ids(2, 70).to(DEVICE), torch.ones(2, 61, device=DEVICE)
    mask[0, :60], decoder, embed = 0, model.get_decoder(), model.get_input_embeddings()
    with using("torch"):
        decoder(ids[:, :61], mask, past_key_values=cache)
        want = [decoder(text[None]).last_hidden_state[0] for text in (ids[0, 60:], ids[1])]
    with using("triton" if name in ("nemotron_h", "plamo2") else "torch"):
        decoder(ids[:, 61:62], past_key_values=cache)
    rows, read = rows_of(cache), torch.tensor([62, 62])
    with using("triton"):
        runner = ModelRunner(decoder)
        for counts in ([1, 4], [0, 2]):
            tokens = torch.stack([row[start : start + 4] for row, start in zip(ids, read)])
            batch = ForwardBatch(rows.pool, rows.sequences, [4, 4], 2, verifies=True)
            output = runner.execute(batch, embed(tokens.flatten()), three_rows)
            expected = [states[start - 70 :][:4] for states, start in zip(want, read)]
            torch.testing.assert_close(output.hidden, torch.cat(expected), atol=3e-4, rtol=0)
            runner.commit_drafts(output, torch.tensor(counts, device=DEVICE))
            read += torch.tensor(counts)
        rows.pool.pending.synchronize()
    with using("torch"):
        tokens = torch.stack([row[start : start + 2] for row, start in zip(ids, read)])
        expected = torch.stack([states[start - 70 :][:2] for states, start in zip(want, read)])
        torch.testing.assert_close(decoder(tokens, past_key_values=cache)[0], expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    "name, backend, narrow",
    [
        *((name, "", False) for name in SHALLOW),
        *(pytest.param(name, "triton", False, marks=pytest.mark.slow) for name in SHALLOW),
        pytest.param("nemotron_h", "triton", True, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_drafts_beside_prefills_and_behind_a_round_that_the_host_has_not_seen(name, backend, narrow):
    """The wanted layers are the last and the one after it. Rounding to FP8 may differ by a step between back ends."""
    model, ids = tiny_model(name, **SHALLOW[name]).to(DEVICE), random_ids(2, 14).to(DEVICE)
    decoder, embed, depth = model.get_decoder(), model.get_input_embeddings(), len(model.get_decoder().blocks)
    NarrowCaches(0 if narrow else None, narrow).apply(decoder)

    def run(pool, rows, spans, decodes):
        tokens, counts = [ids[row, a:b] for row, (a, b) in zip(rows, spans)], [b - a for a, b in spans]
        batch = ForwardBatch(
            pool, [sequences[row] for row in rows], counts, decodes, 0, decodes > 0, (depth - 1, depth)
        )
        return runner.execute(batch, embed(torch.cat(tokens)), lambda _: None)

    def assert_states(output, row, start, end):
        got, want = (torch.cat([own.hidden, *own.inner], dim=1) for own in (output, whole))
        torch.testing.assert_close(got, want[14 * row :][start:end], atol=0.1 if narrow else 3e-4, rtol=0)

    with using("torch"):
        runner = ModelRunner(decoder)
        sequences = (pool := StatePool(runner.resolved.specs)).add(2)
        whole = run(pool, [0, 1], [(0, 14)] * 2, 0)
        sequences = (pool := StatePool(runner.resolved.specs)).add(2)
        run(pool, [0], [(0, 5)], 0)
    with using(backend):
        runner = ModelRunner(decoder)
        for start, chunk in ((5, (0, 6)), (7, (6, 14))):
            drafts, prefills = run(pool, [0, 1], [(start, start + 3), chunk], 1).split()
            runner.commit(prefills)
            runner.commit_drafts(drafts, ids.new_tensor([2]))
            assert_states(drafts, 0, start, start + 3)
            assert_states(prefills, 1, *chunk)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[2], [2, 0, 0]], ids=["ends before a round", "ends before a step"])
@torch.no_grad()
def test_generate_a_pass_ahead_returns_the_plain_cache(counts, monkeypatch, log):
    model, prompt = tiny_model("nemotron_h", hybrid_override_pattern="M").to(DEVICE), padded_prompt(1, 5)
    with using("torch"):
        free = model.generate(**prompt, max_new_tokens=16)
        settings = {"max_new_tokens": 16, "eos_token_id": int(free[0, 9 + (len(counts) == 1)])}
        want = model.generate(**prompt, **settings, return_dict_in_generate=True)
    script(monkeypatch, free, prompt["attention_mask"], lambda *_: False)
    cycle = itertools.cycle(counts)
    monkeypatch.setattr(DraftPolicy, "drafts", lambda *_: next(cycle))
    with using("triton"):
        got = model.generate(**prompt, **settings, return_dict_in_generate=True, **LOOKUP)
    assert got.sequences.tolist() == want.sequences.tolist() and "replay" in log
    with using("torch"):
        later = [model(free[:, :2], past_key_values=copy.copy(out[CACHE_KEY])).logits for out in (got, want)]
    torch.testing.assert_close(*later, atol=3e-4, rtol=0)


@pytest.mark.slow
def test_batching_a_round_ahead_with_a_head(log, rounds):
    model = with_head(hybrid_override_pattern="M", mtp_hybrid_override_pattern="*", mamba_num_heads=2, vocab_size=96)
    method = batching_method(model, GenerationConfig(use_mtp=True, num_assistant_tokens=2, **CONSTANT), None)
    with using("torch"):
        want = play(model, None, 1, count=3, longest=4, most=5)
    with using("triton"):
        assert_same(play(model, method, 1, count=3, longest=4, most=5), want)
    assert any(len(accepted) > 1 for _, accepted in rounds) and "replay" in log


@pytest.mark.slow
@torch.no_grad()
def test_a_head_drafts_in_one_graph_what_it_drafts_by_passes(log):
    """A drafter cannot change the output, so only its drafts show a fault. The graph follows a new `lm_head`."""
    model, seats = with_head(hybrid_override_pattern="M", mamba_num_heads=2, vocab_size=96), [0, 2]
    method, size = batching_method(model, GenerationConfig(use_mtp=True), None), model.config.hidden_size
    tokens, hidden = random_ids(2, 15).to(DEVICE), torch.randn(2, 15, size, device=DEVICE)
    heads = [model.lm_head] * 2 + [torch.nn.Linear(size, 96, bias=False, device=DEVICE)]

    def drafts():
        drafter = method.drafter(model, three_rows)
        drafter.read(seats, [6, 6], tokens[:, :6].flatten(), hidden[:, :6].flatten(0, 1))
        for start, counts, model.lm_head in zip((6, 9, 12), ([1, 3], [2, 1], [3, 2]), heads):
            turn = slice(start, start + 3)
            drafter.follow(seats, tokens[:, turn], hidden[:, turn], torch.tensor(counts, device=DEVICE))
            yield drafter.propose(seats, 3, tokens[:, start]).tolist()

    with using("torch"):
        want = list(drafts())
    with using("triton"):
        assert list(drafts()) == want
        assert {key[0] for key in ModelRunner(model.drafting_head()).resolved.graphs.kept} > {"propose", "commit"}


@pytest.mark.slow
def test_rounds_under_a_device_map(log, rounds, monkeypatch, tmp_path):
    """Each span that stays on its device is a graph, and so is each device's commit."""
    model, prompt = tiny_model("nemotron_h", hybrid_override_pattern="M*M").to(DEVICE), padded_prompt(1, 5)
    with using("torch"):
        want = model.generate(**prompt, max_new_tokens=9)
    script(monkeypatch, want, prompt["attention_mask"], lambda _, at: at == 8)
    with using("triton"):
        got = spread(model, [A, "disk", B], tmp_path).generate(**prompt, max_new_tokens=9, **LOOKUP)
    assert got.tolist() == want.tolist() and rounds == [(4, [2]), (4, [4])] and log == ["capture", "replay"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("places", [[A, B], [B, "disk"]], ids=["the last stage is a graph", "it is offloaded"])
def test_a_block_drafter_under_a_device_map(places, tmp_path):
    model, ids = tiny_model("nemotron_h", hybrid_override_pattern="M*").to(DEVICE), random_ids(2, 9).to(DEVICE)
    drafter = block_drafter(model, "other")
    with using("torch"):
        want = drafter.propose(model, ids, 3)
    with using("triton"):
        torch.testing.assert_close(drafter.propose(spread(model, places, tmp_path), ids, 3), want, atol=3e-4, rtol=0)
