"""A change to one of many separate experts is noticed before the next pass."""

import copy
import gc
import weakref

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from benchmarks.quantised import quantise
from modeling.layers.experts import ExpertList
from modeling.parallel.divided import run_by
from modeling.runtime import buckets, prefill
from modeling.runtime.resolved import resolve_model
from modeling.runtime.runner import ModelRunner

from ..tiny import random_ids, tiny_model, using

pytestmark = pytest.mark.once
LONG = random_ids(1, 6)
LORA = LoraConfig(r=2, target_modules=r".*experts\.\d+\.up_proj", init_lora_weights=False)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * x.new_ones(len(x), self.out_features)


def scale(experts):
    return experts[1].up_proj.weight_scale


def swap(experts):
    experts[0], experts[1] = experts[1], experts[0]


CHANGES = {
    "storage": lambda experts: setattr(scale(experts), "data", 3 * scale(experts)),
    "parameter": lambda experts: setattr(experts[1].up_proj, "weight_scale", nn.Parameter(3 * scale(experts))),
    "as accelerate": lambda e: e[1].up_proj._parameters.update(weight_scale=nn.Parameter(3 * scale(e), False)),
    "projection": lambda experts: setattr(experts[1], "up_proj", copy.deepcopy(experts[2].up_proj)),
    "order": swap,
    "class": lambda experts: setattr(experts[1].up_proj, "__class__", Doubled),
    "forward": lambda experts: setattr(experts[1], "forward", torch.neg),
    "hook": lambda experts: experts[1].up_proj.register_forward_hook(lambda _, __, y: 3 * y),
    "adapter": lambda experts: inject_adapter_in_model(LORA, nn.ModuleDict({"experts": experts})).eval(),
}
WITHOUT_EFFECT = {
    "dtype": lambda experts: setattr(scale(experts), "data", scale(experts).data.view(torch.int32)),
    "buffer": lambda experts: experts[1].up_proj.register_buffer("extra", torch.ones(1)),
    "device": lambda experts: experts[1].to("meta"),
    "training": lambda experts: experts[1].up_proj.train(),
    "backward hook": lambda experts: experts[1].register_full_backward_hook(lambda *_: None),
}


@pytest.fixture
def model(monkeypatch):
    """Every token goes to every expert, and a prompt of five tokens is too long for a graph."""
    for module in (buckets, prefill):
        monkeypatch.setattr(module, "MAX_GRAPH_TOKENS", 4)
    sizes = {"n_routed_experts": 3, "num_experts_per_tok": 3}
    return quantise(tiny_model("nemotron_h-moe", hybrid_override_pattern="E*E", **sizes), "fp8", stack_experts=False)


@pytest.fixture
def events(spy):
    """The beginning of each pass, and each search for a layer's stacks."""
    return spy((ModelRunner, "run"), (ExpertList, "stacks"))


def last_experts(model):
    return model.backbone.layers[-1].mixer.experts


@pytest.mark.parametrize("name", CHANGES | WITHOUT_EFFECT)
def test_a_change_to_one_expert_drops_the_graphs(name, model):
    resolved = resolve_model(model.backbone)
    assert resolve_model(model.backbone) is resolved
    (CHANGES | WITHOUT_EFFECT)[name](last_experts(model))
    assert resolve_model(model.backbone) is not resolved


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_long_pass_follows_a_change(name, model, passes):
    with using("torch"):
        before = model(LONG).logits
    with using("triton"):
        resolved = resolve_model(model.backbone)
        CHANGES[name](last_experts(model))
        got = model(LONG).logits
        assert resolve_model(model.backbone) is not resolved and bool(passes) == (name != "forward")
    with using("torch"):
        want = model(LONG).logits
    torch.testing.assert_close(got, want, atol=3e-4, rtol=0)
    assert (want - before).abs().max() > 0.01


@torch.no_grad()
def test_a_long_prompt_keeps_only_its_last_position_again_when_an_experts_hook_is_removed(model, passes):
    with using("triton"):
        with CHANGES["hook"](last_experts(model)):
            model(LONG, logits_to_keep=1)
        model(LONG, logits_to_keep=1)
    assert [shape.kept for shape in passes] == [0, 1]


@torch.no_grad()
def test_a_long_pass_through_a_list_of_the_same_experts_keeps_the_graphs(model):
    """Expert parallelism runs a layer's experts in this way."""
    experts = last_experts(model)
    run_by(experts, ExpertList(experts))
    with using("triton"):
        resolved = resolve_model(model.backbone)
        model(LONG)
        assert resolve_model(model.backbone) is resolved


@torch.no_grad()
def test_packed_prompts_take_the_known_stacks_until_an_expert_changes(model, events):
    packed = {"input_ids": LONG[:, :2], "position_ids": torch.tensor([[0, 0]])}
    with using("triton"):
        resolve_model(model.backbone)
        events.clear()
        before = model(**packed).logits
        assert "stacks" not in events
        CHANGES["order"](last_experts(model))
        got = model(**packed).logits
    with using("torch"):
        torch.testing.assert_close(got, model(**packed).logits, atol=3e-4, rtol=0)
    assert (got - before).abs().max() > 0.01


def test_training_on_a_cache_does_not_take_the_stacks_of_inference(model):
    CHANGES["adapter"](experts := last_experts(model))
    with using("triton"):
        model(LONG[:, :2], use_cache=True).logits.sum().backward()
    assert experts[1].up_proj.lora_A.default.weight.grad.any()


def test_another_chance_of_dropout_drops_the_graphs(model):
    config = LoraConfig(target_modules=LORA.target_modules, lora_dropout=0.5)
    resolved = resolve_model(inject_adapter_in_model(config, model).backbone)
    last_experts(model)[1].up_proj.lora_dropout.default.p = 0.25
    assert resolve_model(model.backbone) is not resolved


def test_a_replaced_expert_is_freed_before_the_next_pass(model):
    resolve_model(model.backbone)
    experts = last_experts(model)
    old, experts[1] = weakref.ref(scale(experts)), copy.deepcopy(experts[2])
    gc.collect()
    assert old() is None
