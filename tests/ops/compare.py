"""Compares a back end of an operation with its float64 reference: outputs, final states and all gradients."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from modeling.ops.backends import PACKAGES, fallback_reason
from modeling.ops.segments import Segments

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
LAYOUTS = ("plain", "padded", "packed", "both")


def require(operation):
    if reason := fallback_reason(PACKAGES[operation]):
        pytest.skip(reason)


def make_segments(layout, rows, time):
    """Padded: a row one token short, an empty row, then half rows. Packed: one-token documents among longer ones."""
    lengths = torch.full((rows,), time, dtype=torch.int32)
    if layout in ("padded", "both"):
        lengths = torch.tensor([time - 1, 0, *[time // 2] * rows][:rows], dtype=torch.int32)
    starts = torch.zeros(rows, time, dtype=torch.bool)
    for row, length in enumerate(lengths.tolist()):
        cuts = (time // 3, time // 3 + 1, 64, length - 2) if row % 2 == 0 else (1, 2, 16, length - 1)
        starts[row, [cut for cut in cuts if 0 < cut < length]] = True
    return Segments(
        rows,
        time,
        lengths.to(DEVICE) if layout in ("padded", "both") else None,
        starts.cumsum(1).int().to(DEVICE) if layout in ("packed", "both") else None,
    )


@contextlib.contextmanager
def using(module, backend):
    """Forces a back end, and fails unless `module.choose` was called and picked it every time."""
    chosen, choose = [], module.choose

    def spy(*args, **kwargs):
        chosen.append(choose(*args, **kwargs))
        return chosen[-1]

    with mock.patch.dict(os.environ, HYBRIDLM_BACKEND=backend), mock.patch.object(module, "choose", spy):
        yield
    assert set(chosen) == {backend}, f"wanted {backend}, got {chosen}"


def assert_close(name, got, want, tolerance):
    """The largest error, relative to the largest expected value."""
    assert got.shape == want.shape, f"{name}: shape {tuple(got.shape)}, wanted {tuple(want.shape)}"
    if want.numel():
        error, scale = (got.double() - want).abs().max().item(), want.abs().max().item()
        assert error <= tolerance * scale + 1e-10, f"{name}: error {error:.3g} at scale {scale:.3g}"


def compare(module, backend, call, inputs, segments=None, tolerance=None):
    """Runs `call(**inputs)` on `backend`, and in float64 on the reference, and returns the former's outputs.

    module: the one whose `choose` makes the choice. inputs: tensors (strides are kept) or None, by name.
    `call` returns a tensor or a tuple of tensors and Nones. With `segments`, the first is (rows, time, ...) and is
    only checked to be finite at padding. The default tolerance goes by the dtype of the first output.
    """
    real = None if segments is None else segments.real

    def run(name, convert):
        leaves = {k: convert(v.detach()).requires_grad_() for k, v in inputs.items() if _is_float(v)}
        before = {k: v.detach().clone() for k, v in leaves.items()}
        with using(module, name):
            returned = call(**{**inputs, **leaves})
        outputs = [t for t in (returned if isinstance(returned, tuple) else (returned,)) if t is not None]
        assert all(t.isfinite().all() for t in outputs), "an output is not finite"
        if real is not None:
            outputs[0] = outputs[0] * real.view(*real.shape, *[1] * (outputs[0].ndim - 2))
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(t.shape, generator=generator).bfloat16().to(t) for t in outputs]
        loss = sum((t * w).sum() for t, w in zip(outputs, weights))
        grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        assert all(torch.equal(leaves[k], before[k]) for k in leaves), "an input was changed"
        named = {f"output {i}": t.detach() for i, t in enumerate(outputs)}
        return returned, named | {f"gradient of {k}": g for k, g in zip(leaves, grads)}

    returned, got = run(backend, lambda t: t)
    _, want = run("reference", lambda t: t.double())
    assert got.keys() == want.keys()
    for name in want:
        assert_close(name, got[name], want[name], tolerance or TOLERANCE[got["output 0"].dtype])
    return returned


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()
