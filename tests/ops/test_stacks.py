"""Only the first of a layer's separate experts is resolved, so any difference in another has to be noticed."""

import copy

import pytest
import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from benchmarks.quantised import CONVERTERS
from modeling.layers.experts import ExpertList
from modeling.layers.mlp import MLP, UNGATED
from modeling.ops.linear.formats import COMPRESSED_NVFP4
from modeling.ops.linear.resolve import resolve_weight

from ..tiny import using
from .compare import DEVICE, assert_close
from .test_quantised_kernels import HIDDEN, INNER, RELU2, adapted, check_experts, random
from .test_quantised_kernels import calls as calls

FORMATS = [None, "nvfp4", "nf4"]


def separate(format, **settings):
    experts = ExpertList(MLP(HIDDEN, INNER, RELU2, UNGATED) for _ in range(4)).to(DEVICE)
    for mlp in experts if format else ():
        for name in UNGATED:
            with torch.no_grad():
                setattr(mlp, name, CONVERTERS[format](getattr(mlp, name)))
    experts.is_loaded_in_4bit = format == "nf4"
    return adapted(experts, target_modules=list(UNGATED), **settings).train()


def lora_layers(experts):
    return [module for module in experts.modules() if isinstance(module, LoraLayer)]


def rewrite(tensor, change):
    tensor.data = change(tensor.data)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def subclass(module):
    module.__class__ = type("Other", (type(module),), {})


def second_adapter(layer):
    for part in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling):
        part["second"] = copy.deepcopy(part["default"])


PARTS = {
    "layer": lambda layer: layer,
    "base": lambda layer: layer.base_layer,
    "A": lambda layer: layer.lora_A.default,
    "B": lambda layer: layer.lora_B.default,
    "dropout": lambda layer: layer.lora_dropout.default,
}
MODULE_CHANGES = {
    "hook": lambda module: module.register_forward_hook(print),
    "pre-hook": lambda module: module.register_forward_pre_hook(print),
    "backward hook": lambda module: module.register_full_backward_hook(print),
    "backward pre-hook": lambda module: module.register_full_backward_pre_hook(print),
    "forward": lambda module: setattr(module, "forward", torch.neg),
    "class": subclass,
}
LAYER_CHANGES = {
    "disabled": lambda layer: layer.enable_adapters(False),
    "merged": lambda layer: layer.merged_adapters.append("default"),
    "inactive": lambda layer: layer.set_adapter([]),
    "deleted": lambda layer: layer.lora_A.pop("default"),
    "two adapters": second_adapter,
    "scale": lambda layer: layer.set_scale("default", 2),
    "variant": lambda layer: layer.lora_variant.update(default=object()),
    "eval": lambda layer: layer.eval(),
    "chance": lambda layer: setattr(layer.lora_dropout.default, "p", 0.5),
    "base bias": lambda layer: setattr(layer.base_layer, "bias", nn.Parameter(random(HIDDEN))),
    "B bias": lambda layer: setattr(layer.lora_B.default, "bias", nn.Parameter(random(HIDDEN))),
    "A dtype": lambda layer: layer.lora_A.default.double(),
    "A rank": lambda layer: rewrite(layer.lora_A.default.weight, lambda A: A[:2]),
    "B strides": lambda layer: rewrite(layer.lora_B.default.weight, strided),
    "B device": lambda layer: layer.lora_B.default.to("meta"),
    "B parametrised": lambda layer: nn.utils.parametrizations.weight_norm(layer.lora_B.default),
    "weight strides": lambda layer: rewrite(layer.base_layer.weight, strided),
    "weight deleted": lambda layer: delattr(layer.base_layer, "weight"),
}
FORMAT_CHANGES = {
    "trained": (None, lambda base: base.requires_grad_()),
    "dtype": (None, lambda base: base.half()),
    "format": ("nvfp4", lambda base: setattr(base, "form", COMPRESSED_NVFP4)),
    "scale dtype": ("nvfp4", lambda base: rewrite(base.weight_scale_2, torch.Tensor.double)),
    "block": ("nf4", lambda base: setattr(base.weight.quant_state, "blocksize", 128)),
    "nested block": ("nf4", lambda base: setattr(base.weight.quant_state.state2, "blocksize", 128)),
    "not nested": ("nf4", lambda base: setattr(base.weight.quant_state, "nested", False)),
    "not quantised": ("nf4", lambda base: setattr(base.weight, "quant_state", None)),
    "scales dtype": ("nf4", lambda base: rewrite(base.weight.quant_state.state2.absmax, torch.Tensor.half)),
}


def assert_noticed(format, change):
    experts = separate(format, lora_dropout=0.25)
    for layer in lora_layers(experts):
        layer._active_adapter = ["default", "second"]
    assert experts.stacks()
    change(experts[2])
    assert experts.stacks() is None


@pytest.mark.parametrize("change", MODULE_CHANGES)
@pytest.mark.parametrize("part", [None, *PARTS])
def test_an_expert_with_a_module_that_does_more_is_called(part, change):
    assert_noticed("nvfp4", lambda mlp: MODULE_CHANGES[change](PARTS[part](mlp.down_proj) if part else mlp))


@pytest.mark.parametrize("change", LAYER_CHANGES)
@pytest.mark.parametrize("format", FORMATS)
def test_an_expert_that_is_adapted_differently_is_called(format, change):
    assert_noticed(format, lambda mlp: LAYER_CHANGES[change](mlp.down_proj))


@pytest.mark.parametrize("name", FORMAT_CHANGES)
def test_an_expert_that_is_stored_differently_is_called(name):
    format, change = FORMAT_CHANGES[name]
    assert_noticed(format, lambda mlp: change(mlp.down_proj.base_layer))


@pytest.mark.parametrize("bare", [0, 2])
def test_an_adapter_on_only_some_experts_allows_the_kernels_while_it_is_off(bare):
    experts = separate("nvfp4")
    experts[bare].up_proj = experts[bare].up_proj.base_layer
    assert experts.stacks() is None
    for layer in lora_layers(experts):
        layer.enable_adapters(False)
    assert [stack.lora for stack in experts.stacks()] == [None, None]


def assert_as_resolved_one_by_one(experts):
    for name, stack in zip(UNGATED, experts.stacks(), strict=True):
        for index, mlp in enumerate(experts):
            assert_holds(stack, index, resolve_weight(getattr(mlp, name), with_dropout=True))


def assert_holds(stack, index, own):
    assert (stack.experts, stack.N, stack.layout, bool(stack.lora)) == (4, own.N, own.layout, bool(own.lora))
    if stack.table:
        assert stack.table()[index].tolist() == [tensor.data_ptr() for tensor in (own.data, *own.scales)]
        assert not own.data.requires_grad
    else:
        assert torch.equal(stack.data[index], own.data) and stack.data.requires_grad >= own.data.requires_grad
    if own.lora:
        assert (stack.lora.scale, stack.lora.dropout) == (own.lora.scale, own.lora.dropout)
        assert_holds(stack.lora.A, index, own.lora.A)
        assert_holds(stack.lora.B, index, own.lora.B)


@pytest.mark.parametrize("format", FORMATS)
def test_the_stacks_follow_changes_that_leave_the_experts_alike(format):
    experts = separate(format, lora_dropout=0.25)
    factors = {name: 2 * tensor for name, tensor in experts.state_dict().items() if "lora_" in name}

    def each_layer(change):
        return lambda: list(map(change, lora_layers(experts)))

    for change in (
        experts.eval,
        lambda: experts.load_state_dict(factors, strict=False, assign=True),
        lambda: experts.insert(0, copy.deepcopy(experts.pop(2))),
        lambda: experts.requires_grad_(False),
        lambda: experts[3].up_proj.lora_B.requires_grad_(),
        each_layer(second_adapter),
        each_layer(lambda layer: layer.scaling.update(second=3.0)),
        each_layer(lambda layer: layer.set_adapter("second")),
        experts.train,
        each_layer(lambda layer: layer.enable_adapters(False)),
    ):
        assert_as_resolved_one_by_one(experts)
        change()
    assert_as_resolved_one_by_one(experts)


def test_experts_in_nf4_train_by_the_kernels(calls):
    check_experts(separate("nf4"), 3, torch.float32, calls, training=True)


def test_the_backward_pass_finds_weights_that_moved_after_the_forward_pass():
    """FSDP frees a weight's memory in between, and gathers it again elsewhere."""
    experts, x, chosen = separate(None), random(2, HIDDEN).requires_grad_(), torch.tensor([[1], [2]], device=DEVICE)
    with using("triton"):
        y = experts(x, chosen, torch.ones(2, 1, device=DEVICE)).sum()
        (before,), weight = torch.autograd.grad(y, x, retain_graph=True), experts[2].down_proj.base_layer.weight
        old, weight.data = weight.data, weight.data.clone()
        old.zero_()
        assert_close("gradient", torch.autograd.grad(y, x)[0], before, 1e-6)
