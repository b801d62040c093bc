"""The routers' balancing loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers.router import Router


def balancing_loss(layers: Sequence[nn.Module], logits: Sequence[Tensor], real: Tensor | None) -> Tensor:
    """experts * sum(share of tokens that chose e * mean probability of e), over the real tokens of all layers pooled.

    It equals top_k when the load is even. Sigmoid scores count as probabilities once they are divided by their sum.
    """
    found = ([module for module in layer.modules() if isinstance(module, Router)] for layer in layers)
    routers = [copies[-1] for copies in found if copies]  # PEFT's modules_to_save puts its copy after the original
    device, (tokens, experts) = logits[0].device, logits[0].shape
    weight = torch.ones(tokens, device=device) if real is None else real.flatten().to(device, torch.float32)
    weight = weight / (weight.sum().clamp(min=1) * len(logits))
    load = probability = torch.zeros(experts, dtype=torch.float32, device=device)
    for router, layer_logits in zip(routers, logits):
        scores, chosen = router.choose(layer_logits.to(device))
        load = load.index_add(0, chosen.flatten(), weight.repeat_interleave(chosen.shape[1]))
        probability = probability + (scores / scores.sum(-1, keepdim=True) * weight[:, None]).sum(0)
    return experts * (load * probability).sum()
