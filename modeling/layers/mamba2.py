"""The Mamba-2 mixer of Nemotron-H."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..ops.linear.entry import multiply_rounded, project, rounding_weight
from ..ops.linear.normed import normed_linear
from ..ops.linear.resolve import resolve_dense
from ..ops.modules import plain
from ..ops.norm.entry import gated_norm_rounded
from ..ops.pieces import split
from ..ops.ssd.entry import ssd
from ..state.batch import Batch
from ..state.specs import RecurrentSpec
from .conv import CausalConv
from .division import Division
from .layer import RecurrentMixer
from .norm import Norm
from .time_step import KeepsFloat32, count_decay_rates, draw_time_steps, float32


class Mamba2(RecurrentMixer, KeepsFloat32):
    """S_t = exp(dt_t A) S_{t-1} + dt_t x_t B_t^T and y_t = S_t C_t + D x_t for each head, then a gated norm."""

    read_by_kernels = ("conv1d",)
    in_float32 = ("dt_bias", "A_log", "D")

    def __init__(
        self,
        index: int,
        hidden: int,
        heads: int,
        head_dim: int,
        groups: int,
        state: int,
        width: int,
        *,
        conv_bias: bool,
        bias: bool,
        activation: str,
        eps: float,
        dt_limit: tuple[float, float],
        dt_init: tuple[float, float, float],
    ) -> None:
        inner = heads * head_dim
        super().__init__(
            index, RecurrentSpec((heads, head_dim, state), inner + 2 * groups * state, width, groups=groups)
        )
        self.heads, self.groups, self.dt_limit, self.dt_init = heads, groups, dt_limit, dt_init
        self.xBC_sizes = (inner, groups * state, groups * state)
        self.sizes = (inner, sum(self.xBC_sizes), heads)
        self.in_proj = nn.Linear(hidden, sum(self.sizes), bias=bias)
        self.conv1d = CausalConv(sum(self.xBC_sizes), width, conv_bias, activation)
        self.dt_bias, self.A_log, self.D = float32(heads), float32(heads), float32(heads)
        self.norm = Norm(inner, eps, group=inner // groups, gate_first=True)
        self.out_proj = nn.Linear(inner, hidden, bias=bias)

    def initialise(self, std: float) -> None:
        draw_time_steps(self.dt_bias, *self.dt_init)
        count_decay_rates(self.A_log)
        init.ones_(self.D)

    def division(self) -> Division:
        small: dict[str, tuple[int, ...]] = dict.fromkeys(("dt_bias", "A_log", "D", "norm.weight"), ())
        small["conv1d.weight"] = small["conv1d.bias"] = self.xBC_sizes
        fused = {"in_proj": (self.sizes[0], *self.xBC_sizes, self.heads)}
        counts = ("heads", "groups", "xBC_sizes", "sizes")
        return Division(self.groups, "out_proj", fused=fused, small=small, counts=counts)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        z, xBC, dt = split(project(hidden, self.in_proj), [(size,) for size in self.sizes])
        state, by_group = self.state(batch), (self.groups, self.xBC_sizes[1] // self.groups)
        # x is (rows, time, heads, head_dim), and B and C are (rows, time, groups, state).
        x, B, C = split(self.conv1d(xBC, state), [(self.heads, self.xBC_sizes[0] // self.heads), by_group, by_group])
        y = ssd(x, (dt, B, C), self.A_log, self.D, self.dt_bias, state, dt_limit=self.dt_limit)
        y, norm, out = y.flatten(-2), self.norm, self.out_proj
        if torch.is_grad_enabled() and plain(norm, Norm) and (weight := resolve_dense(out)):
            return normed_linear(y, z, norm.weight, norm.eps, norm.group, weight.data, weight.bias)
        if (weight := rounding_weight(y, out)) and plain(norm, Norm):
            return multiply_rounded(gated_norm_rounded(y, z, norm.weight, norm.eps, norm.group), weight)
        return project(norm(y, z), out)
