"""The function by which transformers checkpoints a layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

CheckpointFunction = Callable[..., Any]  # as torch's `checkpoint`, it returns whatever its first argument does


class CheckpointingLayer(GradientCheckpointingLayer):
    """A layer that has a say in how it is checkpointed. transformers calls `checkpoint` in place of its own choice."""

    @staticmethod
    def adapt_checkpoint(function: CheckpointFunction, offloads: bool) -> CheckpointFunction:
        """`function` is the user's choice, less transformers' copies to the host if it `offloads`."""
        raise NotImplementedError

    @property
    def checkpoint(self) -> CheckpointFunction:
        return self._gradient_checkpointing_func

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_gradient_checkpointing_func":
            # `offload=True` leaves no other trace than this closure.
            inner = getattr(value.func, "__qualname__", "") if isinstance(value, partial) else ""
            offloads = inner.endswith("checkpointing_enable.<locals>.checkpoint_func")
            value = self.adapt_checkpoint(partial(checkpoint, **value.keywords) if offloads else value, offloads)
        super().__setattr__(name, value)
