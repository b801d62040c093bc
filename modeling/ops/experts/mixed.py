"""Experts on which each token names its LoRA. A tile of linear/mixed.py then has one adapter and one expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..activation.entry import KERNEL_ACTIVATIONS, Activation, activate, halves
from ..linear.factors import Factors
from ..linear.mixed import add_adapters
from ..linear.rounding import may_round
from ..linear.tiles import CONFIGS, TILES, Tiles, tile_entries, using_tiles
from ..linear.weight import Weight
from .composed import stack_product
from .permute import combined, sort_slots


def _tiles(chosen: Tensor, places: Tensor, experts: int, adapters: int) -> Tiles:
    """Sorts the experts' rows into tiles as `write_tiles` does the tokens, but on the device."""
    slots, adapter_of = chosen.numel(), TILES.get().adapter_of
    config = next((config for config in CONFIGS if slots <= config.rows * experts), CONFIGS[-1])
    keys, order = torch.add(chosen, adapter_of[:, None], alpha=experts).flatten().sort()
    within = (torch.arange(slots, device=keys.device) - torch.searchsorted(keys, keys)) % config.rows
    at = torch.add(within, (within == 0).cumsum(0) - 1, alpha=config.rows)
    entries = keys.new_full((tile_entries(slots, adapters * experts, config),), -1)
    entries.scatter_(0, at, torch.add(places.flatten()[order], keys, alpha=1 << 32))
    return Tiles(entries, config, adapter_of)


def mixed_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, stacks: Sequence[Weight], activation: Activation,
    up_factors: Factors | None, down_factors: Factors | None,
) -> Tensor:  # fmt: skip
    """Computes what `experts_of_stacks` does. The factors of a gate and an up projection are those of both together."""
    (*ups, down), chosen, rounding = stacks, chosen.flatten(0, -2), may_round(x)
    tokens, places, ends = sort_slots(chosen, down.experts)
    adapters = max(len(factors.table) for factors in (up_factors, down_factors) if factors)
    gated = sum(up.N for up in ups) > down.K

    def product(rows: Tensor, parts: Sequence[Weight], factors: Factors | None, fused: bool = False) -> Tensor:
        outputs = [stack_product(rows, part, ends, rounding) for part in parts]
        base = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        if factors is None:
            return base
        return add_adapters(rows, [factors], [base], activation if fused else None, fused and gated)[0]

    with using_tiles(_tiles(chosen, places, down.experts, adapters)):
        rows = x.flatten(0, -2).index_select(0, tokens)  # it also parts the tiles from kernels that read them early
        fused = up_factors is not None and activation.name in KERNEL_ACTIVATIONS
        middle = product(rows, ups, up_factors, fused)
        middle = middle if fused else activate(*halves(middle, gated), activation).contiguous()
        outputs = product(middle, [down], down_factors)
    return combined(outputs, places, weights.flatten(0, -2).float().contiguous(), x.dtype).view(x.shape)
