"""A hook sees and changes each token at the caller's position."""

import copy

import pytest
import torch
from torch import nn

from modeling import HybridCache
from modeling.layers.layer import Mixer
from modeling.runtime import prefill

from ..ops.compare import DEVICE
from ..tiny import TINY, close, random_ids, tiny_model, using
from .test_batching import assert_greedy
from .test_runner import SHORT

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


def observe(model, seen):
    """Steers the first mixer and the last layer, and records what they give out."""
    decoder = model.get_decoder()
    mixer = next(module for module in decoder.modules() if isinstance(module, Mixer))

    def steer(_, __, output):
        seen.append(first(output))
        changed = first(output) * torch.linspace(0.5, 1.5, first(output).shape[-1], device=DEVICE)
        return (changed, *output[1:]) if isinstance(output, tuple) else changed

    for module in (mixer, decoder.blocks[-1]):
        module.register_forward_hook(steer)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("name", TINY)
def test_hidden_states_and_hooks_on_the_in_place_path(name, hooked, passes, said):
    model, seen = tiny_model(name, **SHORT[name]).to(DEVICE), {"torch": [], "triton": []}
    options = {"max_new_tokens": 2, "output_hidden_states": True, "return_dict_in_generate": True}
    outputs = []
    for backend, own in seen.items():
        twin = copy.deepcopy(model)
        observe(twin, own) if hooked else None
        with using(backend):
            outputs.append(twin.generate(random_ids(2, 3).to(DEVICE), **options))
    assert outputs[1].sequences.tolist() == outputs[0].sequences.tolist()
    close((outputs[1].hidden_states, seen["triton"]), (outputs[0].hidden_states, seen["torch"]))
    assert [shape.decodes for shape in passes] == [0, 2] and len(seen["torch"]) == 4 * hooked and not said("slower")


@pytest.mark.once
@pytest.mark.parametrize("hooked, graphs", [("layers.1", 3), ("layers.1.mixer", 2)])
@torch.no_grad()
def test_only_a_hook_or_the_layer_that_has_it_inside_is_left_out_of_the_graphs(hooked, graphs, log):
    model, calls = tiny_model("nemotron_h", hybrid_override_pattern="M--").to(DEVICE), []
    module = model.backbone.get_submodule(hooked)
    module.register_forward_hook(lambda _, __, output: calls.append(output.shape) or -output)
    ids = random_ids(1, 2).to(DEVICE)
    with using("torch"):
        want = model.generate(ids, max_new_tokens=5)
    calls.clear()
    with using("triton"):
        assert model.generate(ids, max_new_tokens=5).tolist() == want.tolist()
    assert calls == [(1, 2, 32), *[(1, 1, 32)] * 4]
    assert log.count("capture") == graphs and log[-graphs:] == ["replay"] * graphs


@pytest.mark.once
@torch.no_grad()
def test_a_pre_hook_that_swaps_its_layers_weights_for_each_call_gets_no_stale_graph(log):
    model, ids = tiny_model("nemotron_h", hybrid_override_pattern="M--").to(DEVICE), random_ids(1, 2).to(DEVICE)
    layer, options = model.backbone.layers[1], {"output_logits": True, "return_dict_in_generate": True}
    weight = layer.mixer.up_proj.weight
    own = weight.data
    layer.register_forward_pre_hook(lambda _, args: setattr(weight, "data", own * args[0].abs().mean()))
    layer.register_forward_hook(lambda *_: setattr(weight, "data", own))
    with using("torch"):
        want = model.generate(ids, max_new_tokens=5, **options).logits
    with using("triton"):
        close(model.generate(ids, max_new_tokens=5, **options).logits, want)
    assert log.count("capture") == 2


@pytest.mark.once
def test_a_hook_in_batching_sees_each_request_as_a_row(passes):
    model, shapes = tiny_model("nemotron_h", hybrid_override_pattern="M-").to(DEVICE), []
    model.backbone.layers[0].register_forward_hook(lambda _, __, output: shapes.append(output.shape[:2]) or -output)
    prompts = [[5], [6], [7, 8, 9]]
    with using("triton"):
        outputs = model.generate_batch(prompts, max_new_tokens=2, logprobs=0, prompt_logprobs=0, warmup=False)
    assert shapes == [(2, 1), (1, 2), (3, 1), (1, 1)] and len(passes) == 4
    for ids, output in zip(prompts, outputs.values()):
        assert_greedy(model, ids, output.generated_tokens, output.logprobs)


@pytest.mark.parametrize(
    "name, part",
    [("nemotron_h", "conv1d"), ("jamba", "dt_proj"), ("kimi_linear", "kv_b_proj"), ("phi4flash", "inner_cross_attn")],
)
def test_a_hook_on_a_part_that_the_kernels_fuse_is_honoured_by_the_padded_pass(name, part, passes, said):
    model, ids = tiny_model(name, **SHORT[name]).to(DEVICE), random_ids(1, 3).to(DEVICE)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    module = next(module for key, module in model.named_modules() if key.endswith(part))
    module.register_forward_hook(lambda _, __, output: 1.5 * output)
    with using("torch"):
        want = model.generate(ids, use_cache=False, **options).logits
    with using("triton"):
        close(model.generate(ids, **options).logits, want)
    assert not passes and said(part) == 1
