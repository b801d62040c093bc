"""The CPU's product against each format's dequantised weights."""

import gguf
import numpy as np
import pytest
import torch
from torch import nn

from modeling.layers.experts import ExpertList
from modeling.layers.mlp import MLP
from modeling.layers.quantised import QuantisedEmbedding, QuantisedLinear
from modeling.ops.activation.entry import Activation
from modeling.ops.experts import cpu as cpu_experts
from modeling.ops.experts.entry import experts
from modeling.ops.linear import cpu
from modeling.ops.linear.cpu_unpack import CODECS
from modeling.ops.linear.entry import project
from modeling.ops.linear.formats import GGUF_FORMATS
from modeling.ops.linear.quantised import quantised_linear
from modeling.ops.linear.weight import dense_weight, quantised_weight

from ..tiny import using
from .compare import assert_close
from .cpu_paths import PATHS, on_path, threads
from .test_dequantise import BY_NAME, ENCODERS

pytestmark = pytest.mark.numba
DENSE = {"bfloat16": torch.bfloat16, "float16": torch.float16}
NAMES = [*GGUF_FORMATS, *(name for name in ENCODERS if BY_NAME[name].kernel in CODECS), *DENSE]
_SCALE_PLACES = {"Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def weight_of(name, N=136, K=512):
    """Returns a weight and its values. GGUF's blocks are random bytes, but for their float16 scales."""
    if name in DENSE:
        data = torch.randn(N, K).to(DENSE[name])
        return dense_weight(data), data.double()
    if name in GGUF_FORMATS:
        form = GGUF_FORMATS[name]
        blocks = np.random.randint(0, 256, (N * K // form.block[1], form.block_bytes), dtype=np.uint8)
        for place in _SCALE_PLACES.get(name, (0,)):
            blocks[:, place : place + 2] = (np.random.randn(len(blocks), 1) / 100).astype(np.float16).view(np.uint8)
        values = gguf.dequantize(blocks.reshape(N, -1), gguf.GGMLQuantizationType[name])
        return quantised_weight(form, torch.from_numpy(blocks).view(N, -1)), torch.from_numpy(values).double()
    parts, values = ENCODERS[name](torch.randn(N, K))
    return quantised_weight(
        BY_NAME[name], *(parts[part].contiguous() for part in BY_NAME[name].parts if part)
    ), values.double()


def in_eight_bits(x):
    """llama.cpp's rounding of activations, with a scale for every 32."""
    blocks = x.float().unflatten(-1, (-1, 32))
    largest = blocks.abs().amax(-1, keepdim=True)
    return ((blocks * (127 / largest)).round() * (largest / 127)).flatten(-2)


def test_every_codec_has_a_case():
    kernels = {(GGUF_FORMATS | BY_NAME)[name].kernel for name in NAMES if name not in DENSE}
    assert {*kernels, *DENSE.values()} == set(CODECS)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", NAMES)
def test_half_precision_inputs(name, path):
    weight, values = weight_of(name)
    x = torch.randn(11, 600).to(DENSE.get(name, torch.bfloat16))[:, :512]
    whole_numbers = name not in DENSE and "FP8" not in name
    with on_path(path):
        many = cpu.cpu_product(x, weight)
        assert_close(name, many, (in_eight_bits(x) if whole_numbers else x).double() @ values.T, 2**-8)
        with threads(3):
            assert torch.equal(cpu.cpu_product(x, weight), many)
            for rows in (1, 3, 7):
                few = cpu.cpu_product(x[-rows:], weight)
                assert_close(name, few, many[-rows:].double(), 0 if whole_numbers or rows > 1 else 2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name not in DENSE])
def test_float32_inputs_are_not_rounded(name):
    (weight, values), x, bias = weight_of(name), torch.randn(2, 131, 512), nn.Parameter(torch.randn(136))
    with torch.no_grad():
        for rows in (x, x[:1, :1]):
            got = quantised_linear(rows, weight._replace(bias=bias))
            assert_close(name, got, rows.double() @ values.T + bias, 2e-6)


@pytest.mark.parametrize("name", GGUF_FORMATS)
@torch.no_grad()
def test_an_embedding_gives_the_files_values(name):
    (weight, values), ids = weight_of(name), torch.randint(136, (2, 3))
    embedding = QuantisedEmbedding(nn.Embedding(136, 512), weight.format, weight.data)
    assert torch.equal(embedding(ids), values[ids].float())
    with pytest.raises(IndexError):
        embedding(ids + 136)


def test_narrow_inputs_are_not_rounded():
    (weight, _), x = weight_of("Q4_0", K=256), torch.randn(3, 256).bfloat16()
    assert torch.equal(cpu.cpu_product(x, weight), cpu.cpu_product(x.float(), weight).bfloat16())


@torch.no_grad()
def test_a_row_of_zeros_or_with_nan_affects_no_other():
    (weight, _), x = weight_of("Q4_0"), torch.randn(3, 512).bfloat16()
    x[0], x[1, 40] = 0, torch.nan
    y = quantised_linear(x, weight)
    assert not y[0].any() and y[1].isnan().all() and torch.equal(y[2:], quantised_linear(x[2:], weight))
    assert quantised_linear(x[:0], weight).shape == (0, 136)
    with pytest.raises(RuntimeError, match="cannot multiply"):
        quantised_linear(x[:, :480], weight)


def module_of(name, N, K):
    weight, values = weight_of(name, N, K)
    return QuantisedLinear(nn.Linear(K, N, bias=False), weight.format, weight.named_tensors()), values


@torch.no_grad()
def test_a_projection_with_a_hook_is_called(spy):
    (module, _), x, called = module_of("Q4_0", 32, 64), torch.randn(2, 64).bfloat16(), spy((cpu, "cpu_product"))
    plain = project(x, module)
    module.register_forward_hook(lambda *arguments: -arguments[2])
    assert torch.equal(project(x, module), -plain) and len(called) == 2


def test_reentrant_checkpointing_rounds_in_neither_of_its_passes():
    (module, _), x = module_of("Q4_0", 32, 512), torch.randn(2, 512).bfloat16().requires_grad_()
    with using("torch"):
        want = module(x)
    assert torch.equal(torch.utils.checkpoint.checkpoint(project, x, module, use_reentrant=True), want)


@pytest.mark.parametrize("tokens", [1, 5, 300])
@torch.no_grad()
def test_packed_experts(tokens, spy):
    mlps = ExpertList(MLP(64, 32, Activation("silu")) for _ in range(5))
    for mlp in mlps:
        for name, sizes in zip(mlp.names, [(32, 64), (32, 64), (64, 32)]):
            setattr(mlp, name, module_of("Q4_0", *sizes)[0])
    x, weights, called = torch.randn(1, tokens, 64), torch.rand(1, tokens, 2), spy((cpu_experts, "cpu_product"))
    chosen = torch.rand(1, tokens, 4).topk(2).indices  # the last expert has no token
    with using("torch"):
        want = mlps(x, chosen, weights)
    with threads(2):
        assert_close("experts", mlps(x, chosen, weights), want.double(), 1e-5)
    assert len(called) == 3
    assert mlps(x, chosen + 5, weights).isnan().all()


@torch.no_grad()
def test_stacked_experts_in_bfloat16(spy):
    up, down, x = (torch.randn(shape).bfloat16() / 4 for shape in ((6, 64, 32), (6, 32, 32), (3, 32)))
    chosen, weights, called = torch.rand(3, 6).topk(2).indices, torch.rand(3, 2), spy((cpu_experts, "cpu_product"))
    want = experts(x.double(), chosen, weights.double(), up.double(), down.double(), Activation("silu"), gated=True)
    assert_close("experts", experts(x, chosen, weights, up, down, Activation("silu"), gated=True), want, 2e-2)
    assert len(called) == 2
