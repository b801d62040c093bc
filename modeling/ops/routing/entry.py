"""Scores the experts by a softmax or a sigmoid, and takes each token's best."""

import torch
from torch import Tensor

from ..backends import choose, has_cpu_kernels
from ..numerics import matmul_dtype
from .torch_form import Routing, choose_experts, router_logits

_MAX_CPU_TOKENS = 16  # for more, torch's product is faster


def _fits_cpu_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> bool:
    experts, width = weight.shape
    if x.shape[-1] != width or x.numel() > _MAX_CPU_TOKENS * width or routing.top_k > experts:
        return False
    return weight.is_contiguous() and (bias is None or (bias.shape == (experts,) and bias.is_contiguous()))


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    """The chosen experts and their float32 weights, both (rows, time, top_k), and the logits of all experts."""
    ordinary = type(x) is Tensor and type(weight) is torch.nn.Parameter and matmul_dtype(x) == x.dtype
    ordinary = ordinary and routing.groups <= routing.kept_groups and x.numel() > 0
    if ordinary and has_cpu_kernels(x, weight, bias) and _fits_cpu_kernel(x, weight, bias, routing):
        from .cpu import route_on_cpu

        return route_on_cpu(x, weight, bias, routing)
    if choose("experts", x, triton=ordinary) == "triton":
        from .kernels import route_triton

        return route_triton(x, weight, None if bias is None else bias.to(x.device), routing)
    logits = router_logits(x, weight, routing)
    scores, chosen = choose_experts(logits, bias, routing)
    weights = scores.gather(-1, chosen)
    if routing.renormalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights * routing.scale, logits
