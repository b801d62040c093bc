import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from modeling.ops.activation import entry as op
from modeling.ops.activation.entry import Activation

from .compare import DEVICE, assert_close, compare, using

ACTIVATIONS = [Activation("silu"), Activation("relu2"), Activation("situ", 4.0, 25.0), Activation("situ", 0.5)]


def halves(shape, dtype, gated, size=3.0):
    x, up = (size * torch.randn(*shape[:-1], 2 * shape[-1], device=DEVICE)).to(dtype).chunk(2, -1)
    return {"x": x, "up": up if gated else None}


def check_activated_linear(backend, shape, dtype, activation, gated):
    inputs = halves(shape, dtype, gated)
    inputs |= {"weight": torch.randn(24, shape[-1], device=DEVICE) / 16, "bias": torch.randn(24, device=DEVICE)}

    def call(x, up, weight, bias):
        if x.dtype == torch.float64:
            return F.linear(op.activate(x, up, activation), weight, bias)
        return op.activated_linear(x, up, activation, weight, bias).add_(0)

    compare(op, backend, call, inputs)


def test_reference_is_the_formula():
    x, up = 9 * torch.randn(2, 30, dtype=torch.float64)
    torch.testing.assert_close(op.activate(x, up, Activation("silu")), x * x.sigmoid() * up)
    torch.testing.assert_close(op.activate(x, None, Activation("relu2")), x.clamp(min=0) ** 2)
    situ = 4 * (x / 4).tanh() * x.sigmoid() * 25 * (up / 25).tanh()
    torch.testing.assert_close(op.activate(x, up, Activation("situ", 4.0, 25.0)), situ)
    torch.testing.assert_close(op.activate(x, up, Activation("gelu")), F.gelu(x) * up)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("size", [1e-3, 3.0, 300.0])
def test_kernel(activation, gated, size):
    inputs = halves((2, 1, 1100), torch.float32, gated, size)
    compare(op, "triton", lambda **t: op.activate(**t, activation=activation), inputs, tolerance=1e-5)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("backend, name", [("torch", "gelu"), ("torch", "situ"), ("triton", "silu")])
def test_activated_linear(backend, name, gated):
    check_activated_linear(backend, (2, 3, 40), torch.float16, Activation(name), gated)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_relu2_keeps_one_wide_tensor_and_the_slopes_of_small_inputs(dtype):
    x = torch.tensor([[-1.0, 0.0, 1e-4, 3.0]], device=DEVICE, dtype=dtype, requires_grad=True)
    weight, kept = torch.ones(2, 4, device=DEVICE, dtype=dtype, requires_grad=True), set()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.data_ptr()) or t, lambda t: t)
    with using(op, "triton"), hooks:
        op.activated_linear(x, None, Activation("relu2"), weight, None).sum().backward()
    assert len(kept - {weight.data_ptr()}) == 1
    torch.testing.assert_close(x.grad, 4 * x.detach().relu(), atol=0, rtol=1e-3)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_frozen_weight_under_autocast_and_checkpointing(backend, reentrant):
    x, up = (t.requires_grad_() for t in torch.randn(2, 5, 16, device=DEVICE))
    weight = torch.randn(8, 16, device=DEVICE)
    with using(op, backend), torch.autocast(DEVICE.type, torch.float16):
        y = checkpoint(op.activated_linear, x, up.half(), Activation("silu"), weight, None, use_reentrant=reentrant)
        y.sum().backward()
    assert y.dtype == torch.float16
    for got, want in zip((x.grad, up.grad), torch.autograd.grad(F.linear(F.silu(x) * up, weight).sum(), (x, up))):
        assert_close("gradient", got, want, 4e-3)


@pytest.mark.parametrize("name", ["situ", "gelu_new"])
def test_traces_whole(name):
    arguments = (*torch.randn(2, 1, 8), Activation(name), torch.randn(4, 8), None)
    traced = torch.compile(op.activated_linear, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(*arguments), op.activated_linear(*arguments))


@pytest.mark.parametrize("name, message", [("sillu", "unknown"), ("prelu", "has weights")])
def test_refuses(name, message):
    with pytest.raises(ValueError, match=message):
        Activation(name)
