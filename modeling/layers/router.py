"""Chooses each token's experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from ..ops.numerics import without_autocast
from ..ops.step import is_step
from .context import Context
from .router_bias import count_load


class Router(nn.Module):
    """Scores the experts by a softmax or a sigmoid and takes the best `top_k`.

    With `corrected` (Nemotron-H, Kimi) the logits are float32, and a bias moves the choice but not the weights.
    With groups, only the `kept_groups` groups whose two best experts score highest are eligible.
    """

    e_score_correction_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        experts: int,
        top_k: int,
        *,
        sigmoid: bool = False,
        corrected: bool = False,
        groups: int = 1,
        kept_groups: int = 1,
        renormalise: bool = False,
        scale: float = 1.0,
        dtype: torch.dtype | None = None,
        config: Any = None,
    ) -> None:
        """`config` holds `router_bias_update_rate`, which may change after the model is built."""
        super().__init__()
        self.config = config
        self.top_k, self.sigmoid, self.renormalise, self.scale = top_k, sigmoid, renormalise, scale
        self.groups, self.kept_groups, self.corrected = groups, kept_groups, corrected
        self.weight = nn.Parameter(torch.empty(experts, hidden, dtype=dtype))
        bias = torch.zeros(experts, dtype=torch.float32) if corrected else None
        self.register_buffer("e_score_correction_bias", bias)

    def initialise(self, std: float) -> None:
        init.normal_(self.weight, std=std)
        if self.e_score_correction_bias is not None:
            init.zeros_(self.e_score_correction_bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "Router":
        """Keeps the bias in float32 through `model.to(dtype)`: rounding it changes which experts are chosen."""
        before = self.e_score_correction_bias
        super()._apply(fn, *args, **kwargs)
        after = self.e_score_correction_bias
        if before is not None and after is not None and after.itemsize < before.itemsize:
            self.e_score_correction_bias = before.to(after.device)
        return self

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts and their float32 weights, both (rows, time, top_k)."""
        if context.table is not None and self.groups <= self.kept_groups and is_step(x):
            from ..ops.experts.step import route_step

            bias, dtype = self.e_score_correction_bias, torch.float32 if self.corrected else x.dtype
            return route_step(x, self.weight, bias, dtype, self.top_k, self.sigmoid, self.renormalise, self.scale)
        if self.corrected:
            with without_autocast(x):
                logits = F.linear(x.float(), self.weight.float())
        else:
            logits = F.linear(x, self.weight)
        if context.router_logits is not None:
            context.router_logits.append(logits)
        scores, chosen = self.choose(logits)
        learning = self.training and torch.is_grad_enabled()
        if learning and self.config is not None and self.config.router_bias_update_rate:
            count_load(self, chosen, context.segments.real)
        weights = scores.gather(-1, chosen)
        if self.renormalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * self.scale

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scores of all experts, and the chosen ones."""
        scores = logits.float().sigmoid() if self.sigmoid else logits.float().softmax(-1)
        merit = scores.detach()
        if self.e_score_correction_bias is not None:
            merit = merit + self.e_score_correction_bias.to(merit.device)
        if self.groups > self.kept_groups:
            grouped = merit.unflatten(-1, (self.groups, -1))
            best = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1).topk(self.kept_groups).indices
            eligible = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, True)
            merit = grouped.masked_fill(~eligible[..., None], -torch.inf).flatten(-2)
        return scores, merit.topk(self.top_k, sorted=False).indices
