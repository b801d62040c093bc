"""Kimi Delta Attention."""

import math

import torch
from torch import Tensor, nn

from ..ops.kda.dense import LARGEST_KERNEL_HEAD
from ..ops.kda.entry import kda
from ..ops.linear.entry import project, project_all
from ..state.batch import Batch
from ..state.specs import RecurrentSpec
from .conv import CausalConv
from .division import Division
from .layer import RecurrentMixer
from .norm import Norm
from .time_step import KeepsFloat32, draw_time_steps, float32, initialise_as


class KDA(RecurrentMixer, KeepsFloat32):
    """S = exp(g) S, then S += k (beta (v - S^T k))^T and o = S^T q, with a decay g for each key channel."""

    read_by_kernels = ("q_conv1d", "k_conv1d", "v_conv1d", "o_norm")
    in_float32 = ("A_log", "dt_bias", *read_by_kernels)

    def __init__(
        self,
        index: int,
        hidden: int,
        heads: int,
        head_dim: int,
        width: int,
        *,
        eps: float,
        full_rank_gate: bool,
        lower_bound: float | None,
    ) -> None:
        super().__init__(index, RecurrentSpec((heads, head_dim, head_dim), heads * head_dim, width, convs=3))
        self.heads, self.head_dim, self.lower_bound, self.full_rank_gate = heads, head_dim, lower_bound, full_rank_gate
        inner = heads * head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden, inner, bias=False) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            CausalConv(inner, width, bias=False, dtype=torch.float32) for _ in range(3)
        )
        self.f_a_proj = nn.Linear(hidden, head_dim, bias=False)
        self.f_b_proj = nn.Linear(head_dim, inner, bias=False)
        self.b_proj = nn.Linear(hidden, heads, bias=False)
        if full_rank_gate:
            self.g_proj = nn.Linear(hidden, inner, bias=False)
        else:
            self.g_a_proj = nn.Linear(hidden, head_dim, bias=False)
            self.g_b_proj = nn.Linear(head_dim, inner, bias=False)
        # One number a head. Kimi-Linear stores them as (1, 1, heads, 1) and Kimi-K3 padded to head_dim.
        self.A_log = float32(max(heads, head_dim)) if full_rank_gate else float32(1, 1, heads, 1)
        self.dt_bias = float32(inner)
        self.o_norm = Norm(head_dim, eps, dtype=torch.float32)
        self.o_proj = nn.Linear(inner, hidden, bias=False)

    @property
    def has_prefill_kernels(self) -> bool:
        return self.head_dim <= LARGEST_KERNEL_HEAD

    def initialise(self, std: float) -> None:
        draw_time_steps(self.dt_bias)
        A_log = torch.zeros(self.A_log.numel(), dtype=torch.float32, device=self.A_log.device)
        if self.lower_bound is None:
            A_log[: self.heads].uniform_(1, 16).log_()
        initialise_as(self.A_log, A_log.view(self.A_log.shape))

    def adopt_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Takes on the form in which a checkpoint holds A_log, so that it loads and saves unchanged."""
        if name == "A_log" and shape != self.A_log.shape and math.prod(shape) in (self.heads, self.head_dim):
            if math.prod(shape) >= self.heads:
                self.A_log.data = self.A_log.new_zeros(shape)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:  # type: ignore[override]
        if prefix + "A_log" in state_dict:
            self.adopt_shape("A_log", tuple(state_dict[prefix + "A_log"].shape))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def division(self) -> Division:
        columns = ("q_proj", "k_proj", "v_proj", "f_b_proj", "b_proj", "g_proj" if self.full_rank_gate else "g_b_proj")
        small = dict.fromkeys(("q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight", "dt_bias"), ())
        return Division(self.heads, "o_proj", columns, small={**small, "A_log": (self.heads,)}, counts=("heads",))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        first_gate = self.g_proj if self.full_rank_gate else self.g_a_proj
        projections = (self.q_proj, self.k_proj, self.v_proj, self.f_a_proj, first_gate, self.b_proj)
        *qkv, decay, gate, beta = project_all(hidden, *projections)
        decay = project(decay, self.f_b_proj)
        gate = gate if self.full_rank_gate else project(gate, self.g_b_proj)
        convs, A_log = (self.q_conv1d, self.k_conv1d, self.v_conv1d), self.A_log.flatten()[: self.heads]
        o = kda(qkv, convs, decay, beta, gate, A_log, self.dt_bias, self.o_norm, self.state(batch), self.lower_bound)
        return project(o, self.o_proj)
