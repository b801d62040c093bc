from functools import partial

import pytest
import torch

from modeling.ops.linear import dequantise as ops
from modeling.ops.linear.formats import FORMATS, MXFP4
from modeling.ops.linear.quantised import quantised_linear
from modeling.ops.linear.weight import quantised_weight

from ..loading import checkpoints

BY_NAME = {form.name: form for form in FORMATS}
ENCODERS = {
    "FP8": checkpoints.fp8,
    "NVFP4": checkpoints.nvfp4,
    "MXFP4": checkpoints.mxfp4,
    "MXFP8": checkpoints.mxfp8,
    "FP8 by channel": checkpoints.fp8_by_row,
    "FP8 in blocks": checkpoints.fp8_in_blocks,
    "AWQ": checkpoints.awq,
    "compressed-tensors FP8 in blocks": checkpoints.compressed_fp8_in_blocks,
    "compressed-tensors NVFP4": checkpoints.compressed_nvfp4,
    "INT4": partial(checkpoints.int4, group=32),
    "INT4 with zero points": partial(checkpoints.int4_with_zeros, group=32),
    "GPTQ": checkpoints.gptq,
    "GPTQ v2": checkpoints.gptq_v2,
}


def encoded(form):
    parts, values = ENCODERS[form.name](torch.randn(264, 160, generator=torch.Generator().manual_seed(0)))
    return quantised_weight(form, *(parts[name] for name in form.parts if name)), values


def test_known_mxfp4_bytes():
    codes, scale = torch.tensor([[0x21, 0xF7, 0x9C, 0x05]], dtype=torch.uint8), torch.tensor([[125]], dtype=torch.uint8)
    values = ops.dequantise(quantised_weight(MXFP4, codes, scale), torch.float32)
    assert values.tolist() == [[0.125, 0.25, 1.5, -1.5, -0.5, -0.125, 0.75, 0]]


def test_known_mxfp8_bytes():
    codes = torch.tensor([[0x38, 0xC4, 0x7E, 0x01] * 16], dtype=torch.uint8).view(checkpoints.FLOAT8)
    weight = quantised_weight(BY_NAME["MXFP8"], codes, torch.tensor([[127, 125]], dtype=torch.uint8))
    assert ops.dequantise(weight, torch.float32)[0, 28:36].tolist() == [1, -3, 448, 2**-9, 0.25, -0.75, 112, 2**-11]


def test_a_known_awq_word():
    codes, zeros = (torch.tensor([[word]]).int() for word in (0xF5316420, 0x11111111))
    values = ops.dequantise(quantised_weight(BY_NAME["AWQ"], codes, torch.full((1, 8), 2.0), zeros), torch.float32)
    assert values.flatten().tolist() == [-2, 0, 2, 4, 6, 8, 10, 28]


@pytest.mark.parametrize(("name", "word"), [("GPTQ", 0x654320FF), ("GPTQ v2", 0x76543210)])
def test_known_gptq_zero_points(name, word):
    """They are 0 to 7. In version 1 the first has borrowed from the second, and that one from the third."""
    codes, zeros = torch.full((1, 8), 0x76543210).int(), torch.tensor([[word]]).int()
    values = ops.dequantise(quantised_weight(BY_NAME[name], codes, torch.full((1, 8), 2.0), zeros), torch.float32)
    assert values.tolist() == [[2 * (code - zero) for code in range(8)] for zero in range(8)]


@pytest.mark.parametrize("at_once", [1000, 2**25])
@pytest.mark.parametrize("name", BY_NAME)
def test_every_format_whole_and_in_parts(name, at_once, monkeypatch):
    monkeypatch.setattr(ops, "_AT_ONCE", at_once)
    weight, values = encoded(BY_NAME[name])
    torch.testing.assert_close(ops.dequantise(weight, torch.float32), values)
    assert values.shape == (weight.N, weight.K)


@pytest.mark.parametrize("name", BY_NAME)
def test_backward_keeps_no_dequantised_weight(name):
    weight, values = encoded(BY_NAME[name])
    x, saved = torch.randn(3, 160, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = quantised_linear(x, weight)
    y.sum().backward()
    torch.testing.assert_close(x.grad, values.sum(0).expand(3, -1), atol=1e-4, rtol=0)
    assert 0 < sum(t.nbytes for t in saved) < 0.3 * values.nbytes
