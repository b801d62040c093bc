"""Lets torch.compile take a forward on a cache as one opaque operation.

A pass on a cache keeps its books on the host and replays its own CUDA graph, so tracing it would only slow it down.
An operation takes tensors and numbers alone, so the model and the cache are passed as their ids.
"""

import weakref
import zlib

import torch
from torch import Tensor

# The table is kept on torch, so that the package and every export in a process find each other's caches.
_OBJECTS: weakref.WeakValueDictionary[int, object] = vars(torch).setdefault(
    "_hybridlm_objects", weakref.WeakValueDictionary()
)


def register(owner: object) -> None:
    _OBJECTS[id(owner)] = owner


def handle_of(owner: object) -> Tensor:
    """Returns the owner's id as a tensor, so that the same compiled code serves every owner."""
    register(owner)
    with torch.inference_mode(False):
        return torch.tensor(id(owner), device="cpu")


# Each copy of this code needs a namespace of its own, or one would run the other's function.
@torch.library.custom_op(
    f"hybridlm_{zlib.crc32(__name__.encode())}::cached_forward",
    mutates_args=("cache",),
    tags=(torch.Tag.cudagraph_unsafe,),
)
def cached_forward(model: int, cache: Tensor, embeddings: Tensor, mask: Tensor | None, kept: int) -> Tensor:
    forward = _OBJECTS[model].hidden_states_on_cache  # type: ignore[attr-defined]
    return forward(_OBJECTS[int(cache)], embeddings, mask, kept).clone(memory_format=torch.contiguous_format)


@cached_forward.register_fake
def _(model: int, cache: Tensor, embeddings: Tensor, mask: Tensor | None, kept: int) -> Tensor:
    return embeddings.new_empty(embeddings[:, -kept:].shape)
