"""Scores the experts by a softmax or a sigmoid, and takes each token's best."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import choose
from ..numerics import matmul_dtype, without_autocast


class Routing(NamedTuple):
    """With `corrected` (Nemotron-H, Kimi) the logits are float32, and a bias moves the choice but not the weights.

    With groups, only the `kept_groups` groups whose two best experts score highest are eligible.
    """

    top_k: int
    sigmoid: bool
    corrected: bool
    groups: int
    kept_groups: int
    renormalise: bool
    scale: float


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    """The chosen experts and their float32 weights, both (rows, time, top_k), and the logits of all experts."""
    ordinary = type(x) is Tensor and type(weight) is torch.nn.Parameter and matmul_dtype(x) == x.dtype
    if choose("experts", x, triton=ordinary and routing.groups <= routing.kept_groups and x.numel() > 0) == "triton":
        from .kernels import route_triton

        return route_triton(x, weight, None if bias is None else bias.to(x.device), routing)
    logits = router_logits(x, weight, routing)
    scores, chosen = choose_experts(logits, bias, routing)
    weights = scores.gather(-1, chosen)
    if routing.renormalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights * routing.scale, logits


def router_logits(x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    if not routing.corrected:
        return F.linear(x, weight)
    with without_autocast(x):
        return F.linear(x.float(), weight.float())


def choose_experts(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Returns the scores of all experts, and the chosen ones."""
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(-1)
    merit = scores.detach() if bias is None else scores.detach() + bias.to(scores.device)
    if routing.groups > routing.kept_groups:
        grouped = merit.unflatten(-1, (routing.groups, -1))
        best = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1).topk(routing.kept_groups).indices
        eligible = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, True)
        merit = grouped.masked_fill(~eligible[..., None], -torch.inf).flatten(-2)
    return scores, merit.topk(routing.top_k, sorted=False).indices
