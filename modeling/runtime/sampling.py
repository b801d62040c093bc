"""From logits to tokens. Sampling is some sixty tiny kernels, which take the host longer than the model's step."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..compat.torch_ops import assert_on_device
from .graphs import Graphs

_OF_SCORES_ALONE = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)
_GRAPHS = Graphs(most=8)
_MOST_SCORES = 2**22  # sorting more would tie up too much memory in a graph, and is no longer bound by the host


def reads_scores_alone(processors: LogitsProcessorList) -> bool:
    """Whether they treat every row alike, whatever text it follows."""
    return type(processors) is LogitsProcessorList and all(type(one) in _OF_SCORES_ALONE for one in processors)


def token_chooser(
    processors: LogitsProcessorList, sample: bool, keep_scores: bool
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Maps the ids so far and the logits to the next tokens, as generate() does and with the same random numbers.

    The final processors that read nothing but the scores are replayed as one graph with the draw. So the scores
    that come back beside the tokens have passed all processors only with `keep_scores`.
    """
    cut = len(processors)
    while sample and not keep_scores and cut and type(processors[cut - 1]) in _OF_SCORES_ALONE:
        cut -= 1
    first = processors if type(processors) is not LogitsProcessorList else LogitsProcessorList(processors[:cut])
    warpers = processors[len(first) :]
    settings = repr([(type(warper), vars(warper)) for warper in warpers])

    def draw(scores: Tensor) -> Tensor:
        for warper in warpers:
            scores = warper(None, scores)
        # What softmax and multinomial draw, without their passes over the vocabulary.
        best, tokens = (scores - torch.empty_like(scores).exponential_().log_()).max(-1)
        assert_on_device(best.isfinite().all(), "Cannot sample: the scores hold NaN or inf, or allow no token.")
        return tokens

    def choose(ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = first(ids, logits)
        if not sample:
            return scores.argmax(-1), scores
        if scores.numel() > _MOST_SCORES:
            return draw(scores), scores
        return _GRAPHS.run((settings, scores.shape, scores.dtype, scores.device), draw, scores), scores

    return choose
