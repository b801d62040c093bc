"""Balances experts without a loss: after each optimiser step, a router's bias moves towards its idle experts.

Waiting for the step keeps the choice the same when checkpointing repeats a layer, and across accumulated batches.
"""

import functools
import weakref
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PreTrainedConfig


class BiasedRouter(Protocol):
    weight: nn.Parameter
    e_score_correction_bias: Tensor | None
    config: PreTrainedConfig


# Ordered, so that all processes sum their routers' loads in the same order.
_LOADS: weakref.WeakKeyDictionary[BiasedRouter, Tensor] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def count_load(router: BiasedRouter, chosen: Tensor, real: Tensor | None) -> None:
    """Counts the real tokens' choices (rows, time, top_k). Checkpointing doubles all counts, which is harmless."""
    if not router.weight.requires_grad:
        raise ValueError(
            "router_bias_update_rate changes the routers, but they are frozen, and an adapter would be saved without "
            'them. Add modules_to_save=["gate"] to the adapter\'s config, or set the rate to 0.'
        )
    _follow_optimisers()
    if router not in _LOADS:
        _LOADS[router] = chosen.new_zeros(router.weight.shape[0])
    counted = torch.ones_like(chosen) if real is None else real[..., None].to(chosen).expand_as(chosen)
    _LOADS[router].index_add_(0, chosen.flatten(), counted.flatten())


@functools.cache
def _follow_optimisers() -> None:
    register_optimizer_step_post_hook(_move_biases)


def _move_biases(*_: object) -> None:
    while _LOADS:
        router, load = _LOADS.popitem()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(load)
        bias = router.e_score_correction_bias
        assert bias is not None  # only a router with a bias is given a config
        bias += router.config.router_bias_update_rate * (load.sum() - load * len(load)).sign().to(bias)
