"""The autograd function of plain LoRA layers, against PEFT's own layers."""

import copy
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from modeling.layers.mlp import MLP
from modeling.ops.activation.entry import Activation
from modeling.ops.linear import lora
from modeling.ops.linear.entry import project_all

from ..tiny import using
from .compare import DEVICE, TOLERANCE, assert_close
from .test_quantised_kernels import quantised

INPUTS, OUTPUTS = 64, {"q": 48, "k": 16, "v": 24}
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
# The dtypes of the base and its input, of the adapter, and of autocast.
MODES = [
    (FP64, FP64, None), (FP32, FP32, None), (BF16, BF16, None), (BF16, FP32, None),
    (BF16, FP32, BF16), (FP32, FP32, BF16), (FP32, FP32, FP16), (FP64, FP64, BF16),
]  # fmt: skip
each_mode = pytest.mark.parametrize("dtype, adapter, autocast", MODES, ids=str)


@pytest.fixture
def fused(monkeypatch):
    """The number of layers in each call of the function."""
    counts, apply = [], lora._Products.apply
    monkeypatch.setattr(lora._Products, "apply", lambda *args: counts.append(len(args[3])) or apply(*args))
    return counts


def adapt(module, targets, adapter=FP32, **settings):
    config = LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, target_modules=list(targets), **settings)
    get_peft_model(module, config)
    for name, weight in module.named_parameters():
        weight.data = weight.data.to(adapter) if "lora_" in name else weight.data
    return module.train()


def layers(dtype=FP32, adapter=FP32, targets="qkv", base=lambda linear: linear, **settings):
    """They differ in their widths, ranks, scales and biases."""
    linears = {name: base(nn.Linear(INPUTS, size, name != "k", DEVICE, dtype)) for name, size in OUTPUTS.items()}
    return adapt(nn.Sequential(nn.ModuleDict(linears)), targets, adapter, rank_pattern={"v": 3}, **settings)[0]


def tokens(dtype=FP32, shape=(2, 5)):
    return torch.randn(*shape, 2 * INPUTS, device=DEVICE, dtype=dtype)[..., :INPUTS].requires_grad_()


def ours(module, x):
    return project_all(x, *module.values())


def pefts(module, x):
    return tuple(linear(x) for linear in module.values())


def results(call, module, x, autocast=None):
    """The outputs, changed in place as a caller may do, and then every gradient."""
    torch.manual_seed(1)
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        outputs = [y.mul_(2) for y in call(module, x)]
    leaves = {name: t for name, t in {"x": x, **dict(module.named_parameters())}.items() if t.requires_grad}
    for leaf in leaves.values():
        leaf.grad = None
    torch.autograd.backward(outputs, [torch.randn(y.shape).bfloat16().to(y) for y in outputs])
    return {f"output {i}": y.detach() for i, y in enumerate(outputs)} | {name: t.grad for name, t in leaves.items()}


def check(module, x, autocast=None, call=ours, twin=pefts):
    got, want = results(call, module, x, autocast), results(twin, module, x, autocast)
    assert {name: t.dtype for name, t in got.items()} == {name: t.dtype for name, t in want.items()}
    for name in want:
        assert_close(name, got[name], want[name], TOLERANCE[want["output 0"].dtype if autocast is None else autocast])


@each_mode
@pytest.mark.parametrize("targets", ["qkv", "qv", "k"])
def test_equals_pefts_layers(fused, dtype, adapter, autocast, targets):
    check(layers(dtype, adapter, targets), tokens(dtype), autocast)
    assert fused == [len(targets)]


@each_mode
def test_is_as_near_to_float64_as_peft(fused, dtype, adapter, autocast):
    module, x = layers(dtype, adapter).requires_grad_(), tokens(dtype, (4, 64))
    exact = results(pefts, copy.deepcopy(module).double(), x.detach().double().requires_grad_())
    got, want = results(ours, module, x, autocast), results(pefts, module, x, autocast)
    assert fused == [3]
    for name, value in exact.items():
        assert (got[name] - value).norm() <= 1.4 * (want[name] - value).norm() + 1e-7 * value.norm(), name


@pytest.mark.parametrize("trained", ["", "x", "lora_A", "lora_B", "k.lora", "base_layer.weight", "base_layer.bias"])
@pytest.mark.parametrize("dtype, adapter, autocast", MODES[1:6], ids=str)
def test_trains_any_part_and_keeps_no_more_than_peft(fused, trained, dtype, adapter, autocast):
    module, x = layers(dtype, adapter), tokens(dtype, (64,)).detach().clone().requires_grad_(trained in ("", "x"))
    for name, weight in module.named_parameters():
        weight.requires_grad_(trained in name)

    def kept(call):
        saved = []
        with (
            torch.autocast(DEVICE.type, autocast, enabled=autocast is not None),
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage()), lambda _: None),
        ):
            call(module, x)
        sizes = {storage.data_ptr(): storage.nbytes() for storage in saved}
        return sum(sizes.values()) - sum(sizes.get(weight.data_ptr(), 0) for weight in module.parameters())

    stacked = sum(linear.lora_A.default.weight.nbytes for linear in module.values())  # the one copy that PEFT lacks
    assert kept(ours) <= kept(pefts) + stacked
    check(module, x, autocast, lambda *args: [torch.cat(ours(*args), -1)], lambda *args: [torch.cat(pefts(*args), -1)])
    assert fused == [3, 3]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests take this path on a GPU")
def test_gradients_that_are_written_in_float32(monkeypatch):
    """The CPU has no such product, so it is imitated."""
    addmm, written = torch.addmm, []

    def with_out_dtype(total, a, b, out_dtype=None, **options):
        written.extend([(a.dtype, b.dtype, out_dtype)] if out_dtype else [])
        return addmm(total, a.to(total.dtype), b.to(total.dtype), **options)

    monkeypatch.setattr(torch, "addmm", with_out_dtype)
    monkeypatch.setattr("modeling.ops.autograd.sums_in_float32", lambda device: True)
    check(layers(BF16), tokens(BF16), BF16)
    check(layers(BF16, BF16), tokens(BF16), BF16)
    assert written == [(BF16, BF16, FP32)] * 4


def four_bit(linear):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer = bitsandbytes.nn.Linear4bit(INPUTS, linear.out_features, linear.bias is not None, quant_type="nf4")
    layer.load_state_dict(linear.state_dict())
    return layer.to(DEVICE)


@pytest.mark.parametrize("dtype, autocast", [(FP32, None), (BF16, None), (BF16, BF16), (FP32, BF16)], ids=str)
@pytest.mark.parametrize("base", [partial(quantised, name="NVFP4"), four_bit], ids=["nvfp4", "nf4"])
def test_on_a_quantised_base(fused, monkeypatch, base, dtype, autocast):
    monkeypatch.setattr(nn.Sequential, "is_loaded_in_4bit", base is four_bit, raising=False)  # PEFT goes by this
    check(layers(dtype, base=base), tokens(dtype), autocast)
    assert fused == [3]


@pytest.mark.parametrize("targets", ["qkv", "k"])
@pytest.mark.parametrize("base", [partial(quantised, name="NVFP4"), four_bit], ids=["nvfp4", "nf4"])
def test_with_the_kernels_a_quantised_base_is_unpacked_in_both_passes_and_not_called(monkeypatch, base, targets):
    from modeling.ops.linear import dequantise_triton as kernels

    monkeypatch.setattr(nn.Sequential, "is_loaded_in_4bit", base is four_bit, raising=False)
    module, x = layers(targets=targets, base=base), tokens()
    pefts(module, x)  # bitsandbytes takes its compute dtype from the first input
    unpacked, unpack, adapted = [], kernels.dequantise_triton, [module[name] for name in targets]

    def with_kernels(_, x):
        with using("triton"), monkeypatch.context() as patch:
            patch.setattr(type(adapted[0].base_layer), "forward", None)
            return project_all(x, *adapted)

    monkeypatch.setattr(kernels, "dequantise_triton", lambda w, dtype: unpacked.append(w.N) or unpack(w, dtype))
    results(with_kernels, module, x)
    assert unpacked == 2 * [OUTPUTS[name] for name in targets]
    check(nn.ModuleDict(zip(targets, adapted)), x, call=with_kernels)


@pytest.mark.parametrize("kind", ["reentrant", "whole", "selective"])
def test_under_checkpointing(fused, kind):
    products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default])
    options = {"use_reentrant": kind == "reentrant", **({"context_fn": products} if kind == "selective" else {})}

    def checkpointed(module, x):
        return checkpoint(lambda x: tuple(y * 1 for y in ours(module, x)), x, **options)

    check(layers(BF16), tokens(BF16, (2, 40)), BF16, checkpointed)  # too many for the step kernels of a GPU
    assert fused == [3, 3]


def test_a_backward_pass_under_autocast_keeps_the_forwards_precision(fused):
    module, x = layers(), tokens()
    loss, want = (sum(y.sin().sum() for y in call(module, x)) for call in (ours, pefts))
    with torch.autocast(DEVICE.type, BF16):
        (got,) = torch.autograd.grad(loss, x)
    assert_close("x", got, torch.autograd.grad(want, x)[0], 1e-4)
    assert fused == [3]


def test_an_mlp_takes_two_calls(fused):
    mlp = adapt(MLP(INPUTS, 48, Activation("silu")).to(DEVICE), ["gate_proj", "up_proj", "down_proj"])

    def by_modules(mlp, x):
        return [mlp.down_proj(nn.functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x))]

    check(mlp, tokens(), call=lambda mlp, x: [mlp(x)], twin=by_modules)
    assert fused == [2, 1]


@pytest.mark.parametrize("settings", [{"lora_dropout": 0.5}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_other_kinds_of_layer_are_called(fused, settings):
    check(layers(targets="qv", **settings), tokens())
    assert not fused


@pytest.mark.parametrize("path", ["", "base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"])
def test_a_hooked_layer_is_called(fused, path):
    module = layers()
    module["k"].get_submodule(path).register_forward_hook(lambda module, inputs, output: 3 * output)
    check(module, tokens())
    assert fused == [2]


@pytest.mark.parametrize("change", [lambda layer: layer.merge(), lambda layer: layer.enable_adapters(False)])
def test_an_idle_adapter_adds_nothing(fused, change):
    module = layers()
    change(module["k"])
    module["k"].requires_grad_(False)
    check(module, tokens())
    assert fused == [2]


def test_unusual_inputs_and_dtypes_are_left_to_peft(fused):
    check(layers(), tokens(shape=(0,)))
    check(layers(FP32, BF16), tokens())
    check(layers(FP32, FP64), tokens(), BF16)
    mixed = layers(BF16)
    mixed["k"].bfloat16()
    check(mixed, tokens(BF16))
    with pytest.raises(RuntimeError, match="dtype"):
        ours(layers(BF16), tokens())
    assert not fused


def test_the_reference_and_the_compiler_call_the_layers(fused):
    with using("reference"):
        check(layers(), tokens())
    check(layers(), tokens(), call=torch.compile(ours, fullgraph=True, backend="eager"))
    assert not fused
