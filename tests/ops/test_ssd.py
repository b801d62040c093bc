import math
import sys
import types

import pytest
import torch

from modeling.ops.scan import dense as scan
from modeling.ops.segments import Segments
from modeling.ops.ssd import dense as ssd
from modeling.ops.ssd import package as ssd_package

from .compare import LAYOUTS, make_segments, using
from .scan_cases import BACKENDS, DECAYS, WRAPPERS, check, check_compiles, check_wrapped, ssd_inputs


def test_reference_is_the_mamba_1_scan_with_one_decay_a_head():
    inputs, segments = ssd_inputs(time=9, groups=1), make_segments("both", 3, 9)
    flat = {name: inputs[name].flatten(2) for name in ("x", "z", "B", "C")}
    flat |= {name: inputs[name].repeat_interleave(6, dim=-1) for name in ("dt", "A_log", "D", "dt_bias")}
    flat |= {"A_log": flat["A_log"][:, None].expand(-1, 5), "state": inputs["state"].flatten(1, 2)}
    with using(ssd, "reference"), using(scan, "reference"):
        y, state = ssd.ssd_dense(**inputs, segments=segments, keep_state=True)
        want = scan.scan_dense(**flat, segments=segments, keep_state=True)
    torch.testing.assert_close((y.flatten(2), state.flatten(1, 2)), want)


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch(layout, decay):
    check(ssd, "torch", ssd_inputs(decay=decay), layout)


@pytest.mark.parametrize(
    ("layout", "decay", "rows", "time"),
    [("plain", "slow", 1, 67), ("padded", "strong", 2, 35), ("packed", "mixed", 1, 69), ("both", "usual", 3, 13)],
)
def test_triton(layout, decay, rows, time):
    # A_log's gradient is a sum that nearly cancels, which shows the last digits of a GPU's exp.
    check(ssd, "triton", ssd_inputs(rows, time, heads=2, groups=1, decay=decay), layout, tolerance=5e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_step_limits_leave_padding_still(backend):
    check(ssd, backend, ssd_inputs(rows=2, time=9, full=False), "padded", dt_limit=(0.05, 0.3))


@pytest.mark.parametrize("backend", BACKENDS)
def test_half_precision_and_heads_wider_than_a_block(backend):
    inputs = ssd_inputs(1, 67, 1, 80, 1, 72, torch.float16, full=False)
    check(ssd, backend, inputs | {"B": inputs["B"].float()}, keep_state=False)


@pytest.mark.parametrize("parts", [1, 2])
def test_triton_takes_a_group_whole_or_in_uneven_parts(parts, monkeypatch):
    monkeypatch.setattr("modeling.ops.ssd.kernels.PROGRAMS_PER_PROCESSOR", parts)
    monkeypatch.setattr("modeling.ops.ssd.kernels.processors", lambda device: 1)
    check(ssd, "triton", ssd_inputs(rows=1, time=5, heads=3, groups=1))


def test_triton_on_a_state_wider_than_two_blocks():
    check(ssd, "triton", ssd_inputs(1, 35, 1, 6, 1, 72))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_and_checkpointing(backend, wrapper):
    check_wrapped(ssd, backend, ssd_inputs(rows=1, time=3, heads=1, groups=1), wrapper)


def test_longer_calls_keep_their_kernels_under_compile():
    inputs, segments = ssd_inputs(rows=1, time=2, heads=1, groups=1), Segments(1, 2)
    with using(ssd, "triton"):
        torch.compile(lambda: ssd.ssd_dense(**inputs, segments=segments), backend="eager")()


def test_one_token_compiles():
    check_compiles(ssd, ssd_inputs(rows=2, time=1))


def test_groups_must_divide_heads():
    with pytest.raises(ValueError, match="must divide"):
        ssd.ssd_dense(**ssd_inputs(groups=3), segments=Segments(3, 139))


def test_package_pieces_stay_under_32_bits():
    def meta(rows, time, heads, width):
        return torch.empty(rows, time, heads, width, dtype=torch.bfloat16, device="meta")

    x, B = meta(1, 262_144, 256, 64), meta(1, 262_144, 8, 256)
    assert 0 < ssd_package.longest_piece(x, B) * 256 * 256 < 2**31
    assert ssd_package.serves(x, B, Segments(1, 262_144), None)
    assert not ssd_package.serves(x, B, make_segments("packed", 1, 262_144), None)
    assert not ssd_package.serves(meta(512, 1, 256, 64), meta(512, 1, 8, 256), Segments(512, 1), None)


def test_package_adapter_carries_the_state_through_addressable_pieces(monkeypatch):
    limit, lengths, gradients = 2 * 4 * 8 * 8, [], []

    def combined(x, steps, A, B, C, chunk, D, z, initial_states, seq_idx, return_final_states):
        assert all(t.stride(0) * len(t) <= limit for t in (x, steps, B, C, z))
        lengths.append(x.shape[1])
        raw, segments = steps.expm1().log(), Segments(*x.shape[:2])
        y, state = ssd.ssd_reference(x, raw, (-A).log(), B, C, D, 0 * D, z, initial_states, segments, (0, math.inf))
        y.register_hook(gradients.append)
        return y, state

    package = types.SimpleNamespace(mamba_chunk_scan_combined=combined)
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.triton.ssd_combined", package)
    monkeypatch.setattr(ssd_package, "MAX_ELEMENTS", limit)
    monkeypatch.setattr(ssd_package, "CHUNK", 8)
    arguments = ssd_inputs(rows=2, time=19) | {"segments": make_segments("padded", 2, 19), "dt_limit": (0.05, 0.3)}
    x = arguments["x"].requires_grad_()
    got, want = ssd_package.ssd_package(**arguments), ssd.ssd_reference(**arguments)
    torch.testing.assert_close(got, want)
    assert lengths == [8, 8, 3]
    torch.testing.assert_close(*(torch.autograd.grad(y, x, want[0].detach()) for y, _ in (got, want)))
    assert len(gradients) == 3 and all(dy.stride(0) * len(dy) <= limit for dy in gradients)
