"""Norms, activations, attention, KDA, experts and the loss at published widths."""

from unittest import mock

import pytest
import torch

from modeling.ops.activation.entry import Activation, activate
from modeling.ops.attention import dense as attention
from modeling.ops.attention import flash as attention_flash
from modeling.ops.experts import entry as experts
from modeling.ops.kda import dense as kda
from modeling.ops.loss import entry as loss
from modeling.ops.norm.entry import add_norm
from modeling.ops.segments import Segments

from ..ops.compare import TOLERANCE, assert_close, require, using
from ..ops.test_activation import ACTIVATIONS, check_activated_linear
from ..ops.test_attention import CASES, check_attention
from ..ops.test_experts import check_experts, experts_inputs
from ..ops.test_kda import check_kda, kda_inputs
from ..ops.test_loss import check_loss, loss_inputs
from ..ops.test_norm import check_add_norm, check_norm, check_norm_parts

pytestmark = pytest.mark.gpu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
SILU, RELU2 = Activation("silu"), Activation("relu2")


@each_dtype
def test_norms(dtype):
    check_norm("triton", (2, 301, 7168), dtype, groups=8, gate=True, gate_first=True)
    check_norm("triton", (2, 301, 32, 128), dtype, gate=True)
    check_norm("triton", (1, 1, 4096), dtype, offset=1.0)
    check_norm_parts("triton", (2, 3001), (160, 16, 16), dtype)
    check_norm_parts("triton", (2, 301), (64, 64, 256), dtype)
    check_add_norm("triton", (2, 301, 2688), dtype, dtype, center=False)
    check_add_norm("triton", (2, 301, 2560), FP32, dtype, center=True)


@each_dtype
def test_activations(dtype):
    for activation in ACTIVATIONS[:3]:
        check_activated_linear("triton", (1, 301, 9216), dtype, activation, gated=activation != RELU2)


@pytest.mark.parametrize("implementation", ["sdpa", "flash_attention_2"])
@pytest.mark.parametrize(
    "heads, sizes, dtype",
    [((20, 1), (128, 128), BF16), ((32, 32), (192, 128), BF16), ((40, 8), (64, 64), FP16)],
    ids=str,
)
def test_flash_attention(implementation, heads, sizes, dtype):
    if implementation != "sdpa":
        require("attention")
        dtype = BF16  # flash-attn can be built without float16
    name = "flash_attention" if implementation == "sdpa" else "_package"
    for case, time in [(case, 301) for case in CASES] + [(CASES[-1], 1), (CASES[2], 1)]:
        with mock.patch.object(attention_flash, name, wraps=getattr(attention_flash, name)) as kernel:
            check_attention(case, dtype, time, heads, sizes, implementation=implementation)
        assert kernel.called


def test_float32_attention():
    for case in CASES:
        check_attention(case, FP32, 301, (8, 2), (192, 128))


@pytest.mark.parametrize("heads, sizes", [((8, 2), (128, 128)), ((2, 2), (192, 128))], ids=str)
def test_long_attention(heads, sizes):
    check_attention(CASES[0], BF16, attention_flash.CUDNN_FROM_TOKENS + 5, heads, sizes)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_attention_builds_no_square_matrix(dtype):
    q = torch.randn(1, 32768, 1, 64, device="cuda", dtype=dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention.attention_dense(q, q, q, Segments(1, 32768), scale=0.1, window=512)
    assert torch.cuda.max_memory_allocated() - before < 32768**2 // 8


@each_dtype
def test_recurrent_kda(dtype):
    check_kda("triton", kda_inputs(3, 150, 32, 128, dtype, "slow"), "both")
    check_kda("triton", kda_inputs(1, 150, 32, 128, dtype, "strong", state=False), "plain", -5.0)


@pytest.mark.parametrize(
    "layout, dtype, decay, lower_bound",
    [("padded", BF16, "usual", None), ("both", BF16, "slow", None), ("padded", FP16, "strong", -5.0)],
    ids=str,
)
def test_fla_kda(layout, dtype, decay, lower_bound):
    require("kda")
    check_kda("package", kda_inputs(3, 150, 4, 128, dtype, decay), layout, lower_bound, tolerance=3e-2)


def test_float32_kda_trains_in_torch():
    inputs = kda_inputs(3, 150, 4, 128)
    assert kda._backend(inputs["v"], training=True) == "torch"
    check_kda("torch", inputs, "both")


@each_dtype
@pytest.mark.parametrize(
    "tokens, count, k, width, inner, gated",
    [(301, 12, 6, 2688, 1856, False), (301, 256, 8, 2304, 64, True), (9, 16, 2, 2304, 1024, True)],
)
def test_experts(dtype, tokens, count, k, width, inner, gated):
    inputs = experts_inputs(tokens, count, k, width, inner, gated, dtype)
    torch.full((2**27,), torch.nan, device="cuda")  # an unused expert's gradient must be written, not left
    activation = SILU if gated else RELU2
    check_experts("triton", inputs, activation, gated)
    with torch.no_grad():
        fused = experts.experts(**inputs, activation=activation, gated=gated)
        with using(experts, "reference"):
            want = experts.experts(**inputs, activation=activation, gated=gated)
    assert_close("the inference kernels' sum", fused, want, TOLERANCE[dtype])


def test_experts_without_torchs_grouped_mm(monkeypatch):
    monkeypatch.setattr("modeling.ops.experts.grouped._has_grouped_mm", lambda device: False)
    check_experts("triton", experts_inputs(301, 12, 6, 2688, 1856, False, BF16), RELU2, False)


@each_dtype
def test_a_graph_replays_norm_experts_and_activation(dtype):
    t, weight = experts_inputs(16, 16, 2, 2304, 1024, True, dtype), torch.ones(2304, device="cuda")

    def step():
        h, total = add_norm(t["x"], t["x"], weight, 1e-5)
        return activate(experts.experts(**t | {"x": h}, activation=SILU, gated=True), total, SILU)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    t["x"].normal_()
    t["chosen"].add_(3).remainder_(16)
    graph.replay()
    assert torch.equal(out, step())


@each_dtype
@pytest.mark.parametrize("vocabulary", [200064, 50277])
def test_loss(dtype, vocabulary, monkeypatch):
    monkeypatch.setattr(loss, "KERNEL_CHUNK", 128 * vocabulary)
    check_loss("triton", loss_inputs(301, 256, vocabulary, dtype))
