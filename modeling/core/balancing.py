"""The routers' balancing loss."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers.router import Router


def balancing_loss(layers: Sequence[nn.Module], logits: Sequence[Tensor], real: Tensor | None) -> Tensor:
    """experts * sum(share of tokens that chose e * mean probability of e), over the real tokens of all layers pooled.

    It equals top_k when the load is even. Sigmoid scores count as probabilities once they are divided by their sum.
    Layers with different numbers of experts are pooled apart, and each pool counts by its number of layers.
    """
    found = ([module for module in layer.modules() if isinstance(module, Router)] for layer in layers)
    routers = [copies[-1] for copies in found if copies]  # PEFT's modules_to_save puts its copy after the original
    device, pools = logits[0].device, defaultdict(list)
    weight = torch.ones(len(logits[0]), device=device) if real is None else real.flatten().to(device, torch.float32)
    weight = weight / weight.sum().clamp(min=1)
    for router, layer_logits in zip(routers, logits):
        pools[layer_logits.shape[1]].append(router.choose(layer_logits.to(device)))
    losses = [len(pool) * _pooled_loss(pool, weight / len(pool)) for pool in pools.values()]
    return torch.stack(losses).sum() / len(logits)


def _pooled_loss(pool: Sequence[tuple[Tensor, Tensor]], weight: Tensor) -> Tensor:
    """`pool` holds each layer's scores and choices, and `weight` each token's share."""
    load = probability = weight.new_zeros(experts := pool[0][0].shape[1])
    for scores, chosen in pool:
        load = load.index_add(0, chosen.flatten(), weight.repeat_interleave(chosen.shape[1]))
        probability = probability + (scores / scores.sum(-1, keepdim=True) * weight[:, None]).sum(0)
    return experts * (load * probability).sum()
