"""A language model's embedding and head. A graph holds them too, because Python overhead dominates a small step."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..compat.torch_modules import any_observed
from ..layers.quantised import QuantisedEmbedding
from ..ops.linear.resolve import resolve_weight
from ..ops.linear.weight import dense_weight, graph_key
from ..ops.modules import plain
from .layer_loop import Decoder
from .watch import walk


class LanguageModel(Protocol):
    config: PreTrainedConfig
    dtype: torch.dtype
    device: torch.device

    def get_decoder(self) -> Decoder: ...

    def get_input_embeddings(self) -> nn.Module: ...

    def get_output_embeddings(self) -> nn.Linear: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


def home_device(model: LanguageModel) -> torch.device:
    """Returns the model's device, or the CPU if its first weights are offloaded."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


class Ends(NamedTuple):
    """like: an empty tensor with the dtype, device and width of an embedding.

    embedding_key, head_key: all that each depends on, or None if a graph cannot stand in for it.
    observed: one of them has a hook.
    """

    embed: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor], Tensor]
    like: Tensor
    vocabulary: int
    embedding_key: Hashable | None
    head_key: Hashable | None
    observed: bool

    @classmethod
    def of(cls, model: LanguageModel) -> "Ends":
        """The result is valid for as long as the model stays as it is."""
        embedding, key = model.get_input_embeddings(), None
        if isinstance(embedding, nn.Embedding) and plain(embedding, nn.Embedding):
            like, key = embedding.weight.detach()[:0], graph_key(dense_weight(embedding.weight))
        elif type(embedding) is QuantisedEmbedding and plain(embedding, QuantisedEmbedding):
            like = embedding.weight.new_empty(0, embedding.embedding_dim, dtype=embedding.compute_dtype)
            key = graph_key(embedding.stored())
        else:
            like = torch.empty(0, model.config.hidden_size, dtype=model.dtype, device=home_device(model))
        config, head = model.config, model.get_output_embeddings()
        weight, observed, size = resolve_weight(head), any_observed(walk([embedding, head])), config.vocab_size
        fits = weight is not None and weight.data.device == like.device
        head_key = (graph_key(weight), size, getattr(config, "logit_scale", 1)) if weight and fits else None
        return cls(embedding, model.logits, like, size, key, head_key, observed)
