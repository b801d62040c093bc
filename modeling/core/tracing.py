"""The inner model under torch.fx, which llmcompressor uses to calibrate one layer at a time.

The layers have to be calls in the graph. All around them depends on the values, so it is left to run later.
"""

from collections.abc import Callable

from torch import Tensor, fx

from ..runtime.stage import Decoder
from ..state.layout import Layout, fill_padding
from ..state.row_batch import RowBatch
from .inputs import document_starts, read_mask


def traced_forward(model: Decoder, tokens: fx.Proxy, are_ids: bool, mask: object, position_ids: object) -> fx.Proxy:
    """The final hidden states, without a cache. Each token stays at the caller's position, where hooks expect it."""

    def deferred(function: Callable[..., object], *arguments: object) -> fx.Proxy:
        return tokens.tracer.create_proxy("call_function", function, arguments, {})

    def begin(embeddings: Tensor) -> Tensor:
        return model.begin(embeddings)

    def finish(hidden: Tensor, batch: RowBatch, *shared: Tensor) -> Tensor:
        hidden = model.finish(hidden, None, batch, *shared)
        return hidden if batch.real is None else fill_padding(hidden, batch.real)

    embeddings = model.get_input_embeddings()(tokens) if are_ids else tokens
    batch, hidden = deferred(_batch, embeddings, mask, position_ids), deferred(begin, embeddings)
    shared: list[fx.Proxy] = []
    for layer in model.blocks:
        result = layer(hidden, batch, *shared)
        hidden, *shared = [result[i] for i in range(1 + layer.shares)] if layer.shares else [result]
    return deferred(finish, hidden, batch, *shared)


def _batch(embeddings: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> RowBatch:
    (rows, time, _), device = embeddings.shape, embeddings.device
    mask = read_mask(attention_mask, rows, time, 0)
    starts = document_starts(mask, rows, time, position_ids, {})
    layout = Layout(rows, time, *(None if marks is None else marks.to(device) for marks in (mask.real, starts)))
    return RowBatch(layout.segments, embeddings.dtype, device, layout=layout)
