"""The Mamba-1 mixer of Jamba and Phi-4-mini-flash."""

from torch import Tensor, nn
from transformers import initialization as init

from ..ops.linear.entry import project
from ..ops.modules import plain
from ..ops.pieces import split
from ..ops.scan.dense import LARGEST_TRITON_STATE
from ..ops.scan.entry import selective_scan
from ..ops.selection import Selection
from ..state.batch import Batch
from ..state.specs import RecurrentSpec
from .conv import CausalConv
from .division import Division
from .layer import RecurrentMixer
from .norm import Norm
from .time_step import KeepsFloat32, count_decay_rates, float32, initialise_time_step_projection


class Mamba1(RecurrentMixer, KeepsFloat32):
    """S_t = exp(dt_t A) S_{t-1} + dt_t x_t B_t^T and y_t = (S_t C_t + D x_t) silu(z_t), with a dt for each channel."""

    fused_by_kernels = ("dt_proj",)
    in_float32 = ("A_log", "D")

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
        super().__init__(index, RecurrentSpec((inner, state), inner, width))
        self.sizes, self.normed = (rank, state, state), norm_eps is not None
        self.read_by_kernels = ("conv1d", "dt_layernorm", "b_layernorm", "c_layernorm") if self.normed else ("conv1d",)
        self.in_proj = nn.Linear(hidden, 2 * inner, bias=bias)
        self.conv1d = CausalConv(inner, width, conv_bias, activation)
        self.x_proj = nn.Linear(inner, sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.dt_proj.initialiser = initialise_time_step_projection  # type: ignore[assignment]
        self.A_log, self.D = float32(inner, state), float32(inner)
        self.out_proj = nn.Linear(inner, hidden, bias=bias)
        if norm_eps is not None:
            self.dt_layernorm, self.b_layernorm, self.c_layernorm = (Norm(size, norm_eps) for size in self.sizes)

    @property
    def has_prefill_kernels(self) -> bool:
        return self.sizes[1] <= LARGEST_TRITON_STATE

    def initialise(self, std: float) -> None:
        count_decay_rates(self.A_log)
        init.ones_(self.D)

    def division(self) -> Division:
        inner, small = len(self.D), dict.fromkeys(("conv1d.weight", "conv1d.bias", "A_log", "D"), ())
        fused = {"in_proj": (inner, inner)}
        return Division(inner, "out_proj", ("dt_proj",), fused=fused, inner=("x_proj",), small=small)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        both = project(hidden, self.in_proj)
        x, z = split(both, [(both.shape[-1] // 2,)] * 2)
        return project(self.scan(x, z, batch), self.out_proj)

    def scan(self, x: Tensor, z: Tensor | None, batch: Batch) -> Tensor:
        state = self.state(batch)
        x = self.conv1d(x, state)
        return selective_scan(x, self._selection(x), self.A_log, self.D, state, z)

    def _selection(self, x: Tensor) -> Selection:
        """Builds the tuple without `_replace`, whose result torch 2.11 cannot compile across a graph break."""
        projected = project(x, self.x_proj)
        if not self.normed:
            return Selection(projected, self.sizes, self.dt_proj)
        norms = (self.dt_layernorm, self.b_layernorm, self.c_layernorm)
        if all(plain(norm, Norm) for norm in norms):
            return Selection(projected, self.sizes, self.dt_proj, [norm.weight for norm in norms], norms[0].eps)
        return Selection(projected, self.sizes, self.dt_proj, modules=norms)
