"""Without a fused kernel, as for bfloat16 below Ampere, SDPA builds the weights. Only one block of them may exist."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from modeling.ops.attention import torch_form

from ..tiny import random_ids, tiny_model

pytestmark = pytest.mark.once
BLOCK, TIME = 4, 24
# Grouped attention, with dropout too; latent attention; differential and cross attention; windows with RoPE.
MODELS = {"nemotron_h": {"attention_dropout": 0.1}, "kimi_linear": {}, "phi4flash": {}, "plamo2": {}}


class Weights(TorchDispatchMode):
    """`most` is the largest number of queries whose attention weights were in memory at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ in ("_softmax.default", "_safe_softmax.default") and result.ndim >= 4:
            self.alive = [(storage, queries) for storage, queries in self.alive if not storage.expired()]
            self.alive.append((StorageWeakRef(result.untyped_storage()), result.shape[-2]))
            self.most = max(self.most, sum(queries for _, queries in self.alive))
        return result


def most_queries(model, training, layout):
    ids, options = random_ids(2, TIME), {"use_cache": False}
    if layout == "packed":
        options["position_ids"] = torch.arange(TIME)[None] % (TIME // 2)
    with torch.set_grad_enabled(training), sdpa_kernel(SDPBackend.MATH), Weights() as weights:
        if layout == "continued":  # the rows have pasts of different lengths
            mask = torch.ones(2, TIME + 6, dtype=torch.long).triu()
            cache = model.eval()(ids[:, :6], mask[:, :6], use_cache=True).past_key_values
            options = {"attention_mask": mask, "past_key_values": cache}
        loss = model.train(training)(ids, labels=ids, **options).loss
        if training:
            loss.backward()
    return weights.most


@pytest.mark.parametrize("layout", ["plain", "packed", "continued"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_one_block_of_weights_exists_at_a_time(name, training, layout, monkeypatch, without_numba):
    monkeypatch.setattr(torch_form, "QUERY_BLOCK", BLOCK)
    assert most_queries(tiny_model(name, **MODELS[name]), training, layout) == BLOCK


def test_eager_attention_builds_them_all():
    assert most_queries(tiny_model("nemotron_h", attn_implementation="eager"), False, "plain") == TIME
