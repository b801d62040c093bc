"""A block of which this process holds a share."""

import functools
import re
from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, nn

from ..layers.experts import ExpertList

Output: TypeAlias = Tensor | tuple[Tensor, ...]


class _Divided(nn.Module):
    """A mixin that takes over a block's forward. A hook or an instance's `forward` would turn the step kernels off."""

    share: Callable[..., Output]

    def forward(self, *inputs: object, **options: object) -> Output:
        return self.share(*inputs, **options)


@functools.cache
def _divided_class(own: type[nn.Module]) -> type[nn.Module]:
    return type(own.__name__, (_Divided, own), {"__module__": __name__})


def run_by(block: nn.Module, share: Callable[..., Output]) -> None:
    """Makes `share` the block's forward."""
    block.__class__ = _divided_class(type(block))  # type: ignore[arg-type]
    vars(block)["share"] = share


def in_any_layer(path: str) -> str:
    """A module's path as transformers' plans spell it."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", path)


def divided_blocks(model: nn.Module) -> list[tuple[str, list[nn.Module]]]:
    """The path and the modules of each block whose weights are sharded. An adapter changes what lies at that path."""
    blocks = ((path, block) for path, block in model.named_modules() if isinstance(block, _Divided))
    return [(path, list(block.modules())) for path, block in blocks if not isinstance(block, ExpertList)]
