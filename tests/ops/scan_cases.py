"""Random inputs for the conv and the two scans, as strided views like those that the layers pass."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from modeling.ops.conv import dense as conv
from modeling.ops.scan import dense as scan
from modeling.ops.segments import Segments
from modeling.ops.ssd import dense as ssd

from .compare import DEVICE, compare, make_segments, using

# The mean and spread of the raw time step. "mixed" puts very slow tokens right after very strong ones.
DECAYS = {"usual": (-2.0, 1.0), "slow": (-12.0, 1.0), "strong": (6.0, 4.0), "mixed": (-4.0, 30.0)}
BACKENDS = ("torch", "triton")
WRAPPERS = ("autocast", "reentrant", "non-reentrant")


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def view(*shape, dtype):
    return randn(*shape[:-1], shape[-1] + 16, dtype=dtype)[..., 16:]


def raw_steps(decay, *shape, dtype):
    mean, spread = DECAYS[decay]
    return view(*shape, dtype=dtype).mul_(spread).add_(mean)


def conv_inputs(rows=3, time=37, channels=24, width=4, dtype=torch.float32, full=True):
    return {
        "x": view(rows, time, channels, dtype=dtype),
        "weight": randn(channels, width) / 2,
        "bias": randn(channels) if full else None,
        "state": randn(rows, width - 1, channels, dtype=dtype) if full else None,
    }


def scan_inputs(rows=3, time=37, channels=12, size=4, dtype=torch.float32, full=True, decay="usual"):
    return {
        "x": view(rows, time, channels, dtype=dtype),
        "dt": raw_steps(decay, rows, time, channels, dtype=dtype),
        "A_log": randn(channels, size),
        "B": view(rows, time, size, dtype=dtype),
        "C": view(rows, time, size, dtype=dtype),
        "D": randn(channels),
        "dt_bias": randn(channels) if full else None,
        "z": view(rows, time, channels, dtype=dtype) if full else None,
        "state": randn(rows, channels, size) if full else None,
    }


def ssd_inputs(rows=3, time=139, heads=4, head_dim=6, groups=2, size=5, dtype=torch.float32, full=True, decay="usual"):
    return {
        "x": view(rows, time, heads * head_dim, dtype=dtype).unflatten(-1, (heads, -1)),
        "dt": raw_steps(decay, rows, time, heads, dtype=dtype),
        "A_log": randn(heads),
        "B": view(rows, time, groups * size, dtype=dtype).unflatten(-1, (groups, -1)),
        "C": view(rows, time, groups * size, dtype=dtype).unflatten(-1, (groups, -1)),
        "D": randn(heads),
        "dt_bias": randn(heads),
        "z": view(rows, time, heads, head_dim, dtype=dtype) if full else None,
        "state": randn(rows, heads, head_dim, size) if full else None,
    }


FUNCTIONS = {conv: conv.conv_dense, scan: scan.scan_dense, ssd: ssd.ssd_dense}


def check(module, backend, inputs, layout="plain", tolerance=None, keep_state=True, **options):
    """Compares with the reference, and checks the form of what is returned."""
    x = inputs["x"]
    segments = make_segments(layout, *x.shape[:2])

    def call(**tensors):
        return FUNCTIONS[module](**tensors, segments=segments, keep_state=keep_state, **options)

    y, state = compare(module, backend, call, inputs, segments, tolerance)
    assert y.dtype == x.dtype and y.is_contiguous()
    assert (state is not None) == keep_state
    if keep_state:
        assert state.dtype == (x.dtype if module is conv else torch.float32) and state.is_contiguous()
        assert state.untyped_storage().nbytes() == state.nbytes


def check_compiles(module, inputs):
    """A one-token call traces as one graph, and a row of length 0 keeps its state."""
    segments = Segments(2, 1, torch.tensor([1, 0], dtype=torch.int32, device=DEVICE))

    function = FUNCTIONS[module]

    def call():
        return function(**inputs, segments=segments, keep_state=True)

    y, state = torch.compile(call, fullgraph=True, backend="eager")()
    torch.testing.assert_close((y[0], state), (call()[0][0], call()[1]), atol=1e-4, rtol=1e-4)
    assert torch.equal(state[1], inputs["state"][1]) and not torch.equal(state[0], inputs["state"][0])


def check_wrapped(module, backend, inputs, wrapper):
    """The gradients under autocast or checkpointing are those of a plain call."""
    segments = make_segments("plain", *inputs["x"].shape[:2])
    leaves = [t.requires_grad_() for t in inputs.values()]

    def call(*tensors):
        return FUNCTIONS[module](**dict(zip(inputs, tensors)), segments=segments, keep_state=True)

    def gradients(run):
        with using(module, backend):
            sum(t.float().square().sum() for t in run(*leaves)).backward()
        found = [t.grad for t in leaves]
        for t in leaves:
            t.grad = None
        return found

    want = gradients(call)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=wrapper == "autocast"):
        run = call if wrapper == "autocast" else partial(checkpoint, call, use_reentrant=wrapper == "reentrant")
        torch.testing.assert_close(gradients(run), want)
