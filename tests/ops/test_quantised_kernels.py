"""The kernels that read quantised weights and LoRA factors, against the dequantised weights and PEFT's own layers."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from benchmarks.quantised import CONVERTERS
from modeling.compat.peft import adapt_quantised_experts
from modeling.layers.experts import Experts, call_experts
from modeling.layers.mlp import GATED, MLP, UNGATED
from modeling.layers.quantised import QuantisedLinear
from modeling.layers.quantised_experts import QuantisedExperts
from modeling.ops.activation.entry import Activation
from modeling.ops.experts import composed
from modeling.ops.linear import split_k, tiled
from modeling.ops.linear.dequantise import dequantise
from modeling.ops.linear.dequantise_triton import dequantise_triton
from modeling.ops.linear.entry import project, project_all
from modeling.ops.linear.formats import FLOAT8
from modeling.ops.linear.weight import quantised_weight

from ..tiny import using
from .compare import DEVICE, TOLERANCE, assert_close
from .test_dequantise import BY_NAME, ENCODERS

GPU = DEVICE.type == "cuda"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
HALF = DTYPES[-1]
# On a GPU, a published width that is no multiple of 128.
OUTPUTS, INPUTS, HIDDEN, INNER = (1856, 2688, 2688, 1856) if GPU else (136, 160, 64, 32)
SILU, RELU2 = Activation("silu"), Activation("relu2")


@pytest.fixture(autouse=True)
def by_kernels():
    with using("triton"):
        yield


@pytest.fixture
def calls(spy):
    """The names of the entries that were taken, since each operation can fall back on calling its modules."""
    return spy((split_k, "split_k_gemm"), (composed, "composed_experts"))


def quantised(linear, name):
    parts, _ = ENCODERS[name](linear.weight.detach().float().cpu())
    form = BY_NAME[name]
    return QuantisedLinear(linear, form, {part: parts[part] for part in form.parts if part in parts}).to(DEVICE)


def quantise_all(module, name):
    for path, linear in list(module.named_modules()):
        if type(linear) is nn.Linear:
            module.set_submodule(path, quantised(linear, name))
    return module


def adapted(module, **settings):
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False, **settings})
    return inject_adapter_in_model(config, module).to(DEVICE).eval()


def by_modules(call, *inputs):
    with using("reference"):
        return call(*inputs)


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def with_every_code(weight):
    """Random bits hold each code many times. A NaN code becomes 0, and e4m3 scales take every value too."""

    def random_bits(tensor):
        bits = torch.randint(256, (tensor.nbytes,), dtype=torch.uint8, device=DEVICE)
        bits[:256] = torch.arange(256)[: len(bits)]
        if tensor.dtype == FLOAT8:
            bits[bits & 0x7F == 0x7F] = 0
        return bits.view(tensor.dtype).view(tensor.shape)

    scales = tuple(random_bits(t) if t.dtype in (FLOAT8, torch.int32) else t for t in weight.scales)
    return weight._replace(data=random_bits(weight.data), scales=scales)


@pytest.mark.parametrize("name", BY_NAME)
def test_every_code_of_every_format(name):
    weight = with_every_code(quantised(nn.Linear(INPUTS, OUTPUTS, bias=False), name).stored())
    want = dequantise(weight, torch.float32)
    torch.testing.assert_close(dequantise_triton(weight, torch.float32), want, rtol=1e-6, atol=0)
    for dtype in DTYPES[1:]:
        check_columns(weight, torch.arange(16), dtype)
        check_columns(weight, torch.randperm(INPUTS)[:8], dtype)


def check_columns(weight, columns, dtype):
    """Each row has a single one, so that the product is that column of the weights."""
    rows = F.one_hot(columns, weight.K).to(DEVICE, dtype)
    got, want = split_k.split_k_gemm(rows, [weight]), dequantise(weight, torch.float32).T
    torch.testing.assert_close(got.float(), want[columns], rtol=2 * torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("run", [8, 64], ids=["Ampere", "Hopper"])
@pytest.mark.parametrize("name, K", [("NVFP4", 304), ("GPTQ", 160), ("FP8", 140)])
def test_every_tile_pairs_each_column_with_its_weights(name, K, run, monkeypatch):
    """K ends inside a tile and inside a run."""
    monkeypatch.setattr(tiled, "longest_run", lambda device: run)
    weight, columns = quantised(nn.Linear(K, 8, bias=False), name).stored(), torch.randperm(K)
    for some in columns.tensor_split([13, 13 + 30, 13 + 30 + 64]):
        check_columns(weight, some, HALF)


@pytest.mark.parametrize("divided", [False, True])
@pytest.mark.parametrize("name, K", [("NVFP4", 1312), ("GPTQ", 1056), ("FP8", 528)])
def test_the_skinny_gemm_pairs_each_column_with_its_weights(name, K, divided, monkeypatch, spy):
    """K takes several tiles, and ends inside one."""
    monkeypatch.setattr(split_k, "SPLIT_FROM", 0 if divided else math.inf)
    linear, called = quantised(nn.Linear(K, 40, bias=False), name), spy((split_k, "skinny_gemm"))
    x = random(7, K, dtype=torch.float16)
    with torch.no_grad():
        assert_close("product", project(x, linear), x.float() @ dequantise(linear.stored(), torch.float32).T, 1e-3)
    assert bool(called) == (name == "FP8" or not divided)


def test_a_width_that_splits_a_word_is_left_to_torch():
    linear, x = quantised(nn.Linear(6, 8, bias=False), "FP8"), random(2, 6)
    assert not linear.stored().readable
    assert_close("product", project(x, linear), x @ dequantise(linear.stored(), torch.float32).T, 1e-5)


@pytest.mark.parametrize("tiles, programs", [(18, 2.7), (62, 0.53), (35, 0.01), (1, 9.0)])
def test_the_splits_fill_the_multiprocessors_where_they_can(tiles, programs):
    count = -(-tiles // split_k._tiles_per_split(tiles, programs, 3.5))
    assert count <= split_k.MAX_SPLITS and (count * programs >= 3.5 or count > split_k.MAX_SPLITS // 2)


@pytest.mark.parametrize("name", BY_NAME)
@torch.no_grad()
def test_projections_of_one_format_share_a_launch(name, calls):
    rows, dtype = (70, HALF) if "FP4" in name else (1, HALF) if "FP8" in name else (5, torch.float32)
    linears = [quantised(nn.Linear(INPUTS, size, bias=rows == 1), name) for size in (OUTPUTS, 8)]
    x = random(1, rows, INPUTS + 3, dtype=dtype)[..., 1:-2]
    for got, linear in zip(project_all(x, *linears), linears):
        want = F.linear(x.float(), dequantise(linear.stored(), torch.float32), linear.bias)
        assert_close("product", got, want, TOLERANCE[dtype])
    assert calls == ["split_k_gemm"]


@pytest.mark.parametrize("name", ["INT4 with zero points", "GPTQ"])
def test_a_last_group_that_is_short(name):
    form = BY_NAME[name]
    parts, values = ENCODERS[name](torch.randn(16, 160), group=128)
    form = replace(form, block=(128, 1) if form.transposed else (1, 128))
    weight = quantised_weight(form, *(parts[part].to(DEVICE) for part in form.parts if part))
    torch.testing.assert_close(dequantise_triton(weight, torch.float32).cpu(), values)


@pytest.mark.parametrize("kind, nested, K", [("nf4", True, INPUTS), ("nf4", False, 128), ("fp4", False, 24)])
@torch.no_grad()
def test_bitsandbytes(kind, nested, K, calls):
    bnb = pytest.importorskip("bitsandbytes")
    linear = bnb.nn.Linear4bit(K, OUTPUTS, bias=False, compress_statistics=nested, quant_type=kind).to(DEVICE)
    state = linear.weight.quant_state
    state.shape = torch.Size([1, K * OUTPUTS])  # on some CPUs it would begin a block with each row
    weight, x = bnb.functional.dequantize_4bit(linear.weight.data, state).view(OUTPUTS, K), random(3, K)
    assert_close("product", project(x, linear), x @ weight.T, 1e-5)
    assert_close("product", project(x.to(HALF), linear), x @ weight.T, TOLERANCE[HALF])
    assert calls == ["split_k_gemm"] * 2


@pytest.mark.parametrize(
    "name, rows, dtype, names, merged",
    [
        (None, 1, HALF, GATED, False),
        (None, 20, torch.float32, UNGATED, True),
        ("NVFP4", 1, torch.float32, UNGATED, False),
        ("FP8", 3, HALF, GATED, False),
        ("NVFP4", 8, HALF, UNGATED, True),
    ],
)
@torch.no_grad()
def test_an_adapted_mlp_is_two_products(name, rows, dtype, names, merged, calls):
    mlp = MLP(HIDDEN, 2 * INNER + 32, SILU, names, merged=merged, bias=merged).to(dtype)
    mlp, x = (
        adapted(quantise_all(mlp, name) if name else mlp, target_modules=list(names)),
        random(rows, HIDDEN, dtype=dtype),
    )
    assert_close("output", mlp(x), by_modules(mlp, x).float(), 2 * TOLERANCE[dtype])
    assert calls == ["split_k_gemm"] * 2


@pytest.mark.parametrize(
    "name, names, merged", [("NVFP4", UNGATED, True), ("FP8", GATED, False), ("INT4", UNGATED, False)]
)
@torch.no_grad()
def test_a_quantised_mlp_takes_the_skinny_gemm(name, names, merged, spy):
    mlp = quantise_all(MLP(HIDDEN, INNER + 64, SILU, names, merged=merged, bias=True).to(HALF), name)
    x, called = random(3, HIDDEN + 3, dtype=HALF)[:, 1:-2], spy((split_k, "skinny_gemm"))
    assert_close("output", mlp(x), by_modules(mlp, x).float(), 2 * TOLERANCE[HALF])
    assert len(called) == 2


@pytest.mark.parametrize(
    "settings, fused",
    [
        ({"use_rslora": True, "r": 70}, 2),
        ({"target_modules": ["up_proj"]}, 1),
        ({"rank_pattern": {"up_proj": 2}}, 3),
        ({"lora_dropout": 0.5}, 2),
        ({"use_dora": True}, 0),
        ({"lora_bias": True}, 0),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
@torch.no_grad()
def test_what_the_kernels_cannot_express_is_called(settings, fused, calls):
    mlp, x = adapted(MLP(32, 16, SILU, bias=True), **{"target_modules": list(GATED), **settings}), random(2, 32)
    assert_close("output", mlp(x), by_modules(mlp, x), 1e-4)
    assert len(calls) == fused


@torch.no_grad()
def test_the_state_of_an_adapter_is_followed(calls):
    mlp, x = adapted(MLP(32, 16, SILU), target_modules=["down_proj"], lora_dropout=0.5), random(2, 32)
    layer, on = mlp.down_proj, mlp(x)
    layer.enable_adapters(False)
    assert_close("disabled", mlp(x), by_modules(mlp, x), 1e-4)
    assert not torch.allclose(mlp(x), on, atol=1e-3)
    layer.enable_adapters(True)
    layer.merge()
    assert_close("merged", mlp(x), on, 1e-4)
    layer.unmerge()
    calls.clear()
    mlp.train()(x)
    adapted(mlp, target_modules=["down_proj"]).down_proj.lora_A["default"].register_forward_hook(lambda *_: None)
    mlp(x)
    assert not calls


def check_experts(module, tokens, dtype, calls, training):
    """One expert has no token."""
    chosen = (torch.rand(tokens, 4, device=DEVICE) * torch.tensor([1, 0, 1, 1], device=DEVICE)).topk(2).indices
    leaves = [random(1, tokens, HIDDEN, dtype=dtype), torch.rand(1, tokens, 2, device=DEVICE)]
    leaves = [leaf.requires_grad_(training) for leaf in leaves] + [p for p in module.parameters() if p.requires_grad]
    results, grad = [], random(1, tokens, HIDDEN, dtype=dtype)
    for backend in ("triton", "torch"):
        with using(backend), torch.set_grad_enabled(training):
            y = call_experts(module, leaves[0], chosen[None], leaves[1])
            results.append([y, *(torch.autograd.grad(y, leaves, grad) if training else ())])
    assert calls == ["composed_experts"]
    for got, want in zip(*results):
        assert_close("output or gradient", got, want.float(), 3 * TOLERANCE[dtype])


def stacked(names, dtype):
    experts = Experts(4, HIDDEN, INNER, SILU if names == GATED else RELU2, names)
    experts.initialise(HIDDEN**-0.5)
    return experts.to(DEVICE, dtype).requires_grad_(False)


@pytest.mark.parametrize(
    "name, names, tokens, dtype, lora, training",
    [
        ("NVFP4", UNGATED, 1, HALF, False, False),
        ("NVFP4", GATED, 8, HALF, False, False),
        ("MXFP4", GATED, 40, HALF, False, False),
        ("MXFP8", UNGATED, 40, HALF, False, False),
        ("AWQ", GATED, 130 if GPU else 9, HALF, False, False),
        ("FP8", GATED, 5, torch.float32, True, False),
        (None, UNGATED, 3, HALF, True, False),
        ("NVFP4", UNGATED, 301 if GPU else 7, HALF, True, True),
        ("FP8 by channel", GATED, 5, torch.float32, False, True),
    ],
)
def test_separate_experts_run_as_stacks(name, names, tokens, dtype, lora, training, calls):
    experts = stacked(names, dtype).separate()
    experts = quantise_all(experts, name) if name else experts
    check_experts(adapted(experts, target_modules=list(names)) if lora else experts, tokens, dtype, calls, training)


@pytest.mark.parametrize(
    "name, names, tokens, dtype, adapters, training",
    [
        ("NVFP4", UNGATED, 1, HALF, 0, False),
        ("AWQ", GATED, 130 if GPU else 9, HALF, 0, False),
        ("FP8", GATED, 5, torch.float32, 2, True),
        ("NVFP4", UNGATED, 301 if GPU else 7, HALF, 1, True),
        ("nf4", UNGATED, 301 if GPU else 7, HALF, 1, True),
    ],
)
def test_quantised_stacks_and_their_adapters_run_in_the_kernels(name, names, tokens, dtype, adapters, training, calls):
    experts = stacked(names, dtype).separate()
    if name == "nf4":
        pytest.importorskip("bitsandbytes")
        for mlp, projection in ((mlp, projection) for mlp in experts for projection in names):
            mlp.add_module(projection, CONVERTERS[name](mlp.get_submodule(projection)))
    holder = nn.ModuleDict({"experts": QuantisedExperts.of(experts if name == "nf4" else quantise_all(experts, name))})
    targets = [f"experts.{name}" for name, _ in holder.experts.named_parameters()]
    for index in range(adapters):
        config = LoraConfig(r=4 + index, target_modules=[], target_parameters=targets, init_lora_weights=False)
        adapt_quantised_experts(QuantisedExperts, config)
        inject_adapter_in_model(config, holder, str(index))
    for layer in (layer for layer in holder.modules() if hasattr(layer, "set_adapter")):
        layer.set_adapter([str(index) for index in range(adapters)])
    assert sum(weight.requires_grad for weight in holder.parameters()) == 4 * adapters
    check_experts(holder.experts, tokens, dtype, calls, training)


def test_experts_in_half_precision_read_a_float32_adapter(calls):
    """`get_peft_model` keeps adapters in float32."""
    experts = stacked(UNGATED, HALF).separate().to_empty(device=DEVICE).apply(reset).to(HALF).requires_grad_(False)
    for name, weight in adapted(experts, target_modules=list(UNGATED), r=8).named_parameters():
        weight.data = weight.data.float() if "lora_" in name else weight.data
    check_experts(experts, 3, HALF, calls, training=False)


@pytest.mark.parametrize("names, training", [(GATED, True), (UNGATED, False)])
def test_lora_on_stacked_experts_leaves_their_weights_alone(names, training, calls):
    holder = nn.ModuleDict({"experts": stacked(names, torch.float32)})
    targets = [f"experts.{name}" for name, _ in holder.experts.named_parameters()]
    check_experts(
        adapted(holder, target_modules=[], target_parameters=targets).experts, 6, torch.float32, calls, training
    )


@torch.no_grad()
def test_a_stack_follows_a_replaced_expert_and_yields_to_a_hook(calls):
    experts = quantise_all(stacked(UNGATED, torch.float32).separate().to_empty(device="cpu").apply(reset), "FP8")
    check_experts(experts, 4, torch.float32, calls, training=False)
    experts[0], experts[2] = copy.deepcopy(experts[2]), experts[0]
    calls.clear()
    check_experts(experts, 4, torch.float32, calls, training=False)
    experts[3].up_proj.register_forward_hook(lambda *_: None)
    assert experts.stacks() is None


def reset(module):
    if isinstance(module, nn.Linear):
        module.reset_parameters()
