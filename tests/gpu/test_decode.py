"""CUDA graphs: the same numbers as the eager step, reused, bounded, shared by threads, and dropped when stale."""

import copy
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from benchmarks.models import build
from modeling import HybridCache
from modeling.runtime import resolved

from ..tiny import TINY, random_ids, tiny_model, using

pytestmark = pytest.mark.gpu
# Each with the prompt after which 300 steps cross its window, where it has one.
PUBLISHED = {
    "Jamba-Reasoning-3B:8": 128, "Phi-4-mini-flash:8": 400, "Nemotron-Nano-9B-v2:15": 128,
    "Nemotron-3-Nano-30B-A3B:7": 128, "Kimi-Linear-48B-A3B:4": 128, "plamo-2-8b:4": 1920,
}  # fmt: skip


def graphs(model):
    kept = resolved._RESOLVED.get(model.get_decoder())
    return {} if kept is None else kept[1].graphs.kept


def without_graphs():
    return mock.patch.dict(os.environ, HYBRIDLM_CUDA_GRAPHS="0")


def greedy(model, ids, new=12, **options):
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options).tolist()


def uncached(model, ids, new=12):
    with using("torch"):
        return greedy(model, ids, new, use_cache=False)


def steps(model, ids, cache):
    return torch.cat([model(token, past_key_values=cache).logits for token in ids.split(1, dim=1)], dim=1)


@pytest.mark.parametrize("rows", [1, 12])
@pytest.mark.parametrize("name", PUBLISHED)
@torch.no_grad()
def test_graph_and_eager_agree_over_300_steps_in_bfloat16(name, rows):
    model, prompt = build(name, "cuda"), PUBLISHED[name]
    ids = torch.randint(1000, 60000, (rows, prompt + 300), device="cuda")
    cache = model(ids[:, :prompt], use_cache=True, logits_to_keep=1).past_key_values
    twin, before = copy.deepcopy(cache), cache.nbytes
    with without_graphs():
        eager = steps(model, ids[:, prompt:], twin)
    assert not graphs(model)
    replayed = steps(model, ids[:, prompt:], cache)
    assert len(graphs(model)) == 1 and cache.nbytes > before
    assert torch.equal(replayed, eager)
    whole = model(ids, use_cache=False, logits_to_keep=300).logits.float()
    error = (replayed - whole).norm(dim=-1) / whole.norm(dim=-1)
    assert error.median() < 0.04, f"the steps are {error.median():.3f} from the uncached forward"


@pytest.mark.parametrize(
    "name", ["Phi-4-mini-flash:4", "Nemotron-3-Nano-30B-A3B:6", "Kimi-Linear-48B-A3B:4", "plamo-2-8b:2"]
)
@torch.no_grad()
def test_the_step_kernels_in_float16_and_float32(name):
    model, ids = build(name, "cuda"), torch.randint(1000, 60000, (1, 80), device="cuda")
    for dtype, tolerance in ((torch.float16, 2e-2), (torch.float32, 1e-4)):
        with using("torch"):
            want = model.to(dtype)(ids, use_cache=False, logits_to_keep=9).logits.float()
            cache = model(ids[:, :-9], use_cache=True, logits_to_keep=1).past_key_values
        error = (steps(model, ids[:, -9:], cache) - want).norm(dim=-1) / want.norm(dim=-1)
        assert graphs(model) and error.median() < tolerance, f"{dtype}: {error}"


@pytest.mark.parametrize("name", PUBLISHED)
@torch.no_grad()
def test_prompts_and_later_turns_by_graph_and_without_in_bfloat16(name):
    """The last turn is too large for a graph."""
    model, ids = build(name, "cuda"), torch.randint(1000, 60000, (2, 1400), device="cuda")
    mask = torch.ones_like(ids)
    mask[1, :37] = mask[0, 200:205] = 0
    with using("torch"):
        want = model(ids, mask, use_cache=False).logits.float()

    def turns():
        cache, cuts = HybridCache(), (0, 200, 232, 1400)
        return torch.cat([model(ids[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in pairwise(cuts)], 1)

    eager, replayed = turns(), turns()
    assert len(graphs(model)) == 2 and torch.equal(eager, replayed)
    error = ((replayed - want).norm(dim=-1) / want.norm(dim=-1))[mask.bool()]
    assert error.median() < 0.04 and error.isfinite().all(), f"{error.median():.3f} from the torch back end"


@pytest.mark.parametrize("name", TINY)
def test_one_graph_serves_every_call_and_length(name):
    model = tiny_model(name).cuda()
    for length in (5, 60):
        ids = random_ids(2, length).cuda()
        assert greedy(model, ids) == uncached(model, ids)
        if length == 5:
            (first,) = graphs(model).values()
    assert list(graphs(model).values()) == [first]
    assert greedy(model, ids[:, 1:]) == uncached(model, ids[:, 1:]) and len(graphs(model)) == 2  # its bucket came again


def test_graphs_are_bounded_in_number_and_memory(monkeypatch):
    monkeypatch.setattr(resolved, "MAX_GRAPHS", 4)
    model = tiny_model("nemotron_h").cuda()

    def memory_after_a_round():
        for rows in range(1, 9):
            greedy(model, random_ids(rows, 4).cuda(), 4)
        gc.collect()
        return torch.cuda.memory_allocated()

    memory_after_a_round()
    assert memory_after_a_round() >= memory_after_a_round()
    assert len(graphs(model)) == 4


def test_threads_share_a_model_while_one_samples_and_others_capture():
    model = tiny_model("nemotron_h").cuda()
    prompts = [random_ids(1 + seed % 3, 6, seed).cuda() for seed in range(6)]
    want = [uncached(model, ids, 40) for ids in prompts]
    greedy(model, prompts[0], 3)

    def sample():
        return model.generate(prompts[0], max_new_tokens=1500, do_sample=True).shape[1]

    def on_a_stream_of_its_own(ids):
        with torch.cuda.stream(torch.cuda.Stream()):
            return greedy(model, ids, 40)

    with ThreadPoolExecutor(4) as pool:
        sampled = pool.submit(sample)
        assert list(pool.map(lambda ids: greedy(model, ids, 40), prompts)) == want
        assert list(pool.map(on_a_stream_of_its_own, prompts)) == want
        assert sampled.result() == 1506
    assert sum(not shape.prefills for shape, *_ in graphs(model)) == 3


def test_sampling_by_graph_draws_the_tokens_of_the_stock_loop():
    model, ids = tiny_model("nemotron_h").cuda(), random_ids(2, 6).cuda()
    drawn = []
    for options in ({"temperature": 0.7, "top_p": 0.9}, {"temperature": 1.5, "top_k": 20, "repetition_penalty": 1.3}):
        for stock in (False, False, True):
            torch.manual_seed(5)
            out = model.generate(
                ids,
                max_new_tokens=20,
                do_sample=True,
                return_dict_in_generate=stock,
                output_attentions=stock,
                **options,
            )
            drawn.append((out.sequences if stock else out).tolist())
    assert drawn[0] == drawn[1] == drawn[2] != drawn[3] == drawn[4] == drawn[5]


def test_graphs_follow_the_weights():
    model, ids = tiny_model("jamba").cuda(), random_ids(1, 6).cuda()
    seen = [greedy(model, ids)]
    weight = model.model.layers[0].mamba.out_proj.weight
    for change in (lambda: weight.data.neg_(), lambda: setattr(weight, "data", 3 * weight.data.flip(0))):
        change()
        seen.append(greedy(model, ids))
        assert seen[-1] == uncached(model, ids) != seen[-2]
    model.cpu()
    assert not graphs(model)
    with torch.inference_mode():
        assert greedy(model.cuda(), ids) == seen[-1]
    assert greedy(copy.deepcopy(model), ids) == greedy(model, ids) == seen[-1]


@pytest.mark.parametrize("name", ["jamba", "kimi_linear", "phi4flash", "plamo2"])
def test_graphs_follow_the_adapters(name):
    config, ids = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False), random_ids(1, 6).cuda()
    model = get_peft_model(tiny_model(name), config).cuda().eval()
    adapted = greedy(model, ids)
    assert adapted == uncached(model, ids) and graphs(model)
    with model.disable_adapter():
        assert greedy(model, ids) == uncached(model, ids) != adapted
    model.add_adapter("other", copy.deepcopy(config))
    model.set_adapter("other")
    other = greedy(model, ids)
    assert other == uncached(model, ids) != adapted
    assert greedy(model.merge_and_unload(), ids) == other


def test_a_failed_capture_leaves_the_eager_step():
    class Syncing(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * float(x.isfinite().all())

    model, ids = tiny_model("nemotron_h").cuda(), random_ids(1, 6).cuda()
    model.backbone.layers[1].mixer.down_proj.__class__ = Syncing
    assert greedy(model, ids) == uncached(model, ids)
    assert not graphs(model)
    assert model.generate(ids, max_new_tokens=3, do_sample=True).shape[1] == 9
    other = tiny_model("nemotron_h").cuda()
    assert greedy(other, ids) == uncached(other, ids) and graphs(other)
