"""Means over the labelled tokens. A batch without any has a loss of 0, and no gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops.loss.entry import linear_cross_entropy, module_cross_entropy

IGNORED = -100


def labelled(targets: Tensor, ignored: int) -> Tensor:
    return (targets != ignored).sum()


def divisor(targets: Tensor, ignored: int, count: Tensor | int | None) -> Tensor:
    """Returns a summed loss's divisor, at least 1: Trainer's `count` over accumulated batches, or this batch's."""
    count = labelled(targets, ignored) if count is None else torch.as_tensor(count, device=targets.device)
    return count + (count == 0)


def mean_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, ignored: int, count: Tensor | int | None
) -> Tensor:
    """The language-model loss from the final hidden states and the head's weight, without the full logits."""
    hidden, targets = (x.to(weight.device) for x in _by_token(hidden, targets))
    total = linear_cross_entropy(hidden, weight, targets, logit_scale=scale, ignore_index=ignored)
    return total / divisor(targets, ignored, count)


def mean_loss_of_module(
    hidden: Tensor,
    logits: Callable[[Tensor], Tensor],
    vocabulary: int,
    targets: Tensor,
    ignored: int,
    count: Tensor | int | None,
) -> Tensor:
    """As `mean_loss`, for a head that has to be called, such as one with an adapter."""
    hidden, targets = _by_token(hidden, targets)
    total = module_cross_entropy(hidden, logits, vocabulary, targets, ignored)
    return total / divisor(targets, ignored, count).to(total.device)


def _by_token(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if targets.numel() != hidden.shape[0] * hidden.shape[1]:
        raise ValueError(
            f"labels is {tuple(targets.shape)}, but the input {tuple(hidden.shape[:2])}. Pass one a token."
        )
    return hidden.flatten(0, 1), targets.flatten()
