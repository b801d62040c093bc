"""The sizes to which a pass is padded, so that a few graphs serve all short calls."""

from collections.abc import Callable

from ..ops.numerics import ceil_div, power_of_two
from ..state.flat_batch import BatchShape

MAX_DECODES, MAX_PREFILLS, MAX_GRAPH_TOKENS = 512, 256, 2048  # larger passes keep the GPU busy without a graph
Pad = Callable[[BatchShape], BatchShape | None]  # from a pass to its bucket, or to None if it gets no graph


def _rounded(size: int, least: int, per_doubling: int) -> int:
    """Rounds up to a multiple of `least`, or of the step that gives this many sizes to each doubling."""
    step = max(least, power_of_two(size) // (2 * per_doubling))
    return ceil_div(size, step) * step


def exact(counts: list[int], steps: int, kept: int) -> BatchShape:
    """The shape of a pass in which the first `steps` sequences decode and the others read counts[i] tokens."""
    tokens, outputs = sum(counts), sum(min(count, kept) for count in counts)
    if not kept or outputs == tokens:
        return BatchShape(steps, len(counts) - steps, tokens)
    return BatchShape(steps, len(counts) - steps, tokens, kept, outputs)


def padded(shape: BatchShape, least_rows: int = 0) -> BatchShape | None:
    """The bucket that holds the shape, or None if it is too large for a graph.

    A padding record costs next to nothing, but a padding token costs a row of every matrix product.
    """
    if shape.steps > MAX_DECODES or shape.prompts > MAX_PREFILLS or shape.tokens > MAX_GRAPH_TOKENS:
        return None
    if not shape.prompts:
        steps = max(shape.steps, min(least_rows, MAX_DECODES))
        steps = steps if steps <= 8 else _rounded(steps, 4, 4)
        return BatchShape(steps, 0, steps)
    steps, prompts = shape.steps and power_of_two(shape.steps), power_of_two(shape.prompts)
    tokens = _rounded(shape.tokens, 16, 2 if shape.tokens <= 256 else 4)
    return BatchShape(steps, prompts, tokens, shape.kept, min(tokens, (steps + prompts) * shape.kept))


def batched(shape: BatchShape, seats: int, pieces: int) -> BatchShape | None:
    """As `padded`, for continuous batching. It has so few buckets that all can be captured at the start."""
    if seats > MAX_DECODES or shape.tokens > MAX_GRAPH_TOKENS:
        return None
    if not shape.prompts:
        steps = power_of_two(shape.steps) if shape.steps <= 32 else _rounded(shape.steps, 16, 2)
        return BatchShape(steps, 0, steps)
    steps = power_of_two(seats)
    tokens = _rounded(max(shape.tokens, 64), 32, 4 if shape.tokens <= 512 else 8)
    return BatchShape(steps, pieces, tokens, 1, min(tokens, steps + pieces))


def batched_shapes(seats: int, pieces: int, tokens: int) -> list[BatchShape]:
    """All that `batched` can return. The largest come first, so that the others fit into their memory."""
    mixed = (BatchShape(0, 1, count) for count in range(min(tokens, MAX_GRAPH_TOKENS), 0, -16))
    steps = (BatchShape(count, 0, count) for count in range(seats, 0, -1))
    return [shape for shape in dict.fromkeys(batched(size, seats, pieces) for size in (*mixed, *steps)) if shape]
