"""A router's settings, and its logits and choice in torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import without_autocast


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
