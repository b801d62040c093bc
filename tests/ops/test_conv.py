import sys
import types

import pytest
import torch
import torch.nn.functional as F

from modeling.ops.conv import dense as conv
from modeling.ops.conv import package as conv_package
from modeling.ops.conv import torch_form as conv_torch
from modeling.ops.segments import Segments

from .compare import LAYOUTS, make_segments, using
from .scan_cases import BACKENDS, WRAPPERS, check, check_compiles, check_wrapped, conv_inputs


def test_reference_is_a_depthwise_convolution():
    inputs = conv_inputs()
    with using(conv, "reference"):
        y, state = conv.conv_dense(**inputs, segments=Segments(3, 37), keep_state=True)
    joined = torch.cat([inputs["state"], inputs["x"]], dim=1)
    want = F.silu(F.conv1d(joined.mT, inputs["weight"][:, None], inputs["bias"], groups=24)).mT
    torch.testing.assert_close((y, state), (want, joined[:, -3:]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_layouts(backend, layout):
    check(conv, backend, conv_inputs(rows=2, time=67 if layout == "packed" else 7), layout)


@pytest.mark.parametrize(("width", "time"), [(1, 5), (2, 1), (4, 2), (6, 9)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_widths_and_rows_shorter_than_them(backend, width, time):
    check(conv, backend, conv_inputs(time=time, width=width), "both")


@pytest.mark.parametrize("backend", BACKENDS)
def test_half_precision_without_bias_state_or_silu(backend):
    check(conv, backend, conv_inputs(1, 5, 260, dtype=torch.float16, full=False), silu=False, keep_state=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [1, 4])
def test_long_rows_in_torch(width, layout):
    check(conv, "torch", conv_inputs(time=conv_torch.LONG + 3, width=width), layout)


def test_long_rows_in_torch_keep_their_precision():
    check(conv, "torch", conv_inputs(1, conv_torch.LONG, 260, dtype=torch.float16, full=False), silu=False)
    for wrapper in WRAPPERS:
        check_wrapped(conv, "torch", conv_inputs(rows=1, time=conv_torch.LONG), wrapper)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_and_checkpointing(backend, wrapper):
    check_wrapped(conv, backend, conv_inputs(rows=1, time=3), wrapper)


def test_one_token_compiles():
    check_compiles(conv, conv_inputs(rows=2, time=1))


def test_wrong_state_is_refused():
    inputs = conv_inputs()
    with pytest.raises(ValueError, match="state has shape"):
        conv.conv_dense(**inputs | {"state": inputs["state"][:1]}, segments=Segments(3, 37))


def test_package_gets_a_contiguous_gradient(monkeypatch):
    seen = []

    def causal_conv1d_fn(x, *args, **options):
        y = 2 * x.mT.contiguous()
        y.register_hook(seen.append)
        return y.mT

    monkeypatch.setitem(sys.modules, "causal_conv1d", types.SimpleNamespace(causal_conv1d_fn=causal_conv1d_fn))
    inputs, dy = conv_inputs(), conv_inputs()["x"]
    x = inputs["x"].requires_grad_()
    conv_package.conv_package(**inputs, segments=Segments(3, 37), silu=True).backward(dy)
    assert not dy.is_contiguous() and seen[0].is_contiguous() and torch.equal(x.grad, 2 * dy)


def test_package_declines_what_it_cannot_address():
    def serves(time, width=18560, layout="plain", state=None):
        x = torch.empty(1, time, width, device="meta")[..., :10240]
        return conv_package.serves(x, torch.empty(10240, 4), make_segments(layout, 1, 8), state)

    assert serves(100_000)
    assert not serves(120_000)  # the slice is under 2**31 elements, but its strides reach beyond
    assert not serves(8, width=18561)
    assert not serves(8, layout="packed", state=torch.empty(1, 3, 10240))
