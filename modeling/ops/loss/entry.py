"""The cross-entropy of a linear head, without ever holding all the logits."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...compat.torch_ops import assert_on_device
from ..autograd import Context, once_differentiable
from ..backends import choose, sums_in_float32
from ..numerics import at_least_float32, matmul_dtype, needs_grad, without_autocast

# Logits in one chunk. Each chunk reads and writes the head's whole float32 gradient, so it should not be small.
KERNEL_CHUNK, TORCH_CHUNK = 2**28, 2**25
# Probabilities of a large vocabulary underflow in float16. A power of two scales the other dtypes exactly.
_BOOST = 2.0**15


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, logit_scale: float = 1.0, ignore_index: int = -100
) -> Tensor:
    """The float32 sum of the cross-entropies of logit_scale * hidden (N, D) @ weight (V, D).T against labels (N)."""
    if hidden.dim() != 2 or hidden.shape[1] != weight.shape[1] or labels.shape != hidden.shape[:1]:
        shapes = ", ".join(str(tuple(t.shape)) for t in (hidden, weight, labels))
        raise ValueError(f"The loss needs hidden (N, D), weight (V, D) and labels (N), but got {shapes}.")
    labels = _checked(labels.to(hidden.device), len(weight), ignore_index)
    dtype, backend = matmul_dtype(hidden), choose("loss", hidden)
    with without_autocast(hidden):
        if backend == "reference":
            logits = at_least_float32(F.linear(hidden.to(dtype), weight.to(dtype))) * logit_scale
            return F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum")
        trained = needs_grad(hidden), needs_grad(weight)
        return _chunked(hidden, weight, labels, float(logit_scale), dtype, backend == "triton", trained)


@torch.compiler.disable
def module_cross_entropy(
    hidden: Tensor, logits: Callable[[Tensor], Tensor], vocabulary: int, labels: Tensor, ignore_index: int
) -> Tensor:
    """The same sum for any head. The backward pass computes each chunk's `logits` again."""

    def summed(rows: Tensor, targets: Tensor) -> Tensor:
        scores = at_least_float32(logits(rows))
        return F.cross_entropy(scores, targets.to(scores.device), ignore_index=-1, reduction="sum")

    size = max(KERNEL_CHUNK // 2 // vocabulary, 1)  # these logits are float32
    chunks = zip(hidden.split(size), _checked(labels, vocabulary, ignore_index).split(size))
    return torch.stack([checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]).sum()


def _checked(labels: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
    """The labels as int64, with -1 for the ignored ones."""
    if labels.is_floating_point():
        raise ValueError(f"Labels must be token ids, not {labels.dtype}.")
    labels = labels.long()
    ignored = labels == ignore_index
    valid = (ignored | (labels == labels.clamp(0, vocabulary - 1))).all()
    message = f"A label is outside the vocabulary. Use ids from 0 to {vocabulary - 1}, or {ignore_index} to skip one."
    if labels.is_cuda or labels.is_meta or torch.compiler.is_compiling():
        assert_on_device(valid, message)
    elif not valid:
        raise ValueError(message)
    return labels.masked_fill(ignored, -1).contiguous()


def _cross_entropy(logits: Tensor, labels: Tensor, losses: Tensor, scale: float, boost: float) -> None:
    """Fills `losses`. Unless boost is 0, the logits become boost * (softmax - one-hot), and 0 in ignored rows."""
    counted, target = labels[:, None] >= 0, labels.clamp(min=0)[:, None]
    log_p = at_least_float32(logits).mul_(scale).log_softmax(-1)
    picked = log_p.gather(1, target)
    losses.copy_(torch.where(counted, -picked, 0.0).squeeze(1))
    if boost:
        logits.copy_(log_p.exp_().scatter_(1, target, picked.expm1()).mul_(counted * boost))


def _multiply_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """out = a @ b or out += a @ b, with no rounding to the half precision of a and b."""
    if a.dtype != out.dtype and sums_in_float32(a.device):
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))


def _scale(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(x, factor, out=torch.empty_like(x, dtype=dtype))


class _Context(Context, Protocol):
    scaled: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    dtypes: tuple[torch.dtype, torch.dtype]
    scale: float


class _Chunked(torch.autograd.Function):
    """Takes the gradients in forward, while a chunk's logits exist, so that backward only has to scale them."""

    @staticmethod
    def forward(
        ctx: _Context,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        scale: float,
        dtype: torch.dtype,
        kernel: bool,
        trained: tuple[bool, bool],
    ) -> Tensor:
        cross_entropy, ctx.scaled = _cross_entropy, _scale
        if kernel:
            from .kernels import cross_entropy_triton, scale_triton

            cross_entropy, ctx.scaled = cross_entropy_triton, scale_triton
        ctx.dtypes, ctx.scale = (hidden.dtype, weight.dtype), scale / _BOOST
        hidden, weight, wide = hidden.to(dtype), weight.to(dtype), torch.promote_types(dtype, torch.float32)
        dhidden = hidden.new_empty(hidden.shape, dtype=wide) if trained[0] else None
        # A bfloat16 head's gradient is summed over the few chunks as it is over batches, which halves the largest
        # tensor of the pass. float16 lacks the range.
        summed = dtype if ctx.dtypes[1] == dtype == torch.bfloat16 and kernel else wide
        dweight = weight.new_empty(weight.shape, dtype=summed) if trained[1] else None
        losses = hidden.new_empty(len(hidden), dtype=wide)
        size = max((KERNEL_CHUNK if kernel else TORCH_CHUNK) // len(weight), 1)
        size = size // 128 * 128 or size
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = F.linear(hidden[rows], weight)
            cross_entropy(logits, labels[rows], losses[rows], scale, _BOOST * any(trained))
            if dhidden is not None:
                _multiply_into(dhidden[rows], logits, weight, add=False)
            if dweight is not None:
                _multiply_into(dweight, logits.T, hidden[rows], add=start > 0)
            del logits
        if dweight is not None and len(hidden) == 0:
            dweight.zero_()
        ctx.save_for_backward(dhidden, dweight)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad * ctx.scale
        grads = [None if t is None else ctx.scaled(t, factor, dtype) for t, dtype in zip(ctx.saved_tensors, ctx.dtypes)]
        return *grads, None, None, None, None, None


@torch.compiler.disable
def _chunked(*arguments: object) -> Tensor:
    return _Chunked.apply(*arguments)
