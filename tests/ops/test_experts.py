import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from modeling.ops.activation.entry import Activation
from modeling.ops.experts import entry as op

from .compare import DEVICE, assert_close, compare, using


def experts_inputs(tokens, count, k, width, inner, gated, dtype=torch.float32):
    scores = torch.randn(tokens, count, device=DEVICE)
    scores[:, 1] += 9
    scores[:, [0, 3, -1]] -= 99  # experts without a token
    return {
        "x": torch.randn(tokens, width, device=DEVICE).to(dtype),
        "chosen": scores.topk(k).indices,
        "weights": torch.rand(tokens, k, device=DEVICE),
        "up": (torch.randn(count, inner * (1 + gated), width, device=DEVICE) / width**0.5).to(dtype),
        "down": (torch.randn(count, width, inner, device=DEVICE) / inner**0.5).to(dtype),
    }


def check_experts(backend, inputs, activation, gated):
    y = compare(op, backend, lambda **t: op.experts(**t, activation=activation, gated=gated), inputs)
    assert y.dtype == inputs["x"].dtype


def test_reference_is_the_definition():
    t = experts_inputs(3, 7, 2, 5, 4, True, torch.float64)
    with using(op, "reference"):
        y = op.experts(**t, activation=Activation("silu"), gated=True)
    for x, chosen, weights, got in zip(t["x"], t["chosen"], t["weights"], y):
        outputs = [t["down"][e] @ (F.silu(t["up"][e, :4] @ x) * (t["up"][e, 4:] @ x)) for e in chosen]
        torch.testing.assert_close(got, weights.double() @ torch.stack(outputs))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    "activation, gated, tokens, dtype",
    [
        (Activation("silu"), True, 40, torch.float32),
        (Activation("relu2"), False, 9, torch.float16),
        (Activation("situ", 4.0, 25.0), True, 1, torch.float32),
        (Activation("gelu"), True, 5, torch.float32),
    ],
)
def test_experts(backend, activation, gated, tokens, dtype, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("modeling.ops.experts.permute.SORT_BLOCK", 64)
        for module in ("permute", "fused"):
            monkeypatch.setattr(f"modeling.ops.experts.{module}.BLOCK", 16 if tokens == 1 else 128)
    width, inner = (70, 20) if tokens > 30 else (20, 18)
    check_experts(backend, experts_inputs(tokens, 7, 3, width, inner, gated, dtype), activation, gated)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_frozen_experts_under_autocast_and_checkpointing(backend, reentrant):
    t = experts_inputs(5, 6, 2, 16, 8, False)
    leaves = t["x"].requires_grad_(), t["weights"].requires_grad_()

    def call(*tensors):
        return op.experts(*tensors, Activation("silu"), gated=False)

    with using(op, backend), torch.autocast(DEVICE.type, torch.float16):
        y = checkpoint(call, *t.values(), use_reentrant=reentrant)
        y.sum().backward()
    assert y.dtype == torch.float32
    for leaf, want in zip(leaves, torch.autograd.grad(call(*t.values()).sum(), leaves)):
        assert_close("gradient", leaf.grad, want, 4e-3)


def test_few_tokens_trace_whole():
    inputs = experts_inputs(2, 6, 2, 8, 4, True) | {"activation": Activation("silu"), "gated": True}
    torch.testing.assert_close(
        torch.compile(op.experts, fullgraph=True, backend="eager")(**inputs), op.experts(**inputs)
    )


def test_refuses_wrong_shapes():
    with pytest.raises(ValueError, match="gated=True"):
        op.experts(**experts_inputs(2, 6, 2, 8, 4, False), activation=Activation("silu"), gated=True)
