"""The routed MLPs of a mixture of experts, and the weighted sum of their outputs."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.entry import KERNEL_ACTIVATIONS, Activation, activate, activate_reference, activated_linear, halves
from ..backends import choose, has_cpu_kernels, has_triton_steps
from ..linear.weight import Weight, dense_stack
from ..numerics import at_least_float32, autocasting, matmul_dtype, needs_grad, without_autocast
from ..recurrence import wide_dtype

FEW_TOKENS = 3  # with more tokens it is faster to sort them, so that each expert is read once
_TRACED_UP_TO = 64  # up to this many tokens, a compiled call reads each token's experts by index


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, activation: Activation, *, gated: bool
) -> Tensor:
    """Returns the float32 sum over j of weights[n, j] * expert[chosen[n, j]](x[n]), in x's dtype.

    x is (N, D), chosen and weights (N, k), down (E, D, F), up (E, F, D) or, gated, (E, 2 F, D) with the gate first.
    """
    count, width, inner = down.shape
    if (
        up.shape != (count, inner * (1 + gated), width)
        or x.shape != (len(chosen), width)
        or weights.shape != chosen.shape
    ):
        shapes = ", ".join(str(tuple(t.shape)) for t in (x, chosen, weights, up, down))
        raise ValueError(f"The experts' x, chosen, weights, up and down do not fit together (gated={gated}): {shapes}.")
    ordinary = type(x) is Tensor and x.dtype == up.dtype == down.dtype and activation.name in KERNEL_ACTIVATIONS
    if has_cpu_kernels(x) and (stacks := readable_stacks(x, chosen, lambda: [dense_stack(up), dense_stack(down)])):
        return experts_of_stacks(x, chosen, weights, stacks, activation)
    if ordinary and 0 < len(x) <= FEW_TOKENS and has_triton_steps(x):
        from .step import experts_step

        return experts_step(x, chosen, weights, up, down, activation, gated)
    backend = choose("experts", x, triton=chosen.numel() > 0)
    h = x.to(matmul_dtype(x))
    with without_autocast(x):
        if backend == "triton":
            from .fused import fused_experts

            return fused_experts(h, chosen, weights, up.to(h.dtype), down.to(h.dtype), activation, gated, x.dtype)
        if backend == "reference" or chosen.numel() == 0:
            form = _reference
        else:
            form = _indexed if torch.compiler.is_compiling() and len(x) <= _TRACED_UP_TO else _sorted
        return form(h, chosen, weights, up, down, activation, gated).to(x.dtype)


def takes_stacks(x: Tensor) -> bool:
    return type(x) is Tensor and x.numel() > 0 and choose("experts", x) == "triton"


def readable_stacks(x: Tensor, chosen: Tensor, resolve: Callable[[], list[Weight] | None]) -> list[Weight] | None:
    """Returns the stacks for `experts_of_stacks`. On a CPU it must read them all, and be the faster choice."""
    if takes_stacks(x):
        return resolve()
    if not has_cpu_kernels(x) or autocasting(x) or not (stacks := resolve()):
        return None
    from .cpu import can_take

    return stacks if can_take(x, chosen, stacks) else None


def experts_of_stacks(
    x: Tensor, chosen: Tensor, weights: Tensor, stacks: Sequence[Weight], activation: Activation
) -> Tensor:
    """Computes what `experts` does, with any leading axes. A gate is the first stack, and down is the last."""
    if has_cpu_kernels(x):
        from .cpu import experts_on_cpu

        return experts_on_cpu(x, chosen, weights, stacks, activation)
    from .composed import composed_experts

    tokens, chosen, weights = x.to(matmul_dtype(x)), chosen.flatten(0, -2), weights.flatten(0, -2)
    with without_autocast(x):
        y = composed_experts(tokens, chosen, weights.float().contiguous(), stacks, activation, x.dtype)
    return y.view(x.shape)


def one_by_one(
    x: Tensor, chosen: Tensor, weights: Tensor, count: int, run: Callable[[int, Tensor, Tensor], Tensor | None]
) -> Tensor:
    """Sums what `run(expert, tokens, rows)` returns for tokens[rows], which chose it. It waits for the device."""
    tokens, slots, weights = x.flatten(0, -2), chosen.flatten(), weights.flatten()
    total = torch.zeros_like(tokens, dtype=wide_dtype(x))
    for expert, picks in enumerate(slots.argsort(stable=True).split(slots.bincount(minlength=count).tolist())):
        rows = picks // chosen.shape[-1]
        if (output := run(expert, tokens, rows)) is not None:
            total.index_add_(0, rows, output * weights[picks, None])
    return total.to(x.dtype).view(x.shape)


def _reference(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, activation: Activation, gated: bool
) -> Tensor:
    total = at_least_float32(torch.zeros_like(x))
    for expert, (up_e, down_e) in enumerate(zip(up.unbind(), down.unbind())):
        token, slot = torch.where(chosen == expert)
        h = activate_reference(*halves(F.linear(x[token], up_e.to(x.dtype)), gated), activation)
        total = total.index_add(
            0, token, at_least_float32(F.linear(h, down_e.to(x.dtype))) * weights[token, slot, None]
        )
    return total


def _indexed(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, activation: Activation, gated: bool
) -> Tensor:
    """Indexes the weights, so that no shape depends on the choice. The compiler fuses each lookup into its sum."""
    h = (at_least_float32(up[chosen]) * x[:, None, None]).sum(-1).to(x.dtype)
    h = activate(*halves(h, gated), activation)
    return ((at_least_float32(down[chosen]) * h[:, :, None]).sum(-1) * weights[..., None]).sum(1)


@torch.compiler.disable
def _sorted(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, activation: Activation, gated: bool
) -> Tensor:
    """Computes one product for each expert that has tokens."""
    ids, order = chosen.flatten().sort(stable=True)
    used, counts = (t.tolist() for t in ids.cpu().unique_consecutive(return_counts=True))
    tokens = order // chosen.shape[1]
    # Indexing a trained weight would make a gradient of all the experts' size for each expert.
    ups, downs = (w.unbind() if needs_grad(w) else w for w in (up, down))
    total = at_least_float32(torch.zeros_like(x))
    parts = (t.split(counts) for t in (tokens, x.index_select(0, tokens), weights.flatten()[order, None]))
    for expert, token, rows, weight in zip(used, *parts):
        h = F.linear(rows, ups[expert].to(x.dtype))
        out = activated_linear(*halves(h, gated), activation, downs[expert], None)
        total.index_add_(0, token, (out * weight).to(total.dtype))
    return total
