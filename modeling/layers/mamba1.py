"""The Mamba-1 mixer of Jamba and Phi-4-mini-flash."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from ..ops.linear.entry import plain, project
from ..ops.norm.parts import norm_parts
from ..ops.scan.dense import selective_scan
from .context import Context
from .conv import CausalConv
from .division import Division
from .layer import Mixer
from .norm import Norm
from .time_step import count_decay_rates, float32, initialise_time_step_projection

_FEW_ROWS = 4  # up to here, each row of a step may read dt_proj's weight again


class Mamba1(Mixer):
    """S_t = exp(dt_t A) S_{t-1} + dt_t x_t B_t^T and y_t = (S_t C_t + D x_t) silu(z_t), with a dt for each channel."""

    def __init__(
        self,
        index: int,
        hidden: int,
        inner: int,
        state: int,
        rank: int,
        width: int,
        *,
        conv_bias: bool = True,
        bias: bool = False,
        activation: str = "silu",
        norm_eps: float | None = None,
    ) -> None:
        super().__init__(index, (inner, state, width))
        self.sizes, self.normed = (rank, state, state), norm_eps is not None
        self.read_by_step = ("conv1d", "dt_layernorm", "b_layernorm", "c_layernorm") if self.normed else ("conv1d",)
        self.in_proj = nn.Linear(hidden, 2 * inner, bias=bias)
        self.conv1d = CausalConv(inner, width, conv_bias, activation)
        self.x_proj = nn.Linear(inner, sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.dt_proj.initialiser = initialise_time_step_projection  # type: ignore[assignment]
        self.A_log, self.D = float32(inner, state), float32(inner)
        self.out_proj = nn.Linear(inner, hidden, bias=bias)
        if norm_eps is not None:
            self.dt_layernorm, self.b_layernorm, self.c_layernorm = (Norm(size, norm_eps) for size in self.sizes)

    def initialise(self, std: float) -> None:
        count_decay_rates(self.A_log)
        init.ones_(self.D)

    def division(self) -> Division:
        inner, small = len(self.D), dict.fromkeys(("conv1d.weight", "conv1d.bias", "A_log", "D"), ())
        fused = {"in_proj": (inner, inner)}
        return Division(inner, "out_proj", ("dt_proj",), fused=fused, inner=("x_proj",), small=small)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        x, z = project(hidden, self.in_proj).chunk(2, dim=-1)
        return project(self.scan(x, z, context), self.out_proj)

    def scan(self, x: Tensor, z: Tensor | None, context: Context) -> Tensor:
        if context.table is not None:
            return self._step(x, z, context.table[self.index])
        cached = context.recurrent(self.index)
        x, cached.conv = self.conv1d(x, cached.conv, context)
        r, B, C = self._split(self.x_proj(x))
        dt, dt_bias = self._time_steps(r)
        y, cached.state = selective_scan(
            x, dt, self.A_log, B, C, self.D, context.segments, cached.state,
            dt_bias=dt_bias, z=z, keep_state=context.caching,
        )  # fmt: skip
        return y

    @property
    def norms(self) -> tuple[Norm, ...]:
        return (self.dt_layernorm, self.b_layernorm, self.c_layernorm) if self.normed else ()

    def _split(self, rBC: Tensor) -> Sequence[Tensor]:
        norms = self.norms
        if norms and all(plain(norm, Norm) for norm in norms):
            return norm_parts(rBC, [norm.weight for norm in norms], norms[0].eps)
        parts = rBC.split(self.sizes, dim=-1)
        return [norm(part) for norm, part in zip(norms, parts)] if norms else parts

    def _time_steps(self, r: Tensor) -> tuple[Tensor, Tensor | None]:
        """The bias is kept apart where possible: added in half precision, it would cost dt most of its digits."""
        if plain(self.dt_proj):
            return F.linear(r, self.dt_proj.weight), self.dt_proj.bias
        return self.dt_proj(r), None

    def _step(self, x: Tensor, z: Tensor | None, table: Tensor) -> Tensor:
        from ..ops.step_recurrent import conv_step, scan_step

        x = conv_step(x, self.conv1d.weight, self.conv1d.bias, table)
        rBC = project(x, self.x_proj)
        dt_weight: Tensor | None = self.dt_proj.weight
        dt_bias: Tensor | None = self.dt_proj.bias
        dt = None
        if len(x) > _FEW_ROWS or not plain(self.dt_proj):
            r = rBC[..., : self.sizes[0]]
            (dt, dt_bias), dt_weight = self._time_steps(self.dt_layernorm(r) if self.normed else r), None
        weights, eps = [norm.weight for norm in self.norms], self.norms[0].eps if self.normed else 0.0
        return scan_step(x, z, rBC, dt, dt_weight, dt_bias, weights, eps, self.A_log, self.D, table)
