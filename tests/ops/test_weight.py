"""What a module resolves to, and the key of a graph over it."""

import copy

import pytest
import torch
from torch import nn

from modeling.ops.linear.entry import project
from modeling.ops.linear.resolve import resolve_dense, resolve_weight
from modeling.ops.linear.weight import graph_key

from ..tiny import using
from .compare import DEVICE
from .test_quantised_kernels import random
from .test_stacks import FORMATS, rewrite, separate

CHANGES = {
    "data": lambda layer: rewrite(layer.base_layer.weight, torch.clone),
    "bias": lambda layer: setattr(layer.base_layer, "bias", nn.Parameter(random(layer.out_features))),
    "A": lambda layer: rewrite(layer.lora_A.default.weight, torch.clone),
    "B's dtype": lambda layer: rewrite(
        layer.lora_B.default.weight.requires_grad_(False), lambda B: B.view(torch.int32)
    ),
    "rank": lambda layer: rewrite(layer.lora_A.default.weight, lambda A: A[:2]),
    "scale": lambda layer: layer.set_scale("default", 2),
    "disabled": lambda layer: layer.enable_adapters(False),
}


@pytest.mark.parametrize("format", FORMATS)
@torch.no_grad()
def test_the_graph_key_follows_all_but_values(format):
    layer = separate(format)[0].down_proj
    keys = [graph_key(resolve_weight(layer))]
    layer.lora_B.default.weight.mul_(2)
    assert {graph_key(resolve_weight(layer))} == set(keys)
    for name, change in CHANGES.items():
        change(layer)
        keys.append(graph_key(resolve_weight(layer)))
        assert len(set(keys)) == len(keys), name
    for scale in resolve_weight(layer).scales:
        rewrite(scale, torch.clone)
        keys.append(graph_key(resolve_weight(layer)))
    assert len(set(keys)) == len(keys)


@torch.no_grad()
def test_the_graph_key_of_a_stack_follows_an_expert_that_is_not_the_first():
    experts = separate("nvfp4")
    before = experts.stacks()[0]
    assert graph_key(experts.stacks()[0]) == graph_key(before)
    experts[2] = copy.deepcopy(experts[2])
    assert graph_key(experts.stacks()[0]) != graph_key(before)


def test_dropout_resolves_only_for_a_caller_that_applies_it():
    layer = separate(None, lora_dropout=0.25)[0].down_proj
    assert resolve_weight(layer) is None and resolve_weight(layer, with_dropout=True).lora.dropout == 0.25
    assert resolve_weight(layer.eval()).lora.dropout == 0


def test_a_flattened_weight_does_not_resolve():
    """FSDP leaves a weight like this between its passes."""
    linear = nn.Linear(4, 3)
    rewrite(linear.weight, torch.flatten)
    assert resolve_dense(linear) is None


@torch.no_grad()
def test_an_input_of_another_width_reaches_no_kernel():
    with using("triton"), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        project(random(1, 8), nn.Linear(16, 4, device=DEVICE))
