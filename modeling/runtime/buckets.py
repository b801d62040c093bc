"""The sizes to which a pass is padded, so that a few graphs serve all short calls."""

from collections.abc import Callable

from ..ops.numerics import ceil_div, power_of_two
from ..state.flat_batch import BatchShape

MAX_DECODES, MAX_PREFILLS, MAX_GRAPH_TOKENS = 512, 256, 2048  # larger passes keep the GPU busy without a graph
# Batching has to schedule beside each pass, so the host keeps up only with larger ones. Their sizes go in such steps.
_MAX_BATCHED_TOKENS, _LARGE_STEP = 8192, 512
_MAX_TAPE_TOKENS = 8
Pad = Callable[[BatchShape], BatchShape | None]  # maps a pass to its bucket, or to None if it gets no graph


def _rounded(size: int, least: int, per_doubling: int) -> int:
    """Rounds up to a multiple of `least`, or of the step that gives this many sizes to each doubling."""
    step = max(least, power_of_two(size) // (2 * per_doubling))
    return ceil_div(size, step) * step


def _with_decodes(shape: BatchShape, decodes: int) -> BatchShape | None:
    tokens = decodes * (shape.width or 1)
    return shape._replace(decodes=decodes, tokens=tokens) if tokens <= MAX_GRAPH_TOKENS else None


def padded(shape: BatchShape, least_rows: int = 0) -> BatchShape | None:
    """A padding record costs next to nothing, but a padding token costs a row of every matrix product."""
    if shape.decodes > MAX_DECODES or shape.prefills > MAX_PREFILLS or shape.tokens > MAX_GRAPH_TOKENS:
        return None
    if not shape.prefills:
        decodes = max(shape.decodes, min(least_rows, MAX_DECODES))
        return _with_decodes(shape, decodes if decodes <= 8 else _rounded(decodes, 4, 4))
    decodes, prefills = shape.decodes and power_of_two(shape.decodes), power_of_two(shape.prefills)
    tokens = _rounded(shape.tokens, 16, 2 if shape.tokens <= 256 else 4)
    return BatchShape(decodes, prefills, tokens, shape.kept, min(tokens, (decodes + prefills) * shape.kept))


def taped(shape: BatchShape) -> BatchShape | None:
    """A CPU pads nothing. A tape keeps all of its pass's activations, and gains little where the products take long."""
    return shape if not shape.prefills and shape.tokens <= _MAX_TAPE_TOKENS else None


def batched(shape: BatchShape, requests: int, chunks: int, kept: int) -> BatchShape | None:
    """Pads for continuous batching, which has so few buckets that all can be captured at the start.

    A graph keeps its outputs for good, so a large pass gets one only if those are few.
    """
    if requests > MAX_DECODES or shape.tokens > (_MAX_BATCHED_TOKENS if kept else MAX_GRAPH_TOKENS):
        return None
    if not shape.prefills:
        rows = shape.decodes  # among few rows, one of padding is costly: it reads experts that no other does
        return _with_decodes(shape, power_of_two(rows) if rows <= 8 else _rounded(rows, 4, 4 if rows <= 32 else 2))
    decodes = power_of_two(requests)
    least = _LARGE_STEP if shape.tokens > MAX_GRAPH_TOKENS else 32
    tokens = _rounded(max(shape.tokens, 64), least, 4 if shape.tokens <= 512 else 8)
    return BatchShape(decodes, chunks, tokens, kept, kept and min(tokens, decodes + chunks))


def batched_shapes(requests: int, chunks: int, tokens: int, kept: int) -> list[BatchShape]:
    """Lists the buckets of `batched` without drafts. The largest come first, so that the others fit their memory."""
    mixed = (BatchShape(0, 1, count) for count in range(min(tokens, _MAX_BATCHED_TOKENS), 0, -16))
    decodes = (BatchShape(count, 0, count) for count in range(requests, 0, -1))
    return list(filter(None, dict.fromkeys(batched(size, requests, chunks, kept) for size in (*mixed, *decodes))))
