"""The function by which transformers checkpoints a layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

CheckpointFunction = Callable[..., Any]  # as torch's `checkpoint`, it returns whatever its first argument does


class CheckpointingLayer(GradientCheckpointingLayer):
    """A layer that has a say in how it is checkpointed. transformers calls `checkpoint` in place of its own choice."""

    checkpoint: CheckpointFunction

    @staticmethod
    def adapt_checkpoint(function: CheckpointFunction, offloads: bool) -> CheckpointFunction:
        """`function` is the user's choice, less transformers' copies to the host if it `offloads`."""
        raise NotImplementedError

    @property
    def _gradient_checkpointing_func(self) -> CheckpointFunction:
        return self.checkpoint

    @_gradient_checkpointing_func.setter
    def _gradient_checkpointing_func(self, function: CheckpointFunction) -> None:
        # `offload=True` leaves no other trace than this closure.
        name = getattr(function.func, "__qualname__", "") if isinstance(function, partial) else ""
        if isinstance(function, partial) and name.endswith("checkpointing_enable.<locals>.checkpoint_func"):
            self.checkpoint = self.adapt_checkpoint(partial(checkpoint, **function.keywords), True)
        else:
            self.checkpoint = self.adapt_checkpoint(function, False)
