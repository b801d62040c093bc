"""The base classes of decoder layers and of the mixers that keep a state."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .context import Context


class Mixer(nn.Module):
    """Mixes over time. `index` is its layer, and so the place of its state in the cache."""

    # Children whose weights the fused step reads itself, so it runs only while they are not wrapped.
    read_by_step: tuple[str, ...] = ()

    def __init__(self, index: int, state_sizes: tuple[int | None, ...]) -> None:
        """`state_sizes` tells a cache of another model from one of ours."""
        super().__init__()
        self.index, self.state_sizes = index, state_sizes


class Layer(GradientCheckpointingLayer):
    """A decoder layer. Subclasses write `run`.

    `shared` holds the tensors that layers hand on beside the hidden states. They and the router's logits are
    positional arguments and results because reentrant checkpointing passes gradients through nothing else.
    """

    @property
    def older_names(self) -> dict[str, str]:
        """From the paths that some checkpoints give this layer's modules to today's. They are read, never written."""
        return {}

    def run(self, hidden: Tensor, branch: Tensor | None, context: Context, *shared: Tensor) -> tuple[Any, ...]:
        """Takes and returns the hidden states as a sum not yet formed, which a fused step leaves to the next norm."""
        raise NotImplementedError

    def forward(self, hidden: Tensor, context: Context, *shared: Tensor) -> Tensor | tuple[Tensor, ...]:
        hidden, branch, *extra = self.run(hidden, None, context, *shared)
        if context.router_logits:
            extra.append(context.router_logits.pop())
        hidden = hidden + branch
        return (hidden, *extra) if extra else hidden
