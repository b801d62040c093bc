"""Chooses each token's experts."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import initialization as init

from ..ops.routing.entry import route
from ..ops.routing.torch_form import Routing, choose_experts
from ..state.batch import Batch
from .router_bias import count_load
from .time_step import KeepsFloat32


class Router(KeepsFloat32):
    """Holds the weights of `route`. `Routing` describes the settings."""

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
        config: PreTrainedConfig | None = None,
    ) -> None:
        """`config` holds `router_bias_update_rate`, which may change after the model is built."""
        super().__init__()
        self.config = config
        self.routing = Routing(top_k, sigmoid, corrected, groups, kept_groups, renormalise, scale)
        self.weight = nn.Parameter(torch.empty(experts, hidden, dtype=dtype))
        bias = torch.zeros(experts, dtype=torch.float32) if corrected else None
        self.register_buffer("e_score_correction_bias", bias)
        # Rounding these changes which experts are chosen.
        self.in_float32 = ("e_score_correction_bias", *(("weight",) if dtype == torch.float32 else ()))

    def initialise(self, std: float) -> None:
        init.normal_(self.weight, std=std)
        if self.e_score_correction_bias is not None:
            init.zeros_(self.e_score_correction_bias)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts and their float32 weights, both (rows, time, top_k)."""
        chosen, weights, logits = route(x, self.weight, self.e_score_correction_bias, self.routing)
        if batch.router_logits is not None:
            batch.router_logits.append(logits)
        learning = self.training and torch.is_grad_enabled()
        if learning and self.config is not None and self.config.router_bias_update_rate:
            count_load(self, chosen, batch.real)
        return chosen, weights

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scores of all experts, and the chosen ones."""
        return choose_experts(logits, self.e_score_correction_bias, self.routing)
