"""The inner model under torch.fx, which llmcompressor uses to calibrate one layer at a time.

llmcompressor cuts the graph at each call of a layer, and loads only the modules that a piece calls. So the embedding,
the layers and the final modules are traced. Reading the mask depends on its values, so it is one opaque node.
"""

from collections.abc import Callable, Mapping
from typing import cast

from torch import Tensor, fx

from ..layers.experts import Experts
from ..ops.backends import say_once
from ..runtime.layer_loop import Decoder
from ..state.layout import Layout, fill_padding
from ..state.padded_batch import PaddedBatch
from .inputs import document_starts, read_mask

_READ_BY_HEADS = ("return_dict", "kept_positions", "num_items_in_batch", "shift_labels", "ignore_index")


def traced_forward(
    model: Decoder, tokens: fx.Proxy, are_ids: bool, mask: object, position_ids: object, others: Mapping[str, object]
) -> Tensor:
    """The final hidden states, without a cache. Each token stays at the caller's position, where hooks expect it."""

    def deferred(function: Callable[..., object], *arguments: object) -> Tensor:
        return cast(Tensor, tokens.tracer.create_proxy("call_function", function, arguments, {}))

    def begin(embeddings: Tensor) -> Tensor:  # a node cannot call a bound method
        return model.begin(embeddings)

    for name, value in others.items():
        if name not in _READ_BY_HEADS and value is not None and value is not False:
            raise ValueError(f"{name} is not supported under torch.fx. Trace the tokens, their mask and position_ids.")
    if any(isinstance(module, Experts) for layer in model.blocks for module in layer.modules()):
        say_once(
            "this model's experts are stacked, so a tool that quantises Linear modules leaves them as they are. "
            "To quantise them too, load the model with stack_experts=False."
        )
    embeddings = model.get_input_embeddings()(tokens) if are_ids else tokens
    batch, hidden = cast(PaddedBatch, deferred(_batch, embeddings, mask, position_ids)), deferred(begin, embeddings)
    shared: list[Tensor] = []
    for layer in model.blocks:
        result = layer(hidden, batch, *shared)
        hidden, *shared = [result[i] for i in range(1 + layer.shares)] if layer.shares else [result]
    return deferred(_filled, model.finish(hidden, None, batch, *shared), batch)


def _batch(embeddings: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> PaddedBatch:
    (rows, time, _), device = embeddings.shape, embeddings.device
    mask = read_mask(attention_mask, rows, time, 0)
    starts = document_starts(mask, rows, time, position_ids, {})
    layout = Layout(rows, time, *(None if marks is None else marks.to(device) for marks in (mask.real, starts)))
    return PaddedBatch(layout.segments, embeddings.dtype, device, layout=layout)


def _filled(hidden: Tensor, batch: PaddedBatch) -> Tensor:
    return hidden if batch.real is None else fill_padding(hidden, batch.real)
