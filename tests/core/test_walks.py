"""The methods that Trainer calls in every step are our own for speed. They have to do what the inherited ones do."""

from itertools import product

import pytest
import torch
from torch import nn
from transformers import PreTrainedModel

from benchmarks.quantised import adapt, quantise

from ..tiny import TINY, random_ids, tiny_model


def assert_counts_as_in_transformers(model):
    for options in product((False, True), repeat=2):
        assert model.num_parameters(*options) == PreTrainedModel.num_parameters(model, *options)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", TINY)
def test_parameters_are_counted_as_in_transformers(name, tied):
    assert_counts_as_in_transformers(tiny_model(name, tie_word_embeddings=tied))


@pytest.mark.parametrize("format", ["nf4", "nvfp4"])
def test_the_count_follows_the_model(format):
    model = tiny_model("nemotron_h-moe")
    for change in (
        lambda model: quantise(model, format, stack_experts=False),
        adapt,
        lambda model: model.requires_grad_(False),
    ):
        assert_counts_as_in_transformers(change(model))


class Counting(nn.Module):
    calls = 0

    def train(self, mode=True):
        self.calls += 1
        return super().train(mode)


@pytest.mark.parametrize("mode", [False, True])
def test_setting_the_same_mode_again_reaches_every_module(mode):
    model, modes = tiny_model("jamba"), []
    first, last = model.model.layers[0], model.model.layers[-1]
    first.counting, first.mamba.in_proj.train = Counting(), modes.append
    first.add_module("absent", None)
    model.train(mode)
    first.mamba.in_proj.training, last.training, last.mamba.out_proj.training = mode, not mode, not mode
    first.mamba.out_proj.train(not mode)
    assert model.train(mode) is model
    assert {module.training for module in model.modules()} == {mode}
    assert first.counting.calls == 2 and modes == [mode, mode]


@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad_reaches_a_weight_that_was_frozen_since(set_to_none):
    model, ids = tiny_model("jamba").train(), random_ids(1, 4)
    model(ids, labels=ids).loss.backward()
    model.model.layers[0].requires_grad_(False)
    model.zero_grad(set_to_none)
    for weight in model.parameters():
        assert weight.grad is None if set_to_none else torch.equal(weight.grad, torch.zeros_like(weight))
