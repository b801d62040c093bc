"""The Mamba-1 scan in plain torch. It holds the states of one chunk at a time, and the backward recomputes them."""

import math

import torch
from torch import Tensor

from ..autograd import Context, once_differentiable
from ..numerics import without_autocast
from ..recurrence import LOG_DECAY_FLOOR, fresh, skip_and_gate, time_steps, wide_dtype
from ..segments import Segments

CHUNK = 32
_LOG2_E = 1 / math.log(2)  # exp2 is nearly twice as fast as exp on a CPU


def scan_torch(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor | None,
    z: Tensor | None,
    state: Tensor | None,
    segments: Segments,
) -> tuple[Tensor, Tensor]:
    wide = wide_dtype(x)
    # Time first and channels last, so that a token's state is one contiguous run of long vectors.
    A = -A_log.to(wide).exp().T.contiguous()
    h = A.new_zeros(x.shape[0], *A.shape) if state is None else state.to(wide).mT
    inputs = [v.to(wide).transpose(0, 1) for v in (x, time_steps(dt, dt_bias, segments, wide), B, C)]
    carries = None if segments.documents is None else (~segments.starts.T).to(wide)[..., None, None]
    y, h = _Scan.apply(*inputs, A, h, carries, torch.is_grad_enabled())
    return skip_and_gate(y.transpose(0, 1), x, D, z), fresh(h.mT)


class _Chunk:
    """Reused (tokens, rows, N, channels) buffers for the decays and states of a chunk."""

    def __init__(self, x: Tensor, steps: Tensor, B: Tensor, A: Tensor, carries: Tensor | None):
        self.x, self.steps, self.B, self.rates, self.carries = x, steps, B, A * _LOG2_E, carries
        tokens = min(CHUNK, len(x))
        self.spans = [slice(start, start + tokens) for start in range(0, len(x), tokens)]
        self.decays = x.new_empty(tokens, x.shape[1], *A.shape)
        self.states = x.new_empty(tokens + 1, x.shape[1], *A.shape)
        self.decay_at, self.state_at = self.decays.unbind(), self.states.unbind()

    def fill(self, span: slice, h: Tensor) -> tuple[Tensor, Tensor]:
        """The decays of the tokens, and `h` followed by the state after each."""
        steps = self.steps[span]
        decays, states = self.decays[: len(steps)], self.states[: len(steps) + 1]
        states[0] = h
        torch.mul(steps[:, :, None], self.rates, out=decays).clamp_(min=LOG_DECAY_FLOOR * _LOG2_E).exp2_()
        if self.carries is not None:
            decays *= self.carries[span]
        torch.mul((steps * self.x[span])[:, :, None], self.B[span, :, :, None], out=states[1:])
        for t in range(len(steps)):
            self.state_at[t + 1].addcmul_(self.decay_at[t], self.state_at[t])
        return decays, states


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        steps: Tensor,
        B: Tensor,
        C: Tensor,
        A: Tensor,
        h: Tensor,
        carries: Tensor | None,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        chunk, y = _Chunk(x, steps, B, A, carries), x.new_empty(x.shape)
        checkpoints = h.new_empty(len(chunk.spans), *h.shape) if training else None
        with without_autocast(x):
            for i, span in enumerate(chunk.spans):
                if checkpoints is not None:
                    checkpoints[i] = h
                _, states = chunk.fill(span, h)
                y[span] = (C[span, :, None] @ states[1:]).squeeze(2)
                h = states[-1]
        ctx.save_for_backward(x, steps, B, C, A, checkpoints, carries)
        return y, h.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, dy: Tensor, dh: Tensor) -> tuple[Tensor | None, ...]:
        x, steps, B, C, A, checkpoints, carries = ctx.saved_tensors
        chunk = _Chunk(x, steps, B, A, carries)
        dx, dsteps, dB, dC = (v.new_empty(v.shape) for v in (x, steps, B, C))
        dA, buffer = torch.zeros_like(A), torch.empty_like(chunk.decays)
        grad_at = buffer.unbind()
        with without_autocast(x):
            for span, h in zip(reversed(chunk.spans), reversed(checkpoints.unbind())):
                decays, states = chunk.fill(span, h)
                s, dy_chunk = steps[span], dy[span, :, None].contiguous()
                dC[span] = (dy_chunk @ states[1:].mT).squeeze(2)
                grads = torch.mul(dy_chunk, C[span, :, :, None], out=buffer[: len(s)])  # of the states
                grads[-1] += dh
                for t in range(len(s) - 1, 0, -1):
                    grad_at[t - 1].addcmul_(chunk.decay_at[t], grad_at[t])
                dh = decays[0] * grads[0]
                dB[span] = ((s * x[span])[:, :, None] @ grads.mT).squeeze(2)
                dinput = (B[span, :, None] @ grads).squeeze(2)
                dx[span] = dinput * s
                dlog = grads.mul_(decays).mul_(states[:-1])  # of the log decays
                dsteps[span] = torch.mul(dlog, A, out=decays).sum(2).addcmul_(dinput, x[span])
                dA += dlog.mul_(s[:, :, None]).sum((0, 1))
        return dx, dsteps, dB, dC, dA, dh, None, None
