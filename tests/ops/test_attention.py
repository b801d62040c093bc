import itertools

import pytest
import torch

from modeling.ops.attention import dense as op
from modeling.ops.attention import flash as attention_flash
from modeling.ops.attention import torch_form as attention_torch
from modeling.ops.segments import Segments

from .compare import DEVICE, TOLERANCE, assert_close, make_segments

# (layout, past, window); the pasts are in units of a tenth of the queries
CASES = [
    ("plain", None, None),
    ("padded", None, 5),
    ("packed", None, None),
    ("both", None, 3),
    ("plain", (4, 4, 4), None),
    ("plain", (20, 20, 20), 1),
    ("padded", (0, 13, 13), None),
    ("padded", (7, 0, 25), 9),
]


def check_attention(case, dtype, time=21, heads=(4, 2), sizes=(12, 8), **options):
    layout, past, window = case
    past = past and tuple(p * max(time // 10, 1) for p in past)
    keys = time + (max(past) + 3 if past else 0)
    q = torch.randn(3, time, heads[0], 2 * sizes[0], device=DEVICE).to(dtype)[..., : sizes[0]]
    k, v = torch.randn(3, keys + 2, heads[1], sum(sizes), device=DEVICE).to(dtype)[:, :keys].split(sizes, -1)
    grad = torch.randn(3, time, heads[0], sizes[1], device=DEVICE).to(dtype)
    segments = make_segments(layout, 3, time)

    def run(tensors, **options):
        leaves = [t.detach().requires_grad_() for t in tensors]
        out = op.attention_dense(*leaves, segments, scale=sizes[0] ** -0.5, past=past, window=window, **options)
        return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))

    wanted = run((q.double(), k.double(), v.double()), implementation="eager")
    for name, got, want in zip(("out", "dq", "dk", "dv"), run((q, k, v), **options), wanted):
        assert got.dtype == dtype
        # With one visible key, dq and dk are zero but for rounding.
        assert (got - want).abs().max() <= TOLERANCE[dtype] * max(want.abs().max(), 1), name


@pytest.mark.parametrize("layout, past, window", CASES)
def test_reference_is_the_definition(layout, past, window):
    segments = make_segments(layout, 3, 7)
    q = torch.randn(3, 7, 4, 5, dtype=torch.float64, device=DEVICE)
    k, v = torch.randn(2, 3, 40 if past else 7, 2, 5, dtype=torch.float64, device=DEVICE)
    options = {"scale": 0.3, "past": past, "window": window}
    out = op.attention_dense(q, k, v, segments, implementation="eager", **options)
    weights = op.attention_weights(q, k, segments, **options)
    for b, t, h in itertools.product(range(3), range(7), (1, 2)):
        own = t + (past[b] if past else 0)
        seen = [s for s in range(own + 1) if own - s < (window or 99)]
        if segments.documents is not None:
            seen = [s for s in seen if segments.documents[b, s] == segments.documents[b, t]]
        p = (k[b, seen, h // 2] @ q[b, t, h] * 0.3).softmax(0)
        torch.testing.assert_close(weights[b, h, t, seen], p)
        torch.testing.assert_close(out[b, t, h], p @ v[b, seen, h // 2])


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("time, dtype", [(21, torch.float32), (1, torch.float32), (21, torch.bfloat16)])
def test_sdpa(case, time, dtype, monkeypatch):
    monkeypatch.setattr(attention_torch, "QUERY_BLOCK", 8)
    check_attention(case, dtype, time)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_what_the_flash_kernels_are_given(case, monkeypatch):
    """The kernels need a GPU, so the reference takes their place, under their rules."""

    def kernel(q, k, v, offsets, longest, scale, window, dropout):
        assert q.shape[-1] == v.shape[-1] and all(s % 8 == 0 for t in (q, k, v) for s in t.stride()[:-1])
        if offsets is not None:
            sizes = offsets.diff().tolist()
            assert max(sizes) <= longest
            parts = zip(*(t[None].split(sizes, 1) for t in (q, k, v)))
            return torch.cat([kernel(*part, None, 0, scale, window, dropout)[0] for part in parts])
        past = (k.shape[1] - q.shape[1],) * len(q)
        return op.attention_dense(
            q, k, v, Segments(*q.shape[:2]), scale=scale, past=past, window=window, implementation="eager"
        )

    monkeypatch.setattr(op, "flash_serves", lambda q, v: True)
    monkeypatch.setattr(op, "attention_torch", None)
    monkeypatch.setattr(attention_flash, "flash_attention", kernel)
    check_attention(case, torch.float32)


def test_dropout_is_the_same_in_backward(monkeypatch):
    monkeypatch.setattr(attention_torch, "QUERY_BLOCK", 8)
    q, k, v = torch.randn(3, 1, 20, 2, 8, device=DEVICE)
    out = op.attention_dense(q, k, v.requires_grad_(), Segments(1, 20), scale=0.3, dropout=0.5)
    assert not torch.allclose(out, op.attention_dense(q, k, v, Segments(1, 20), scale=0.3))
    # The output is linear in v.
    torch.testing.assert_close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum(), atol=1e-3, rtol=1e-3)


def test_backward_keeps_no_mask_over_earlier_keys(monkeypatch):
    """A fused kernel builds no weights, but would keep each block's mask, and together those are quadratic."""
    monkeypatch.setattr(attention_torch, "QUERY_BLOCK", 8)
    q, (k, v), saved = torch.randn(1, 128, 1, 8, device=DEVICE), torch.randn(2, 1, 256, 1, 8, device=DEVICE), {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.setdefault(t.untyped_storage().data_ptr(), t), lambda t: t
    ):
        op.attention_dense(q.requires_grad_(), k, v, Segments(1, 128), scale=0.3, past=(128,))
    assert 0 < sum(t.untyped_storage().nbytes() for t in saved.values()) < 2 * (q.nbytes + k.nbytes + v.nbytes)


def test_mixed_dtypes_under_autocast():
    q, k, v = torch.randn(3, 1, 9, 2, 8, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = op.attention_dense(q, k, v.bfloat16(), Segments(1, 9), scale=0.3)
    assert out.dtype == torch.bfloat16
    assert_close("out", out, op.attention_dense(q, k, v, Segments(1, 9), scale=0.3), 2e-2)


@pytest.mark.parametrize(
    "options, message",
    [({"past": (3,)}, "do not fit"), ({"window": 0}, "at least 1"), ({"implementation": "x"}, "unknown")],
)
def test_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        op.attention_dense(*torch.ones(3, 1, 4, 2, 8), Segments(1, 4), scale=1.0, **options)
