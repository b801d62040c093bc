"""Stages, offloaded layers and a tensor-parallel group of one under CUDA graphs, against the whole model."""

import pytest
import torch
import torch.distributed as dist
from transformers import GenerationConfig

from benchmarks.models import build
from benchmarks.stages import in_a_group_of_one, in_two_stages
from modeling.runtime.resolved import resolve_model

from ..loading.checkpoints import generated, load, mapped
from ..tiny import TINY, tiny_model

pytestmark = pytest.mark.gpu
TOLERANCE = {"atol": 5e-3, "rtol": 5e-3}  # some kernel packages round float32 products to 10 bits


def stages_with_graphs(model):
    return {key[-1] for key in resolve_model(model.base_model).graphs.kept}


def assert_same_twice(model, whole):
    """The second time, the prompt is read under a graph too."""
    for options in ({}, {}, {"num_beams": 2}):
        torch.testing.assert_close(generated(model, **options), generated(whole, **options), **TOLERANCE)


@pytest.mark.parametrize("name", TINY)
def test_every_cut_and_an_offloaded_layer(name, tmp_path):
    (whole := tiny_model(name)).save_pretrained(tmp_path)
    places = [(0, "cuda:0")[index % 2] for index in range(len(whole.base_model.blocks))]
    for own in (places, [places[0], "cpu", *places[2:]]):
        model = load(tmp_path, device_map=mapped(whole, own))
        assert_same_twice(model, whole.cuda())
        stages = resolve_model(model.base_model).stages
        assert len(stages) == len(places) and stages_with_graphs(model) == {s for s in stages if not s.offloaded}


@pytest.mark.parametrize("name", ["jamba", "phi4flash", "kimi_k3"])
def test_batching_through_stages(name):
    whole, model = tiny_model(name).cuda(), tiny_model(name).cuda()
    in_two_stages(model)
    prompts, config = [[5, 6, 7], [8, 9], list(range(3, 90))], GenerationConfig(max_new_tokens=8, do_sample=False)
    got, want = ([o.generated_tokens for o in one.generate_batch(prompts, config).values()] for one in (model, whole))
    assert got == want and all(got) and len(stages_with_graphs(model)) == 2


@pytest.mark.parametrize("name", ["Nemotron-Nano-9B-v2:15", "Phi-4-mini-flash:8", "Kimi-Linear-48B-A3B:4"])
@torch.no_grad()
def test_two_stages_compute_the_same_bits_in_bfloat16(name):
    model, ids = build(name, "cuda"), torch.randint(1000, 60000, (2, 140), device="cuda")

    def hidden_states():
        first = model.base_model(ids[:, :128], use_cache=True)
        steps = [model.base_model(token, past_key_values=first.past_key_values) for token in ids[:, 128:].split(1, 1)]
        return torch.cat([output.last_hidden_state for output in (first, *steps)], dim=1)

    whole = hidden_states()
    in_two_stages(model)
    assert torch.equal(hidden_states(), whole) and len(stages_with_graphs(model)) == 2


@pytest.mark.parametrize("name", TINY)
def test_a_group_of_one_over_nccl_runs_under_a_graph(name):
    whole, model = tiny_model(name).cuda(), tiny_model(name).cuda()
    in_a_group_of_one(model)
    try:
        assert_same_twice(model, whole)
        assert len(resolve_model(model.base_model).graphs.kept) >= 2
        prompts, settings = [[5, 6, 7], [8, 9], list(range(3, 90))], {"max_new_tokens": 8, "do_sample": False}
        got, want = (
            [o.generated_tokens for o in m.generate_batch(prompts, **settings).values()] for m in (model, whole)
        )
        assert got == want and all(got)
    finally:
        dist.destroy_process_group()
