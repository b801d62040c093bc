"""Projections in which each token names its LoRA, against the products written out."""

import numpy as np
import pytest
import torch
from torch import nn

from modeling.ops.activation.entry import Activation, activate_reference, halves
from modeling.ops.linear import tiles
from modeling.ops.linear.entry import MixedLinear, feed_forward, project, project_all
from modeling.ops.linear.factors import tabulate
from modeling.ops.linear.weight import Lora, dense_weight

from ..tiny import using
from .compare import DEVICE
from .test_quantised_kernels import quantised

RANKS = (0, 3, 40, 16)


@pytest.fixture(autouse=True)
def kernels():
    with using("triton"), torch.no_grad():
        yield


def mixed(base, dtype, ranks=RANKS):
    """Returns the projection, and each adapter's change of its matrix."""
    N, K = base.out_features, base.in_features

    def factor(*shape):
        return dense_weight((torch.randn(shape, device=DEVICE) / shape[1] ** 0.5).to(dtype))

    loras = [Lora(factor(rank, K), factor(N, rank), 0.5 + rank / 32, 0.0) if rank else None for rank in ranks]
    zeros = torch.zeros(N, K, device=DEVICE)
    changes = [lora.scale * lora.B.data.float() @ lora.A.data.float() if lora else zeros for lora in loras]
    return MixedLinear(base, tabulate(loras)), torch.stack(changes)


def naming(adapters, tokens=None):
    tokens = tokens or len(adapters)
    entries = torch.from_numpy(tiles.write_tiles(np.array(adapters), tokens, len(RANKS))).to(DEVICE)
    return tiles.using_tiles(tiles.read_tiles(entries, tokens, len(RANKS))[0])


def expected(x, layer, changes, adapters):
    added = torch.einsum("tk,tnk->tn", x[0].float(), changes[torch.tensor(adapters)])
    return project(x, layer.base).float() + added


def assert_near(got, want, dtype):
    assert (got.float() - want).abs().max() < (1e-5 if dtype == torch.float32 else 0.02) * want.abs().max()


def linear(K, N, dtype, bias=False):
    return nn.Linear(K, N, bias, DEVICE, dtype)


def test_tiles_hold_each_token_once_beside_tokens_of_its_adapter():
    rng = np.random.default_rng(0)
    for tokens in [1, 2, 16, 17, 320, 321, 2048, 2049, *rng.integers(1, 3000, 40)]:
        count, real = int(rng.integers(1, 40)), int(rng.integers(1, tokens + 1))
        adapters = rng.integers(0, count, real)
        read, rest = tiles.read_tiles(torch.from_numpy(tiles.write_tiles(adapters, tokens, count)), tokens, count)
        table = read.entries.numpy().reshape(-1, read.config.rows)
        named = np.broadcast_to(table[:, :1] >> 32, table.shape)[table >= 0]
        found = dict(zip(table[table >= 0] & 0xFFFFFFFF, named, strict=True))
        assert (table >= 0).sum() == tokens and not len(rest)
        assert (
            [found[token] for token in range(tokens)] == [*adapters, *[0] * (tokens - real)] == read.adapter_of.tolist()
        )


@pytest.mark.parametrize(
    "tokens, dtype, own",
    [
        (1, torch.float32, torch.float32),
        (37, torch.bfloat16, torch.bfloat16),
        (330, torch.bfloat16, torch.float32),
        (2050, torch.float32, torch.float32),
    ],
)
def test_several_projections_with_different_ranks(tokens, dtype, own):
    """One of them has no adapter at all. The largest pass uses only the first tokens of its tiles."""
    rows = min(tokens, 330)
    x, adapters = torch.randn(1, rows, 608, device=DEVICE).to(dtype)[..., :600], [2, *np.arange(1, rows) % 4]
    first, second = mixed(linear(600, 270, dtype, True), own), mixed(linear(600, 24, dtype, True), own, (0, 0, 8, 1))
    plain = linear(600, 16, dtype, True)
    with naming(adapters, tokens):
        outputs = project_all(x, first[0], plain, second[0])
    wanted = expected(x, *first, adapters), plain(x).float(), expected(x, *second, adapters)
    for got, want in zip(outputs, wanted, strict=True):
        assert_near(got, want, dtype)


@pytest.mark.parametrize("sizes, gated", [((136, 136), True), ((272,), True), ((136,), False)])
def test_the_activation_follows_the_adapters(sizes, gated):
    x, adapters, activation = torch.randn(1, 21, 48, device=DEVICE), list(np.arange(21) % 4), Activation("silu")
    ups = [mixed(linear(48, size, x.dtype), x.dtype, ranks) for size, ranks in zip(sizes, (RANKS, (0, 20, 0, 2)))]
    down = mixed(linear(136, 48, x.dtype), x.dtype)
    with naming(adapters):
        got = feed_forward(x, tuple(up for up, _ in ups), activation, gated, down[0])
    wide = torch.cat([expected(x, *up, adapters) for up in ups], dim=-1)
    assert_near(got, expected(activate_reference(*halves(wide, gated), activation), *down, adapters), x.dtype)


@pytest.mark.parametrize("form, tokens", [("NVFP4", 3), ("FP8 by channel", 40), ("FP8 by channel", 260)])
def test_adapters_on_quantised_weights_read_the_wide_input(form, tokens):
    """With a base of zeros the output is the adapter's alone, and FP8 inputs would be several times further off."""
    dtype, adapters = torch.bfloat16, list(np.arange(tokens) % 4)
    x, base = torch.randn(1, tokens, 128, device=DEVICE).to(dtype), quantised(linear(128, 64, dtype), form)
    base.rounds_inputs = form != "NVFP4"
    layer, changes = mixed(base, torch.float32)
    with naming(adapters):
        assert_near(project(x, layer), expected(x, layer, changes, adapters), dtype)
        base.weight.data.view(torch.uint8).zero_()
        want = expected(x, layer, changes, adapters)
        assert (project(x, layer) - want).norm() < 0.005 * want.norm()
