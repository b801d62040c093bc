"""Means over the labelled tokens. A batch without any has a loss of 0, and no gradient."""

import torch
from torch import Tensor

from ..ops.loss.entry import linear_cross_entropy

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
    if targets.numel() != hidden.shape[0] * hidden.shape[1]:
        raise ValueError(
            f"labels is {tuple(targets.shape)}, but the input {tuple(hidden.shape[:2])}. Pass one a token."
        )
    hidden, targets = hidden.flatten(0, 1).to(weight.device), targets.flatten().to(weight.device)
    total = linear_cross_entropy(hidden, weight, targets, logit_scale=scale, ignore_index=ignored)
    return total / divisor(targets, ignored, count)
