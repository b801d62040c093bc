import pytest
import torch
import torch.nn.functional as F

from modeling.ops.linear.normed import normed_linear
from modeling.ops.norm import entry as op
from modeling.ops.norm import parts as norm_parts

from .compare import DEVICE, compare, using

CASES = {
    "rms": {},
    "layer": {"center": True, "bias": True},
    "offset": {"offset": 1.0},
    "gate first": {"groups": 4, "gate": True, "gate_first": True},
    "gate after": {"gate": True},
    "everything": {"groups": 2, "gate": True, "center": True, "bias": True, "offset": 0.2},
}


def check_norm(backend, shape, dtype, groups=1, gate=False, bias=False, **options):
    x, z = torch.randn(*shape[:-1], 2 * shape[-1], device=DEVICE).add(0.5).to(dtype).chunk(2, -1)
    weight, b = torch.randn(2, shape[-1], device=DEVICE)
    inputs = {"x": x, "weight": weight, "gate": z if gate else None, "bias": b if bias else None}
    y = compare(op, backend, lambda **t: op.norm(**t, eps=1e-2, group=shape[-1] // groups, **options), inputs)
    assert y.dtype == dtype


def check_add_norm(backend, shape, stream, dtype, center):
    x, addend = torch.randn(2, *shape, device=DEVICE)
    weight, bias = torch.randn(2, shape[-1], device=DEVICE).to(dtype)
    inputs = {"x": x.to(stream), "addend": addend.to(dtype), "weight": weight, "bias": bias if center else None}
    y, total = compare(
        op, backend, lambda **t: op.add_norm(**t, eps=1e-5, center=center, dtype=t["weight"].dtype), inputs
    )
    assert (y.dtype, total.dtype) == (dtype, stream)


def test_reference_is_torchs_norms():
    x, z = torch.randn(2, 3, 12, dtype=torch.float64)
    w, b = torch.randn(2, 12, dtype=torch.float64)
    torch.testing.assert_close(op.norm(x, w, 0.1, bias=b, center=True), F.layer_norm(x, (12,), w, b, 0.1))
    torch.testing.assert_close(op.norm(x, w, 0.1, offset=1.0, gate=z), F.rms_norm(x, (12,), 1 + w, 0.1) * z.sigmoid())
    grouped = F.rms_norm((x * F.silu(z)).view(3, 3, 4), (4,), eps=0.1).view(3, 12) * w
    torch.testing.assert_close(op.norm(x, w, 0.1, group=4, gate=z, gate_first=True), grouped)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "backend, dtype", [("torch", torch.bfloat16), ("triton", torch.float32), ("triton", torch.float16)]
)
def test_norm(backend, dtype, case):
    check_norm(backend, (3, 37, 200) if dtype == torch.float32 else (2, 3, 5, 24), dtype, **CASES[case])


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    "stream, dtype, center", [(torch.float32, torch.float16, True), (torch.float16, torch.float16, False)]
)
def test_add_norm(backend, stream, dtype, center):
    check_add_norm(backend, (2, 7, 600), stream, dtype, center)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_add_norm_norms_the_rounded_sum(backend):
    x, addend = torch.randn(2, 3, 40, device=DEVICE).half()
    weight = torch.randn(40, device=DEVICE)
    with using(op, backend):
        y, total = op.add_norm(x, addend, weight, 1e-5, dtype=torch.float32)
        alone, same = op.add_norm(total, None, weight, 1e-5, dtype=torch.float32)
    assert same is total and torch.equal(total, x + addend)
    torch.testing.assert_close(y, alone)


@pytest.mark.parametrize("output", [0, 1])
def test_one_output_unused_and_the_weight_frozen(output):
    x, addend = torch.randn(2, 5, 24, device=DEVICE)
    weight = torch.randn(24, device=DEVICE)
    compare(op, "triton", lambda **t: op.add_norm(**t, weight=weight, eps=1e-5)[output], {"x": x, "addend": addend})


def test_traces_whole():
    x, weight = torch.randn(2, 1, 8), torch.randn(8)
    traced = torch.compile(op.add_norm, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(x, x, weight, 1e-5), op.add_norm(x, x, weight, 1e-5))


def test_refuses_wrong_shapes():
    with pytest.raises(ValueError, match="divides"):
        op.norm(torch.ones(2, 8), torch.ones(8), 1e-5, group=3)
    with pytest.raises(ValueError, match="x's shape"):
        op.norm(torch.ones(2, 8), torch.ones(8), 1e-5, gate=torch.ones(1, 8))


def check_norm_parts(backend, shape, sizes, dtype):
    inputs = {f"weight{i}": torch.randn(size, device=DEVICE).to(dtype) for i, size in enumerate(sizes)}
    inputs["x"] = torch.randn(*shape, sum(sizes), device=DEVICE).add(0.5).to(dtype)
    compare(norm_parts, backend, lambda x, **weights: norm_parts.norm_parts(x, list(weights.values()), 1e-2), inputs)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("shape, sizes", [((2, 5), (7, 1, 16)), ((1, 71), (160, 16, 256))])
def test_norm_parts(backend, shape, sizes):
    check_norm_parts(backend, shape, sizes, torch.float32)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_normed_linear_equals_the_two_steps_and_keeps_less(backend):
    x, gate, scale, weight, bias = inputs = [
        torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((2, 5, 24), (2, 5, 24), 24, (7, 24), 7)
    ]

    def run(call):
        kept = set()
        with (
            using(op, backend),
            torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.data_ptr()) or t, lambda t: t),
        ):
            y = call()
            return (y, *torch.autograd.grad(y.sin().sum(), inputs)), len(kept)

    got, fewer = run(lambda: normed_linear(x, gate, scale, 1e-2, 12, weight, bias))
    want, more = run(lambda: F.linear(op.norm(x, scale, 1e-2, group=12, gate=gate, gate_first=True), weight, bias))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert fewer == more - 1
