"""The Mamba-2 scan in Triton. The backward computes the states again, and carries their gradients the other way."""

from typing import Protocol

import torch
from torch import Tensor

from ..access import Slots
from ..autograd import Context, once_differentiable
from ..launch import launch, processors
from ..numerics import cast, ceil_div, most_chunks, power_of_two
from ..pieces import empty_gradient
from ..recurrence_triton import lookback_of, unit_stride
from ..segments import Segments
from .backward import INNER_FIELDS, OUTER_FIELDS, ssd_group_gradients, ssd_input_gradients, ssd_step_gradients
from .forward import ssd_outputs, ssd_states, ssd_steps
from .tiles import FIELDS

try:
    import triton
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

# By bytes of an element: the tokens of a chunk (Q), and the blocks of the head (BP) and of the state size (BN).
# BP must equal Q, since a field of the backward's `paths` has Q values and THROUGH has one for each row of a block.
BLOCKS = {2: {"Q": 64, "BP": 64, "BN": 64}, 4: {"Q": 32, "BP": 32, "BN": 32}}
STATES = {"num_warps": 4, "STAGES": 4, "NARROW": False}
OUTPUTS = {"num_warps": 4, "STAGES": 3}
INPUT_GRADIENTS = {"num_warps": 4, "STAGES": 3}
GROUP_GRADIENTS = {"num_warps": 4, "STAGES": 3}
PROGRAMS_PER_PROCESSOR = 3  # a group's heads are divided between programs until there are so many
STEP_HEADS = 8  # of a program of the kernels for the steps


def ssd_triton(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    z: Tensor | None,
    state: Tensor | None,
    segments: Segments,
    dt_limit: tuple[float, float],
) -> tuple[Tensor, Tensor]:
    return _Ssd.apply(
        dt_limit,
        *(unit_stride(t) for t in (x, dt, A_log, cast(B, x.dtype), cast(C, x.dtype), D, dt_bias)),
        None if z is None else unit_stride(z),
        None if state is None else state.float().contiguous(),
        lookback_of(segments, x.device),
    )


def ssd_prefills(
    x: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor, z: Tensor | None,
    dt_limit: tuple[float, float], slots: Slots, y: Tensor,
) -> None:  # fmt: skip
    """Writes the prompts' outputs to y, and carries their slots' states on. All tokens lie in one row."""
    records, settings = slots.prefills, {**STATES, "NARROW": slots.narrow}
    assert records is not None
    launcher = _Launcher(dt_limit, (x, dt, A_log, B, C, D, dt_bias, z, None, None), records)
    states = x.new_empty(launcher.chunks, *launcher.state_shape)
    grid = (launcher.heads * launcher.p_blocks * launcher.n_blocks, len(records))
    launcher.run(ssd_states, grid, settings, *_strided(x), *_strided(B), slots.table, 0, 0, states, None, records)
    launcher.outputs(states, out=y)


def _strided(tensor: Tensor) -> tuple:
    """A lone row's stride is never used. It is passed as 0, since Triton compiles again when its alignment changes."""
    return tensor, tensor.stride(0) if tensor.shape[0] > 1 else 0, *tensor.stride()[1:3]


class _Launcher:
    """The sizes and the table of one call, and the launches of its forward and backward."""

    def __init__(self, limit: tuple[float, float], inputs: tuple, records: Tensor | None = None):
        self.x, dt, A_log, self.B, self.C, self.D, dt_bias, self.z, _, lookback = inputs
        self.rows, self.time, self.heads, head_dim = self.x.shape
        self.groups, size = self.B.shape[2:]
        blocks = BLOCKS[self.x.element_size()]
        self.sequences = (records, 1 if records is None else len(records))
        self.chunks = most_chunks(self.time, self.sequences[1], blocks["Q"])
        self.p_blocks, self.n_blocks = ceil_div(head_dim, blocks["BP"]), ceil_div(size, blocks["BN"])
        programs, blocks_a_group = self.rows * self.chunks * self.groups, self.heads // self.groups * self.p_blocks
        self.parts = min(ceil_div(PROGRAMS_PER_PROCESSOR * processors(self.x.device), programs), blocks_a_group)
        self.group_grid = (self.chunks * self.groups, self.rows, self.parts)
        self.step_grid = (self.chunks, self.rows, ceil_div(self.heads, STEP_HEADS))
        self.constants = {"H": self.heads, "P": head_dim, "G": self.groups, "N": size, **blocks}
        self.state_shape = (self.heads, head_dim, size)
        self.table = self.floats(self.rows, self.heads, self.chunks, FIELDS.value, blocks["Q"])
        arguments = (self.table, dt, *dt.stride()[:2], A_log, dt_bias, lookback, *limit, self.time, *self.sequences)
        launch(ssd_steps, self.step_grid, *arguments, H=self.heads, Q=blocks["Q"], BH=STEP_HEADS)

    def floats(self, *shape: int) -> Tensor:
        return self.x.new_empty(*shape, dtype=torch.float32)

    def run(
        self, kernel: triton.JITFunction, grid: tuple[int, ...], settings: dict[str, int], *arguments: object
    ) -> None:
        options: dict[str, int] = {**self.constants, **settings}
        launch(kernel, grid, self.table, self.time, *arguments, **options)

    def carry(self, values: Tensor, keys: Tensor, first: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
        """The state on entering each chunk, in x's dtype, and the one after the last, in float32."""
        states = self.x.new_empty(self.rows, self.chunks, *self.state_shape)
        last = self.floats(self.rows, *self.state_shape)
        grid = (self.heads * self.p_blocks * self.n_blocks, self.rows)
        given = (last, 0) if first is None else (first, 1)
        self.run(ssd_states, grid, STATES, *_strided(values), *_strided(keys), *given, int(reverse), states, last, None)
        return states, last

    def with_whole_states(self, settings: dict[str, int], room: int = 2) -> dict[str, int]:
        """For a kernel that sums over the state size. Shared memory lets it prefetch states of up to `room` blocks."""
        size, block = self.constants["N"], self.constants["BN"]
        stages = settings["STAGES"] if size <= room * block else 1
        return {**settings, "BN": min(max(power_of_two(size), 16), 2 * block), "STAGES": stages}

    def operands(self) -> tuple:
        return *_strided(self.x), *_strided(self.B), *_strided(self.C)

    def outputs(
        self, states: Tensor, dy: Tensor | None = None, dz: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = self.x.new_empty(*self.x.shape) if out is None else out
        gate = (None, 0, 0, 0) if self.z is None else _strided(self.z)
        arguments = (*self.operands(), *gate, self.D, states, out, dy, dz, *self.sequences)
        self.run(ssd_outputs, self.group_grid, self.with_whole_states(OUTPUTS, 2 if dy is None else 1), *arguments)
        return out

    def gradients(
        self, dy: Tensor, states: Tensor, dstates: Tensor, dx: Tensor, ddt: Tensor, dB: Tensor, dC: Tensor
    ) -> Tensor:
        """Fills the last four. Returns the chunks' shares of the gradients of A_log, D and dt_bias."""
        chunks, sizes = self.rows * self.chunks, {key: value for key, value in self.constants.items() if key != "G"}
        fields = INNER_FIELDS.value + OUTER_FIELDS.value * self.n_blocks
        paths = self.floats(chunks, self.heads * self.p_blocks, fields, sizes["Q"])
        dscores = self.x.new_empty(self.parts * chunks, self.groups, sizes["Q"], sizes["Q"])
        shared = (*self.operands(), dy, dstates, paths, dscores)
        settings = self.with_whole_states(INPUT_GRADIENTS)
        self.run(ssd_input_gradients, self.group_grid, settings, *shared, self.D, dx, dx.stride(1), sizes["BN"])

        shares = None if self.parts == 1 else self.floats(2, self.parts * self.rows, *dB.shape[1:])
        outputs = (dB, dC) if shares is None else shares.unbind()
        grid = (self.group_grid[0] * self.n_blocks, *self.group_grid[1:])
        self.run(ssd_group_gradients, grid, GROUP_GRADIENTS, *shared, states, *outputs, *(t.stride(1) for t in outputs))
        if shares is not None:
            for grad, total in zip((dB, dC), shares.unflatten(1, (self.parts, -1)).sum(1).unbind()):
                grad.copy_(total)

        sums = self.floats(chunks, 3, self.heads)
        arguments = (self.table, self.time, paths, ddt, ddt.stride(1), sums)
        launch(ssd_step_gradients, self.step_grid, *arguments, **sizes, BH=STEP_HEADS)
        return sums


class _Context(Context, Protocol):
    limit: tuple[float, float]


class _Ssd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, limit: tuple[float, float], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        launcher = _Launcher(limit, inputs)
        states, final = launcher.carry(launcher.x, launcher.B, inputs[-2], reverse=False)
        ctx.save_for_backward(*inputs)
        ctx.limit = limit
        ctx.set_materialize_grads(False)
        return launcher.outputs(states), final

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        x, dt, _, B, C, _, _, z, state, _ = inputs = ctx.saved_tensors
        launcher = _Launcher(ctx.limit, inputs)
        states, _ = launcher.carry(x, B, state, reverse=False)
        dy, dz = x.new_zeros(x.shape) if dy is None else dy.contiguous(), None
        if z is not None:
            dz = z.new_empty(z.shape)
            dy = launcher.outputs(states, dy, dz)
        dstates, dstate = launcher.carry(dy, C, None if dfinal is None else dfinal.contiguous(), reverse=True)
        dx, ddt, dB, dC = map(empty_gradient, (x, dt, B, C))
        sums = launcher.gradients(dy, states, dstates, dx, ddt, dB, dC)
        trained = ctx.needs_input_grad[3] or any(ctx.needs_input_grad[6:8])
        dA_log, dD, dbias = sums.sum(0).unbind() if trained else [None] * 3
        return None, dx, ddt, dA_log, dB, dC, dD, dbias, dz, None if state is None else dstate, None
