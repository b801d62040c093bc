import math

import pytest
import torch

from modeling.ops.scan import dense as scan
from modeling.ops.scan import package as scan_package
from modeling.ops.segments import Segments

from .compare import DEVICE, LAYOUTS, make_segments, using
from .scan_cases import BACKENDS, DECAYS, WRAPPERS, check, check_compiles, check_wrapped, scan_inputs


def test_reference_sums_a_geometric_series_in_each_document():
    ones, A_log = torch.ones(1, 5, 1, device=DEVICE), torch.zeros(1, 1, device=DEVICE)
    segments = Segments(1, 5, documents=torch.tensor([[0, 0, 0, 1, 1]], dtype=torch.int32, device=DEVICE))
    with using(scan, "reference"):  # the step is log 2, so the state halves
        y, _ = scan.scan_dense(ones, 0 * ones, A_log, ones, ones, A_log[0], segments)
    assert (y.flatten() / math.log(2)).tolist() == pytest.approx([1, 1.5, 1.75, 1, 1.5])


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch(layout, decay):
    check(scan, "torch", scan_inputs(time=69, decay=decay), layout)


@pytest.mark.parametrize(
    ("layout", "decay", "rows", "time"),
    [("plain", "slow", 1, 67), ("padded", "strong", 2, 5), ("packed", "usual", 1, 35), ("both", "mixed", 3, 13)],
)
def test_triton(layout, decay, rows, time):
    check(scan, "triton", scan_inputs(rows, time, size=2, decay=decay), layout)


@pytest.mark.parametrize(("channels", "size"), [(128, 3), (67, 1), (35, 17)])
def test_triton_with_several_blocks_of_channels(channels, size):
    """Whole blocks drop the masks, and beyond 16 states the walk's blocks are half as wide as the backward's."""
    check(scan, "triton", scan_inputs(1, 9, channels, size), "packed")


@pytest.mark.parametrize("backend", BACKENDS)
def test_half_precision_without_bias_gate_or_state(backend):
    inputs = scan_inputs(1, 3, 33, 5, torch.float16, full=False)
    check(scan, backend, inputs | {"B": inputs["B"].float()}, keep_state=False)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_and_checkpointing(backend, wrapper):
    check_wrapped(scan, backend, scan_inputs(rows=1, time=2, size=1), wrapper)


def test_longer_calls_keep_their_kernels_under_compile():
    inputs, segments = scan_inputs(rows=1, time=2, size=1), Segments(1, 2)
    with using(scan, "triton"):
        torch.compile(lambda: scan.scan_dense(**inputs, segments=segments), backend="eager")()


def test_one_token_compiles():
    check_compiles(scan, scan_inputs(rows=2, time=1))


def test_wrong_shape_is_refused():
    inputs = scan_inputs()
    with pytest.raises(ValueError, match="B has shape"):
        scan.scan_dense(**inputs | {"B": inputs["B"][:, 1:]}, segments=Segments(3, 37))


def test_package_declines_what_it_cannot_serve():
    def serves(time=8, layout="padded", state=None, gradient=False):
        x, B = torch.empty(1, time, 5120, device="meta"), torch.empty(1, time, 16, device="meta")
        return scan_package.serves(x, B, make_segments(layout, 1, 8), state, gradient)

    assert serves()
    assert not serves(time=420_000)
    assert not serves(layout="packed")
    assert not serves(state=torch.empty(1, 5120, 16))
    assert not serves(gradient=True)
