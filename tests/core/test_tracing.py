"""What llmcompressor needs of a model. It traces the layers' ancestors with torch.fx, and cuts at each layer."""

import ast
import inspect
import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn
from transformers import AutoModelForCausalLM, conversion_mapping

from modeling.compat.calibration import CONTEXT
from modeling.layers.experts import ExpertList

from ..tiny import TINY, WITH_EXPERTS, random_ids, tiny_model


def ancestors_of_layers(model):
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    return [module for module in model.modules() if module not in layers and layers[0] in module.modules()]


class Call(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, ids, mask, positions):
        output = self.model(ids, mask, positions, labels=ids, **{"use_cache": False, **self.options})
        return output.logits, output.loss


def traced(call):
    tracer, inside = fx.Tracer(), ancestors_of_layers(call.model)
    tracer.is_leaf_module = lambda module, name: module not in inside
    return fx.GraphModule(call, tracer.trace(call))


@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_the_graph_calls_every_module_and_equals_the_model(name, said):
    call = Call(model := tiny_model(name))
    graph = traced(call)
    assert said("stack_experts=False") == (name in WITH_EXPERTS)
    called = [call.get_submodule(node.target) for node in graph.graph.nodes if node.op == "call_module"]
    inner = model.base_model
    assert called[: 1 + len(inner.blocks)] == [model.get_input_embeddings(), *inner.blocks]
    assert set(nn.ModuleList(called).parameters()) == set(model.parameters())

    padded = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0, 0]])
    packed = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]])
    for inputs in ((random_ids(2, 9), padded, None), (random_ids(1, 11), None, packed)):
        torch.testing.assert_close(graph(*inputs), call(*inputs), atol=1e-4, rtol=0)


@pytest.mark.once
@pytest.mark.parametrize("name", TINY)
def test_the_forwards_that_llmcompressor_rewrites_only_delegate(name):
    """It compiles their source again, and hides each branch and starred expression from the tracer."""
    for module in ancestors_of_layers(tiny_model(name)):
        if not isinstance(module, (nn.ModuleList, nn.ModuleDict)):
            (function,) = ast.parse(textwrap.dedent(inspect.getsource(module.forward))).body
            assert function.name == "forward"
            assert not any(isinstance(node, (ast.If, ast.IfExp, ast.Starred)) for node in ast.walk(function))


@pytest.mark.parametrize("option", ["use_cache", "output_hidden_states"])
def test_what_a_graph_cannot_give_is_refused(option):
    with pytest.raises(ValueError, match=f"{option} is not supported under torch.fx"):
        traced(Call(tiny_model("plamo2"), **{option: True}))


@torch.no_grad()
def test_calibration_shows_every_token_to_every_expert(tmp_path, monkeypatch):
    tiny_model("kimi_k3").save_pretrained(tmp_path)
    model, ids, seen = AutoModelForCausalLM.from_pretrained(tmp_path, stack_experts=False), random_ids(1, 3), []
    experts = next(module for module in model.modules() if isinstance(module, ExpertList))
    for expert in experts:
        expert.w2.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    expected = model(ids).logits
    assert len(seen) < len(experts)

    seen.clear()
    monkeypatch.setitem(sys.modules, CONTEXT, SimpleNamespace(get_calibrate_all_experts_flag=lambda: True))
    torch.testing.assert_close(model(ids).logits, expected)
    assert seen == [3] * len(experts)


def test_loading_ignores_the_renamings_that_a_tool_registered_for_transformers_class(tmp_path, monkeypatch):
    (model := tiny_model("nemotron_h-moe")).save_pretrained(tmp_path)
    registered = conversion_mapping.USER_REGISTERED_MAPPINGS | {"nemotron_h"}
    monkeypatch.setattr(conversion_mapping, "USER_REGISTERED_MAPPINGS", registered)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())
