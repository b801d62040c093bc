"""A hook sees and changes each token at the caller's position."""

import pytest
import torch
from torch import nn

from modeling import HybridCache
from modeling.runtime import prefill

from ..tiny import TINY, random_ids, tiny_model

MASK = torch.tensor([[1] * 10, [0, 0, 0, 1, 1, 0, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1, 1, 1, 0, 0]])


def first(output):
    return output[0] if isinstance(output, tuple) else output


def record(model):
    """Hooks every layer, mixer, MLP, norm and projection. Those inside an attention residual see a stack."""
    seen = {}
    for name, module in nn.ModuleList(model.base_model.blocks).named_modules():
        if "_res_" not in name and "kv_b_proj" not in name and not name.endswith(("gate", "router")):
            module.register_forward_hook(lambda _, __, out, name=name: seen.update({name: first(out)}))
    return seen


@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_probing_under_padding_in_a_long_input_of_which_one_position_is_kept(name, monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 1)
    monkeypatch.setattr(prefill, "_MIN_CHUNK", 4)
    model, ids = tiny_model(name), random_ids(3, 10)
    seen = record(model)
    model(ids, MASK, logits_to_keep=1)
    batched = dict(seen)
    for row in (1, 2):
        real = MASK[row].bool()
        model(ids[row, real][None])
        for key, alone in seen.items():
            torch.testing.assert_close(batched[key][row, real], alone[0], atol=3e-4, rtol=0, msg=key)
    assert len(seen) > 15


@pytest.mark.parametrize("how", ["hook", "wrapper"])
@pytest.mark.parametrize("name", TINY)
def test_steering_one_position_under_padding(name, how):
    model, ids = tiny_model(name), random_ids(3, 10)
    blocks, plain = model.base_model.blocks, model(ids, MASK).logits

    def steer(hidden):
        return (
            hidden
            + torch.linspace(-3, 3, hidden.shape[2]) * (torch.arange(hidden.shape[1]) == hidden.shape[1] - 4)[:, None]
        )

    class Wrapper(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, *arguments):
            return steer(self.layer(*arguments))

    if how == "hook" or blocks[0].shares:
        blocks[1].register_forward_pre_hook(lambda _, args: (steer(args[0]), *args[1:]))
    else:
        blocks[0] = Wrapper(blocks[0])
    got = model(ids, MASK).logits
    torch.testing.assert_close(got[1, 6:], model(ids[1:2, MASK[1].bool()]).logits[0, 2:], atol=3e-4, rtol=0)
    torch.testing.assert_close(got[:, :6], plain[:, :6], atol=3e-4, rtol=0)
    assert (got[:, 6] - plain[:, 6]).abs().amax(dim=1).min() > 0.01


@torch.no_grad()
def test_a_replay_after_a_rollback_is_a_call_of_its_own():
    model, cache, lengths = tiny_model("jamba"), HybridCache(), []
    cache.activate_past_recording()
    model.model.layers[0].register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[1]))
    model(random_ids(1, 60), past_key_values=cache)
    cache.crop(-2)
    model(random_ids(1, 50), past_key_values=cache)
    assert lengths == [60, 58, 50]
