"""The Mamba-2 mixer of Nemotron-H."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..ops.linear.entry import plain, project
from ..ops.linear.normed import normed_linear
from ..ops.ssd.dense import ssd
from .context import Context
from .conv import CausalConv
from .division import Division
from .layer import Mixer
from .norm import Norm
from .time_step import count_decay_rates, draw_time_steps, float32


class Mamba2(Mixer):
    """S_t = exp(dt_t A) S_{t-1} + dt_t x_t B_t^T and y_t = S_t C_t + D x_t for each head, then a gated norm."""

    read_by_step = ("conv1d",)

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
        super().__init__(index, (heads, head_dim, groups, state, width))
        self.heads, self.groups, self.dt_limit, self.dt_init = heads, groups, dt_limit, dt_init
        inner = heads * head_dim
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

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        z, xBC, dt = project(hidden, self.in_proj).split(self.sizes, dim=-1)
        y = self._scan(xBC, dt, context) if context.table is None else self._step(xBC, dt, context.table[self.index])
        y, norm, out = y.flatten(-2), self.norm, self.out_proj
        if torch.is_grad_enabled() and plain(norm, Norm) and plain(out):
            return normed_linear(y, z, norm.weight, norm.eps, norm.group, out.weight, out.bias)
        return project(norm(y, z), out)

    def _split(self, xBC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x as (rows, time, heads, head_dim); B and C as (rows, time, groups, state)."""
        x, B, C = xBC.split(self.xBC_sizes, dim=-1)
        return x.unflatten(-1, (self.heads, -1)), B.unflatten(-1, (self.groups, -1)), C.unflatten(-1, (self.groups, -1))

    def _scan(self, xBC: Tensor, dt: Tensor, context: Context) -> Tensor:
        cached = context.recurrent(self.index)
        xBC, cached.conv = self.conv1d(xBC, cached.conv, context)
        x, B, C = self._split(xBC)
        y, cached.state = ssd(
            x, dt, self.A_log, B, C, self.D, self.dt_bias, context.segments, cached.state,
            dt_limit=self.dt_limit, keep_state=context.caching,
        )  # fmt: skip
        return y

    def _step(self, xBC: Tensor, dt: Tensor, table: Tensor) -> Tensor:
        from ..ops.step_recurrent import conv_step, ssd_step

        x, B, C = self._split(conv_step(xBC, self.conv1d.weight, self.conv1d.bias, table))
        return ssd_step(x, dt, self.A_log, B, C, self.D, self.dt_bias, table, dt_limit=self.dt_limit)
