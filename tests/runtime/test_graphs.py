"""When graphs are captured, replayed and dropped."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from modeling.layers import experts
from modeling.runtime import graphs
from modeling.runtime.buckets import MAX_DECODES, MAX_GRAPH_TOKENS, padded
from modeling.runtime.resolved import resolve_model
from modeling.state.flat_batch import BatchShape

from ..tiny import random_ids, tiny_model, using

X = torch.ones(2)


def test_a_call_is_captured_only_when_it_comes_again(log):
    kept = graphs.Graphs(most=4)
    for expected in ([], ["capture", "replay"], ["capture", "replay", "replay"]):
        assert kept.run("a", torch.neg, X).tolist() == [-1, -1] and log == expected


def test_the_least_recently_used_graph_is_dropped(log):
    kept = graphs.Graphs(most=2)
    for key in "aabbacc":
        kept.run(key, torch.neg, X)
    assert list(kept.kept) == ["a", "c"]


def test_a_failed_capture_turns_graphs_off_and_the_call_still_runs(log):
    def waiting(x):
        return -x

    kept, waiting.fails = graphs.Graphs(most=2), True
    assert [kept.run("a", waiting, X).tolist() for _ in range(3)] == [[-1, -1]] * 3
    assert not kept.enabled and not log


def test_buckets_are_few_and_waste_little():
    prompts = {padded(BatchShape(0, 1, tokens)): tokens for tokens in range(MAX_GRAPH_TOKENS, 0, -1)}
    steps = {padded(BatchShape(rows, 0, rows)): rows for rows in range(MAX_DECODES, 0, -1)}
    assert len(prompts) <= 20 and len(steps) <= 30
    assert all(least <= shape.tokens <= max(16, 1.5 * least + 8) for shape, least in (prompts | steps).items())
    assert padded(BatchShape(0, 1, MAX_GRAPH_TOKENS + 1)) is None


@pytest.mark.once
@torch.no_grad()
def test_one_graph_serves_prompts_and_later_turns_of_its_bucket_on_any_cache(log):
    model, ids = tiny_model("nemotron_h", hybrid_override_pattern="M*"), random_ids(1, 21)
    with using("torch"):
        want = model(ids).logits
    with using("triton"):
        model(ids[:, :3])
        first = model(ids[:, :12])
        second = model(ids[:, 12:], past_key_values=first.past_key_values)
    assert log == ["capture", "replay", "replay"]
    torch.testing.assert_close(torch.cat([first.logits, second.logits], 1), want, atol=3e-4, rtol=0)


def test_every_change_that_a_graph_would_miss_drops_the_graphs():
    model = get_peft_model(tiny_model("jamba"), LoraConfig(r=2, target_modules=["q_proj"])).eval()
    inner = model.get_decoder()
    mamba = inner.layers[0].mamba
    changes = {
        "new storage": lambda: setattr(mamba.D, "data", mamba.D.data.clone()),
        "new parameter": lambda: setattr(mamba, "D", torch.nn.Parameter(mamba.D + 1)),
        "new module": lambda: setattr(mamba, "out_proj", torch.nn.Linear(64, 32, bias=False)),
        "new class": lambda: setattr(mamba.in_proj, "__class__", type("Other", (torch.nn.Linear,), {})),
        "fewer layers": lambda: setattr(inner, "layers", inner.layers[:2]),
        "training": model.train,
        "adapter off": model.base_model.disable_adapter_layers,
        "adapter on": model.base_model.enable_adapter_layers,
        "scale": lambda: inner.layers[1].self_attn.q_proj.set_scale("default", 3),
        "merge": model.merge_adapter,
        "move": inner.double,
        "forward": lambda: setattr(mamba.x_proj, "forward", mamba.x_proj.forward),
        "hook": lambda: mamba.register_forward_hook(lambda *_: None),
    }
    for name, change in changes.items():
        stage = resolve_model(inner)
        mamba.D.data.add_(1)  # a graph reads the new values
        assert resolve_model(inner) is stage
        change()
        assert resolve_model(inner) is not stage, name


@pytest.mark.parametrize("name", ["nemotron_h-moe", "kimi_k3"])
@torch.no_grad()
def test_a_shared_expert_gets_a_branch_of_the_graph_unless_it_runs_foreign_code(name, monkeypatch):
    model, ids, branches = tiny_model(name), random_ids(2, 5), []
    shared = [module for path, module in model.named_modules() if path.endswith(".shared_experts")]
    expected = model(ids, use_cache=False).logits

    def side_by_side(main, branch, like):
        branches.append(branch())
        return main(), branches[-1]

    monkeypatch.setattr(experts, "can_branch", lambda x: True)
    monkeypatch.setattr(experts, "side_by_side", side_by_side)
    assert torch.equal(model(ids, use_cache=False).logits, expected) and len(branches) == len(shared) > 0
    for module in (shared[0], shared[0].down_proj):
        branches.clear()
        with module.register_forward_hook(lambda *_: None):
            assert torch.equal(model(ids, use_cache=False).logits, expected) and len(branches) == len(shared) - 1
