"""The conv and the two scans at published widths, against the float64 reference."""

import pytest
import torch

from modeling.ops.conv import dense as conv
from modeling.ops.scan import dense as scan
from modeling.ops.segments import Segments
from modeling.ops.ssd import dense as ssd
from modeling.ops.ssd import package as ssd_package

from ..ops.compare import assert_close, require, using
from ..ops.scan_cases import FUNCTIONS, check, conv_inputs, scan_inputs, ssd_inputs

pytestmark = pytest.mark.gpu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# heads, head size, groups, state size
NEMOTRON_4B, NANO_9B, PLAMO, WIDE_STATE = (112, 64, 8, 128), (128, 80, 8, 128), (32, 128, 1, 64), (32, 64, 8, 256)


@pytest.mark.parametrize(("dtype", "layout"), [(BF16, "both"), (FP16, "plain"), (FP32, "packed")])
def test_conv(dtype, layout):
    check(conv, "triton", conv_inputs(3, 301, 9216, dtype=dtype), layout)


@pytest.mark.parametrize(
    ("dtype", "layout", "decay", "full"),
    [(BF16, "both", "usual", True), (FP16, "plain", "usual", False), (FP32, "packed", "mixed", True)],
)
def test_scan(dtype, layout, decay, full):
    check(scan, "triton", scan_inputs(2, 301, 5120, 16, dtype, full, decay), layout)


@pytest.mark.parametrize(("channels", "size"), [(5120, 64), (67, 5), (64, 1)])
def test_scan_at_other_sizes(channels, size):
    check(scan, "triton", scan_inputs(2, 77, channels, size, BF16), "both")


@pytest.mark.parametrize(
    ("sizes", "dtype", "layout", "decay", "full"),
    [
        (NEMOTRON_4B, BF16, "plain", "usual", False),
        (NEMOTRON_4B, FP32, "packed", "mixed", True),
        (NANO_9B, FP16, "packed", "usual", False),
        (PLAMO, BF16, "both", "usual", True),
        (WIDE_STATE, BF16, "padded", "slow", True),
    ],
)
def test_ssd(sizes, dtype, layout, decay, full):
    rows = 2 if layout in ("padded", "both") else 1  # the reference keeps every token's state
    check(ssd, "triton", ssd_inputs(rows, 201, *sizes, dtype, full, decay), layout)


@pytest.mark.parametrize("sizes", [NEMOTRON_4B, PLAMO], ids=str)
def test_ssd_with_a_whole_group_in_each_program(sizes, monkeypatch):
    """As for a long row. The loads of a program's next heads are then under way while it works on one."""
    monkeypatch.setattr("modeling.ops.ssd.kernels.processors", lambda device: 1)
    check(ssd, "triton", ssd_inputs(1, 201, *sizes, BF16, sizes == PLAMO), "packed")


@pytest.mark.parametrize("module", [conv, scan, ssd])
def test_small_odd_sizes(module):
    make = {conv: conv_inputs, scan: scan_inputs, ssd: ssd_inputs}[module]
    check(module, "triton", make(dtype=BF16), "both")


@pytest.mark.parametrize("module", [conv, scan, ssd])
def test_offsets_beyond_32_bits(module):
    make = {conv: conv_inputs, scan: scan_inputs, ssd: ssd_inputs}[module]
    inputs, segments = make(rows=1, time=300, dtype=BF16), Segments(1, 300)
    name = "z" if module is scan else "x"  # the scan copies a strided x
    x = inputs[name]
    spread = x.new_empty(1, 300, 2**23)[..., : x[0, 0].numel()].view(x.shape).copy_(x)
    with using(module, "triton"):
        got, want = (FUNCTIONS[module](**inputs | {name: t}, segments=segments)[0] for t in (spread, x))
    assert_close("y", got, want.double(), 1e-2)


@pytest.mark.parametrize(("layout", "full"), [("padded", True), ("both", False)])
def test_conv_package(layout, full):
    require("conv")
    check(conv, "package", conv_inputs(3, 301, 5120, dtype=BF16, full=full), layout)


def test_scan_package():
    require("scan")
    inputs = scan_inputs(2, 301, 5120, 16, BF16) | {"state": None}
    check(scan, "package", inputs, "padded", keep_state=False)
    segments = Segments(2, 301, torch.tensor([200, 0], dtype=torch.int32, device="cuda"))
    states = []
    for backend in ("package", "reference"):
        with using(scan, backend):
            states.append(scan.scan_dense(**inputs, segments=segments, keep_state=True)[1])
    assert_close("state", states[0], states[1].double(), 1e-3)


@pytest.mark.parametrize(("layout", "full"), [("padded", True), ("packed", False)])
def test_ssd_package(layout, full, monkeypatch):
    require("ssd")
    if layout == "padded":
        monkeypatch.setattr(ssd_package, "MAX_ELEMENTS", 2 * 32 * 128 * 128)  # two pieces
    check(ssd, "package", ssd_inputs(2, 201, *PLAMO, BF16, full), layout, tolerance=4e-2, dt_limit=(0.01, 2.0))
