"""Drafting in CUDA graphs: the plain tokens and cache, at the published widths too, and no wait in a round."""

import copy

import pytest
import torch
from transformers import ContinuousBatchingConfig

from benchmarks import agents, workload
from benchmarks.models import build
from benchmarks.workload import LIGHTNING_SHAPE
from modeling.core.cache import CACHE_KEY, rows_of
from modeling.runtime.drafting import costs
from modeling.runtime.ends import Ends
from modeling.runtime.engine import Engine
from modeling.runtime.runner import ModelRunner
from modeling.state.flat_batch import ForwardBatch

from ..drafting.conftest import rounds  # noqa: F401
from ..drafting.helpers import BLOCKS, CONSTANT, LOOKUP, block_drafter, overhear, padded_prompt, perturbed, with_head
from ..runtime.test_batching import assert_greedy, prompt
from ..tiny import TINY, random_ids, tiny_model, using
from .test_decode import PUBLISHED, graphs, steps

pytestmark = pytest.mark.gpu


def drafters(model):
    head = {"head": {"use_mtp": True, "num_assistant_tokens": 3, **CONSTANT}} if hasattr(model, "mtp") else {}
    assistant = {"assistant_model": perturbed(model, 0.02), "num_assistant_tokens": 3, **CONSTANT}
    blocks = {kind: {"assistant_model": block_drafter(model, kind), **CONSTANT} for kind in ("dspark", "dflash")}
    return {"lookup": LOOKUP, "paced": {"prompt_lookup_num_tokens": 4}, "assistant": assistant, **head, **blocks}


def tiny(name):
    return with_head() if name == "nemotron_h-moe" else tiny_model(name).cuda()


@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_every_drafter_gives_the_plain_tokens_and_cache(name, rounds):  # noqa: F811
    model, inputs, more = tiny(name), {**padded_prompt(2, 50), "max_new_tokens": 40}, random_ids(2, 3, 1).cuda()
    want = model.generate(**inputs, return_dict_in_generate=True)
    later = model(more, past_key_values=want[CACHE_KEY]).logits
    for options in drafters(model).values():
        assert model.generate(**inputs, **options).tolist() == want.sequences.tolist()
        got = model.generate(**inputs, **options, return_dict_in_generate=True)
        assert got.sequences.tolist() == want.sequences.tolist()
        torch.testing.assert_close(model(more, past_key_values=got[CACHE_KEY]).logits, later, atol=1e-3, rtol=0)
    assert "commit" in {key[0] for key in graphs(model)}
    assert any(getattr(key[0], "width", 0) for key in graphs(model))
    assert {0, 3} <= {count for _, accepted in rounds for count in accepted}


@pytest.mark.parametrize("name", ["nemotron_h-moe", "plamo2"])
def test_continuous_batching(name, monkeypatch, passes):
    monkeypatch.setattr(costs, "GRAPHS", costs.GRAPHS._replace(least_prefill=30))
    monkeypatch.setattr("modeling.state.pool._SENT_WHOLE", 0)
    model, prompts = tiny(name), [prompt(5 + 13 * index, index) for index in range(7)]
    config = ContinuousBatchingConfig(max_requests_per_batch=3, num_blocks=8, max_batch_tokens=64)
    for options in drafters(model).values():
        outputs = model.generate_batch(prompts, None, config, max_new_tokens=30, eos_token_id=[7, 8], **options)
        for ids, output in zip(prompts, outputs.values()):
            assert_greedy(model, ids, output.generated_tokens)
    assert any(shape.width and shape.prefills for shape in passes)


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_drafters_graphs_draft_what_torch_does_after_a_snapshot_too(kind, monkeypatch):
    model, prompts = with_head(), [prompt(70) + prompt(3 + 20 * index, index + 1) for index in range(3)]
    config, drafter = ContinuousBatchingConfig(max_requests_per_batch=2, num_blocks=8), block_drafter(model, kind)
    want = model.generate_batch(prompts, None, config, max_new_tokens=30)
    heard = overhear(monkeypatch, lambda request: request.prompt + want[request.id].generated_tokens)
    options = {"assistant_model": drafter, "num_assistant_tokens": 3, "warmup": False, **CONSTANT}
    got = model.generate_batch(prompts, None, config, max_new_tokens=30, **options)
    assert [x.generated_tokens for x in got.values()] == [x.generated_tokens for x in want.values()]
    assert got["req_2"].cached_tokens and {key[0] for key in graphs(drafter)} == {"block", "context"}
    with using("torch"):
        for text, drafts in heard:
            assert drafts == drafter.propose(model, torch.tensor([text]).cuda(), 3)[0].argmax(-1).tolist()


@pytest.mark.parametrize("changes", [{}, {"use_swa": False, "causal": False}], ids=["a window", "both ways"])
def test_a_block_at_the_published_widths_in_nvfp4(changes, monkeypatch):
    """Without the benchmark's loud Markov head, the logits are those of the layers."""
    monkeypatch.setattr(workload, "DSPARK", {**workload.DSPARK, **changes, "target_layer_ids": [0]})
    model, ids = build(f"{LIGHTNING_SHAPE}:1", "cuda"), torch.randint(1000, 60000, (3, 3000), device="cuda")
    drafter = agents.dspark(model, [])
    drafter.markov_head = None
    got = drafter.propose(model, ids, 7).float()
    with using("torch"):
        want = drafter.propose(model, ids, 7).float()
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() < 0.05


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 5}, {"return_dict_in_generate": True}], ids=str)
def test_a_round_never_waits_for_the_work_before_it(settings, monkeypatch):
    """It waits only for the event behind the round before, which torch does not count as a wait for the stream."""
    model, run = with_head(), Engine.step

    def strictly(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    for options in drafters(model).values():
        inputs = {**padded_prompt(2, 9), "max_new_tokens": 24, **settings, **options}
        for _ in range(2):  # compiling and capturing may wait
            model.generate(**inputs)
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "step", strictly)
            output = model.generate(**inputs)
        assert getattr(output, "sequences", output).shape == (2, 33)


@pytest.mark.parametrize("name", PUBLISHED)
@torch.no_grad()
def test_rounds_follow_steps_at_the_published_widths_in_bfloat16(name):
    """A pass over five tokens rounds otherwise than five steps, and may then choose another expert for a token."""
    model, start, counts = build(name, "cuda"), PUBLISHED[name], [5, 1, 3, 2, 4] * 10
    ids = torch.randint(1000, 60000, (1, start + sum(counts) + 5), device="cuda")
    cache = model(ids[:, :start], use_cache=True, logits_to_keep=1)[CACHE_KEY]
    steps(model, ids[:, start : start + 3], cache)  # which leaves Mamba-2 a log
    want, rows, got, at = steps(model, ids[:, start + 3 :], copy.deepcopy(cache))[0], rows_of(cache), [], start + 3
    runner = ModelRunner(model.get_decoder(), Ends.of(model))
    for count in counts:
        tokens = ids[:, at : at + 5].clone()
        tokens[:, count:] = 5  # rejected drafts
        output = runner.execute(ForwardBatch(rows.pool, rows.sequences, [5], 1, verifies=True), tokens[0])
        got.append(output.logits[0, :count])
        runner.commit_drafts(output, ids.new_full((1,), count))
        rows.pool.pending.synchronize()
        at += count
    got, want = torch.cat(got).float(), want[: sum(counts)].float()
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).median() < 0.04
