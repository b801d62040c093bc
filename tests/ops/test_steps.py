"""The step kernels that keep no state, each against float64. Those that keep one are in test_in_place.py."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from modeling.ops.activation.entry import Activation, activate_reference
from modeling.ops.copy import kernels as copy_kernels
from modeling.ops.copy.entry import row_copier
from modeling.ops.experts import grouped
from modeling.ops.experts import step as experts_step
from modeling.ops.experts.entry import FEW_TOKENS, experts
from modeling.ops.linear import skinny
from modeling.ops.linear import step as linear_step
from modeling.ops.linear.weight import dense_weight
from modeling.ops.rotary import kernels as rotary_kernels
from modeling.ops.rotary.entry import frequencies, normed_rotary
from modeling.ops.routing import kernels as routing_kernels
from modeling.ops.routing.entry import Routing, route

from ..tiny import using
from .compare import DEVICE, TOLERANCE, assert_close
from .test_experts import experts_inputs

GPU = DEVICE.type == "cuda"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# On a GPU, several rows of float32 are left to cuBLAS.
ROWS = [(rows, dtype) for rows in (1, 3, 37) for dtype in DTYPES if rows == 1 or dtype.itemsize == 2 or not GPU]
each_size = pytest.mark.parametrize("rows, dtype", ROWS, ids=str)
ACTIVATIONS = [(Activation("silu"), True), (Activation("relu2"), False), (Activation("situ", 4.0, 2.5), True)]


@pytest.fixture(autouse=True)
def kernels_run(monkeypatch):
    """Each of these operations can fall back on torch, so a test that has launched no kernel fails."""
    launched, launch = [], linear_step.launch

    def spy(kernel, *args, **options):
        launched.append(kernel)
        launch(kernel, *args, **options)

    for module in (linear_step, skinny, experts_step, grouped, routing_kernels, rotary_kernels, copy_kernels):
        monkeypatch.setattr(module, "launch", spy)
    monkeypatch.setattr(linear_step, "WIDE", 0)
    monkeypatch.setattr(linear_step, "NARROW", 100)
    with using("triton"), torch.no_grad():
        yield
    assert launched


def random(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def among_nan(rows, *shape, dtype):
    """A view of a wider tensor, as a part of a projection's output is. Reading beyond a row brings NaN."""
    x = random(rows, *shape, dtype=dtype)
    return F.pad(x.flatten(1), (0, 16), value=torch.nan)[:, :-16].unflatten(1, shape)


def matrix(outputs, K, dtype):
    return random(outputs, K, dtype=dtype) / K**0.5


@each_size
@pytest.mark.parametrize("sizes, K, bias", [((70,), 131, False), ((65, 3, 64), 45, True), ((7, 130), 5, False)])
def test_linear(sizes, K, bias, rows, dtype):
    x = among_nan(rows, 1, K, dtype=dtype)
    weights = [dense_weight(matrix(size, K, dtype), random(size, dtype=dtype) if bias else None) for size in sizes]
    for got, weight in zip(linear_step.linear_step(x, weights), weights, strict=True):
        want = F.linear(x.double(), weight.data.double(), weight.bias.double() if bias else None)
        assert got.dtype == dtype
        assert_close("product", got, want, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_few_rows_take_the_skinny_gemm(dtype, monkeypatch, spy):
    monkeypatch.setattr(linear_step, "NARROW", 0)
    x, called = among_nan(5, 1, 296, dtype=dtype), spy((linear_step, "skinny_gemm"))
    weights = [dense_weight(matrix(40, 296, dtype), random(40, dtype=dtype)) for _ in range(2)]
    for got, weight in zip(linear_step.linear_step(x, weights), weights, strict=True):
        assert_close("product", got, F.linear(x.double(), weight.data.double(), weight.bias.double()), TOLERANCE[dtype])
    got = linear_step.activated_step(x, [dense_weight(weight.data) for weight in weights], Activation("silu"))
    gate, up = (x.double() @ weight.data.double().T for weight in weights)
    assert_close("activation", got, F.silu(gate) * up, TOLERANCE[dtype])
    assert len(called) == 2


def test_linear_can_return_its_float32_sums():
    x, weight = random(1, 131, dtype=torch.float16), matrix(70, 131, torch.float16)
    (got,) = linear_step.linear_step(x, [dense_weight(weight)], torch.float32)
    assert_close("product", got, x.double() @ weight.double().T, 1e-5)


@each_size
@pytest.mark.parametrize("activation, gated", ACTIVATIONS, ids=["silu", "relu2", "situ"])
def test_activated(activation, gated, rows, dtype):
    x, weights = among_nan(rows, 1, 45, dtype=dtype), [matrix(67, 45, dtype) for _ in range(1 + gated)]
    products = [x.double() @ weight.double().T for weight in weights]
    want = activate_reference(products[0], products[1] if gated else None, activation)
    got = linear_step.activated_step(x, list(map(dense_weight, weights)), activation)
    assert_close("activation", got, want, TOLERANCE[dtype])


@each_dtype
@pytest.mark.parametrize(
    "kind, tokens, top_k, width, inner",
    [(0, 1, 3, 70, 37), (1, FEW_TOKENS, 1, 20, 9), (2, 2, 4, 9, 20), (2, 20, 2, 140, 37), (1, 70, 2, 20, 70)],
)
def test_experts(kind, tokens, top_k, width, inner, dtype):
    activation, gated = ACTIVATIONS[kind]
    inputs = experts_inputs(tokens, 7, top_k, width, inner, gated, dtype)
    inputs["x"] = among_nan(tokens, width, dtype=dtype)
    got = experts(**inputs, activation=activation, gated=gated)
    exact = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
    with using("reference"):
        assert_close("sum", got, experts(**exact, activation=activation, gated=gated), TOLERANCE[dtype])


each_routing = pytest.mark.parametrize(
    "routing",
    [
        Routing(2, False, False, 1, 1, False, 1.0),
        Routing(3, True, True, 1, 1, True, 2.5),
        Routing(11, False, True, 1, 1, True, 1.0),
    ],
    ids=["softmax", "sigmoid", "every expert"],
)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 5])
@each_routing
def test_routing(routing, tokens, dtype):
    """The choice is checked on the kernel's own logits, since their rounding may reorder two experts."""
    x, weight = random(tokens, 1, 45, dtype=dtype), nn.Parameter(matrix(11, 45, dtype))
    bias = random(11, dtype=torch.float32) - 2 if routing.corrected else None
    chosen, weights, logits = route(x, weight, bias, routing)
    assert logits.dtype == (torch.float32 if routing.corrected else dtype)
    assert_close("logits", logits, x.double() @ weight.double().T, TOLERANCE[logits.dtype])
    scores = logits.double().sigmoid() if routing.sigmoid else logits.double().softmax(-1)
    merit = scores if bias is None else scores + bias
    assert_close("merits", merit.gather(-1, chosen), merit.topk(routing.top_k).values, 1e-6)
    want = scores.gather(-1, chosen)
    want = want / want.sum(-1, keepdim=True) if routing.renormalise else want
    assert_close("weights", weights, routing.scale * want, 1e-4)


@each_routing
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["weights", "logits", "both"])
def test_routing_gradients(used, dtype, routing):
    x = random(2, 3, 45, dtype=dtype).requires_grad_()
    weight = nn.Parameter(matrix(11, 45, torch.float32 if routing.sigmoid else dtype))
    with torch.enable_grad():
        chosen, *got = route(x, weight, None, routing)
        exact = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
        logits = F.linear(*exact)
        scores = (logits.sigmoid() if routing.sigmoid else logits.softmax(-1)).gather(-1, chosen)
        want = routing.scale * (scores / scores.sum(-1, keepdim=True) if routing.renormalise else scores), logits
    given = [random(*want[index].shape, dtype=dtype) for index in used]
    grads = torch.autograd.grad([got[index] for index in used], (x, weight), given)
    wanted = torch.autograd.grad([want[index] for index in used], exact, given)
    for name, grad, expected in zip(("x", "weight"), grads, wanted):
        assert_close(name, grad, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("wide_weight", [False, True])
@pytest.mark.parametrize("many", [2, 99])
def test_the_router_logits_of_several_tokens_keep_float32(many, wide_weight, dtype, monkeypatch):
    monkeypatch.setattr(routing_kernels, "MANY_TOKENS", many)
    x, weight = random(2, 9, 1100, dtype=dtype), nn.Parameter(matrix(70, 1100, torch.float32 if wide_weight else dtype))
    chosen, _, logits = route(x, weight, None, Routing(1, True, True, 1, 1, True, 1.0))
    assert_close("logits", logits, x.double() @ weight.double().T, 3e-6)
    assert torch.equal(chosen[..., 0], logits.sigmoid().argmax(-1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routing_chooses_experts_that_exist_for_a_token_of_nan():
    x, weight = torch.full((2, 1, 8), torch.nan, device=DEVICE), nn.Parameter(matrix(11, 8, torch.float32))
    chosen, _, _ = route(x, weight, None, Routing(3, False, False, 1, 1, True, 1.0))
    assert 0 <= chosen.min() <= chosen.max() < 11


@each_dtype
@pytest.mark.parametrize("heads, size, positions", [((9, 2), 12, [[0], [70001]]), ((2, 1), 32, [[5, 6, 0]])])
def test_normed_rotary(heads, size, positions, dtype):
    positions = torch.tensor(positions, device=DEVICE)
    qk = among_nan(2 * positions.shape[1], sum(heads), size, dtype=dtype).unflatten(0, (2, -1))
    weights = [random(count, size, dtype=dtype) for count in heads]
    angles = (positions[..., None, None] * frequencies(500.0, size, DEVICE)).double()  # float32 by definition
    got = normed_rotary(qk, *weights, 1e-2, 500.0, positions)
    for name, rotated, x, weight in zip("qk", got, qk.double().split(heads, dim=2), weights):
        want = torch.complex(*(F.rms_norm(x, (size,), eps=1e-2) * weight).chunk(2, -1)) * (1j * angles).exp()
        assert_close(name, rotated, torch.cat([want.real, want.imag], -1), TOLERANCE[dtype])


@pytest.mark.parametrize("programs", [2, 32])
def test_copy_rows(programs, monkeypatch):
    monkeypatch.setattr(copy_kernels, "MAX_PROGRAMS_A_ROW", programs)
    longest = 2 * copy_kernels.WORDS + 4
    tensors = [random(6, 3, 8, dtype=torch.bfloat16), random(5, longest, dtype=torch.float32)]
    want = [tensor[[3, 3, 4, 3, 4, 5][: len(tensor)]] for tensor in tensors]
    row_copier(tensors)([3, 4, 3], [0, 2, 1])
    assert all(map(torch.equal, tensors, want))
