"""Products with FP8 activations, against the dequantised weights times activations that torch has rounded."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from modeling.layers.experts import Experts
from modeling.layers.mlp import GATED, MLP, UNGATED
from modeling.layers.quantised import QuantisedLinear
from modeling.ops.activation import kernels as activation_kernels
from modeling.ops.linear import entry, rounding
from modeling.ops.linear.dequantise import dequantise
from modeling.ops.linear.entry import project
from modeling.ops.linear.formats import FLOAT8
from modeling.ops.norm.entry import add_norm, gated_norm_rounded, norm

from ..tiny import using
from .compare import DEVICE
from .test_quantised_kernels import GPU, RELU2, SILU, adapted, by_modules, quantise_all, random

OUTPUTS, INPUTS, INNER = (1856, 2688, 1856) if GPU else (48, 272, 32)
MANY = 700 if GPU else 40
BF16, CLOSE = torch.bfloat16, 8e-3  # rounding the activations moves a product by about 3%


@pytest.fixture(autouse=True)
def in_inference(monkeypatch):
    if not GPU:
        monkeypatch.setattr(entry, "MAX_QUANTISED_ROWS", 32)
    with using("triton"), torch.no_grad():
        yield


def declared(module, name="FP8 by channel", dtype=BF16):
    holder = quantise_all(nn.Sequential(module.to(dtype)), name)
    for layer in holder.modules():
        if isinstance(layer, QuantisedLinear):
            layer.rounds_inputs = True
    return holder[0]


def as_rounded(x):
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x.float() * (1 / scales)).clamp(-448, 448).to(FLOAT8).float() * scales


def values(rounded):
    return rounded.codes.float() * rounded.scales.view(*rounded.codes.shape[:-1], 1)


def product(x, layer):
    return F.linear(x, dequantise(layer.stored(), torch.float32), None if layer.bias is None else layer.bias.float())


def error(got, want):
    return float((got.float() - want).norm() / want.norm())


@pytest.mark.parametrize("rows", [20, *([64, 200] if GPU else []), MANY])
@pytest.mark.parametrize(
    "name, dtype", [("FP8", BF16), ("FP8 by channel", BF16), ("FP8 by channel", torch.float16), ("FP8 in blocks", BF16)]
)
def test_a_product_is_that_of_the_rounded_activations(name, dtype, rows):
    layer, x = declared(nn.Linear(INPUTS, OUTPUTS), name, dtype), random(1, rows, INPUTS, dtype=dtype)
    x[0, 1], x[0, 2] = 0, x[0, 2] * 3
    for y in (project(x, layer), layer(x)):
        assert y.dtype == dtype and error(y, product(as_rounded(x), layer)) < CLOSE < error(
            y, product(x.float(), layer)
        )


@pytest.mark.parametrize("rows", [20, MANY])
def test_a_token_depends_on_no_other(rows):
    layer, x = declared(nn.Linear(INPUTS, OUTPUTS)), random(rows, INPUTS, dtype=BF16)
    louder = torch.cat([x[:1], x[1:] * 1e4])
    louder[2, 0] = torch.nan
    assert torch.equal(project(x, layer)[0], project(louder, layer)[0])
    assert project(louder, layer)[2].isnan().all()


def test_what_stays_wide():
    layer, x = declared(nn.Linear(INPUTS, OUTPUTS)), random(20, INPUTS, dtype=BF16)
    wide = product(x.float(), layer)
    assert error(project(x[:16], layer), wide[:16]) < CLOSE
    with torch.enable_grad():
        assert error(project(x, layer).detach(), wide) < CLOSE
        again = torch.utils.checkpoint.checkpoint(project, x.clone().requires_grad_(), layer, use_reentrant=True)
        assert error(again.detach(), wide) < CLOSE
    assert error(project(x.float(), layer.float()), wide) < 1e-5
    layer.rounds_inputs = False
    assert error(project(x, layer.to(BF16)), wide) < CLOSE


@pytest.mark.parametrize("rows", [20, MANY])
def test_an_adapter_reads_the_wide_activations(rows):
    holder = adapted(nn.Sequential(layer := declared(nn.Linear(INPUTS, OUTPUTS))), target_modules=["0"]).to(BF16)
    x = random(rows, INPUTS, dtype=BF16)
    added = 1.5 * holder[0].lora_B["default"](holder[0].lora_A["default"](x)).float()
    assert error(project(x, holder[0]), product(as_rounded(x), layer) + added) < CLOSE


@pytest.mark.parametrize("activation, names", [(RELU2, UNGATED), (SILU, GATED)])
def test_an_activation_rounds_its_own_output(activation, names, spy):
    mlp, x = declared(MLP(INPUTS, INNER, activation, names)), random(1, MANY, INPUTS, dtype=BF16)
    want, calls = by_modules(mlp, x).float(), spy((activation_kernels, "activate_forward"))
    assert CLOSE < error(mlp(x), want) < 0.08 and not calls
    gate, up = random(20, 3 * INPUTS, dtype=BF16).chunk(3, dim=1)[:2]
    plain = activation_kernels.activate_forward(gate, up, activation.kernel_arguments)
    assert torch.equal(values(rounding.rounded(gate, up, activation)), values(rounding.rounded(plain)))


def test_the_norms_round_as_a_kernel_of_its_own_would(spy):
    width, group = (7168, 896) if GPU else (144, 48)
    x, other, weight = random(1, 20, width, dtype=BF16), random(1, 20, width, dtype=BF16), random(width, dtype=BF16)
    plain = norm(x, weight, 1e-5, group=group, gate=other, gate_first=True)
    assert error(values(gated_norm_rounded(x, other, weight, 1e-5, group)), as_rounded(plain)) < 2e-3

    want, total = add_norm(x.float(), other, weight, 1e-5, bias=weight, center=True, dtype=BF16)
    outer = rounding.NORMS_ROUND.set(True)
    got = add_norm(x.float(), other, weight, 1e-5, bias=weight, center=True, dtype=BF16)
    rounding.NORMS_ROUND.reset(outer)
    calls = spy((activation_kernels, "activate_rounded"))
    assert error(got[0], want.float()) < 1e-3 and torch.equal(got[1], total)
    assert error(values(rounding.rounded(got[0])), as_rounded(got[0])) < 2e-3 and not calls


@pytest.mark.parametrize("tokens", [20, 1000 if GPU else 150])
@pytest.mark.parametrize(
    "name, names, lora", [("FP8", UNGATED, False), ("FP8 in blocks", GATED, False), ("FP8 by channel", UNGATED, True)]
)
def test_experts(name, names, lora, tokens):
    stacked, hidden = Experts(3, INPUTS if GPU else 144, INNER, SILU, names), INPUTS if GPU else 144
    experts = stacked.separate().to_empty(device="cpu")
    for weight in experts.parameters():
        weight.normal_(std=weight.shape[1] ** -0.5)
    experts = declared(experts, name)
    experts = adapted(experts, target_modules=list(names)).to(BF16) if lora else experts
    x, weights = random(1, tokens, hidden, dtype=BF16), random(1, tokens, 2).abs()
    chosen = torch.rand(1, tokens, 3, device=DEVICE).argsort(-1)[..., :2]
    got, wide = experts(x, chosen, weights), by_modules(experts, x, chosen, weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QuantisedLinear, "forward", lambda layer, x: product(as_rounded(x), layer).to(x.dtype))
        want = by_modules(experts, x, chosen, weights)
    assert error(got, want.float()) < 0.025 < error(got, wide.float())
