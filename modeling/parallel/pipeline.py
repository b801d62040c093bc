"""Pipeline parallelism: each process holds a run of layers, and hands the hidden states to the next.

transformers' own split knows only Llama's names and one tensor between layers, so we use just its mesh. The embedding
and the head are whole in every process, and the last one broadcasts the final hidden states, not the logits.
"""

import functools
import math
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from ..compat.distributed import skip_on_load
from ..layers.layer import Layer, Mixer
from ..state.batch import Batch
from ..state.specs import KeyValueSpec
from .collectives import over_nccl
from .portion import Portion

NO_TRAINING = (
    "A model that is split by pp_size cannot be trained, since no gradient goes from one process to another. Call "
    "model.eval() and compute no gradient, or load it with fsdp_size, tp_size or ep_size."
)


def plan_stages(model: PreTrainedModel, size: int) -> list[range]:
    """Each process's layers, so that the largest stage has the fewest bytes."""
    layers = model.base_model.blocks
    sources = [
        (mixer.spec.source, mixer.index)
        for layer in layers
        for mixer in layer.modules()
        if isinstance(mixer, Mixer) and isinstance(mixer.spec, KeyValueSpec) and mixer.spec.source is not None
    ]
    # Layers that attend on the same keys and values stay together, or each step would send the whole context.
    cuts = [cut for cut in range(1, len(layers)) if not any(source < cut <= reader for source, reader in sources)]
    if size > len(cuts) + 1:
        reason = ", as those that share keys and values stay together" if sources else ""
        raise ValueError(
            f"pp_size={size} is too large: this model's {len(layers)} layers make at most {len(cuts) + 1} stages"
            f"{reason}. Use fewer processes, or tp_size too."
        )
    before = [0, *accumulate(sum(weight.nbytes for weight in layer.parameters()) for layer in layers)]

    @functools.cache
    def best(start: int, stages: int) -> tuple[float, list[range]]:
        if stages == 1:
            return before[-1] - before[start], [range(start, len(layers))]
        rests = ((cut, *best(cut, stages - 1)) for cut in cuts if cut > start)
        options = ((max(before[cut] - before[start], most), [range(start, cut), *rest]) for cut, most, rest in rests)
        return min(options, key=lambda option: option[0], default=(math.inf, []))

    return best(0, size)[1]


class Absent(Layer):
    """Stands in the place of a layer that another process holds."""

    def run(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        raise ValueError("Under pp_size this layer is in another process. Call the whole model in every process.")


class _NoGradient(torch.autograd.Function):
    """Refuses the backward pass, which would leave the layers without a gradient in silence."""

    @staticmethod
    def forward(ctx: object, hidden: Tensor) -> Tensor:
        return hidden.clone()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
        raise ValueError(NO_TRAINING)


class Pipeline:
    """This process's stage. Making it removes the other layers from the model, which is still on the meta device.

    Both sides know the shape of every message from the pass itself, so a CUDA graph can hold the whole step.
    """

    def __init__(self, model: PreTrainedModel, stages: list[range], group: ProcessGroup) -> None:
        self.group, self.rank, self.layers = group, group.rank(), stages[group.rank()]
        self.is_last, self._on_host = self.rank == len(stages) - 1, not over_nccl(group)
        blocks, paths = model.base_model.blocks, {module: path for path, module in model.named_modules()}
        others = {index: layer for index, layer in enumerate(blocks) if index not in self.layers}
        absent = sum(weight.numel() for layer in others.values() for weight in layer.parameters())
        self.portion = Portion(group, tuple(f"{paths[blocks[index]]}." for index in self.layers), absent)
        earlier = blocks[self.layers.start - 1]
        self._shared_widths = [earlier.shared_width] * earlier.shares if self.rank and earlier.shares else []
        for index, layer in others.items():
            model.set_submodule(paths[layer], Absent())
            skip_on_load(model, rf"(^|\.)layers\.{index}\.")

    def receive(self, hidden: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """The hidden states, which look like the given ones, and what the layers before this stage share."""
        if not self.rank:
            return [hidden]
        widths = [hidden.shape[-1], *self._shared_widths]
        message = self._staged(hidden.new_empty(*hidden.shape[:-1], sum(widths)))
        dist.recv(message, group=self.group, group_src=self.rank - 1)
        hidden, *shared = (part.contiguous() for part in message.to(hidden.device).split(widths, dim=-1))
        return [hidden, *(tensor.to(dtype) for tensor in shared)]

    def send(self, tensors: list[Tensor], dtype: torch.dtype) -> None:
        """`dtype` is the residual stream's, which is at least as precise as all that layers share."""
        message = torch.cat([tensor.detach().to(dtype) for tensor in tensors], dim=-1)
        dist.send(self._staged(message), group=self.group, group_dst=self.rank + 1)

    def broadcast(self, final: Tensor) -> Tensor:
        """The last process's final hidden states. The others pass a tensor to fill."""
        message = self._staged(final.detach().contiguous())
        dist.broadcast(message, group=self.group, group_src=self.group.size() - 1)
        final = message.to(final.device)
        return _NoGradient.apply(final.requires_grad_()) if torch.is_grad_enabled() else final

    def _staged(self, message: Tensor) -> Tensor:
        return message.cpu() if self._on_host else message
