"""Works out, once for a generate() call and for every mode, which part of its input the cache has yet to read."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.backends import say_once
from ..state.journal import Call
from .cache import HybridCache, rows_of


class Turn(NamedTuple):
    """unread: the last so many tokens of the input. mask: over the cached and the unread positions, or None.

    ids: how many input ids there are, which with `inputs_embeds` is 0. What a mode adds after them is a draft.
    """

    unread: int
    mask: Tensor | None
    ids: int

    def mask_over(self, positions: int) -> Tensor | None:
        """Every token after the input is real."""
        return None if self.mask is None else F.pad(self.mask, (0, positions - self.mask.shape[1]), value=1)


def begin_turn(
    cache: HybridCache,
    length: int,
    ids: int,
    mask: Tensor | None,
    mask_length: int,
    tokens: Tensor | None,
    embed: Callable[[Tensor], Tensor],
) -> Turn:
    """The input has `length` tokens: the whole text if its mask is as long, and else the new ones alone.

    tokens: its ids or embeddings, or None if token healing has changed them.
    """
    rows = rows_of(cache)
    cached = rows.positions
    if mask is not None and mask.amax() > 1:
        raise ValueError("generate() cannot continue packed samples. Pass an attention_mask of ones and zeros.")
    changed, unrelated = tokens is None, tokens is None
    if cached and mask_length == length and tokens is not None and not rows.interrupted:
        if len(rows.sequences) % len(tokens) == 0:  # the rows have been repeated for beams or return sequences
            copies = len(rows.sequences) // len(tokens)
            real = None if mask is None else (mask != 0).cpu()
            real = None if real is None else real.repeat_interleave(len(rows.sequences) // len(real), dim=0)
            differences = rows.differences(Call(tokens.repeat_interleave(copies, dim=0), real), embed)
            changed, unrelated = bool(differences.any()), bool(differences[:, 0].all())
    # A short input that begins otherwise is likelier to be new tokens without their mask than another conversation.
    if mask_length not in (length, cached + length) or (mask_length < cached and unrelated):
        raise ValueError(
            f"The cache holds {cached} positions, the input {length} and its mask {mask_length}. Pass the whole "
            "conversation, or the new tokens with an attention_mask that also covers the cached ones. For another "
            "conversation, reset() the cache."
        )
    if not cached:
        return Turn(length, mask, ids)
    earlier = [cached] * len(rows.sequences) if mask is None else torch.count_nonzero(mask[:, :cached], 1).tolist()
    if rows.holds_beams:
        why = "it holds a search's unfinished beams"
    elif mask_length <= cached:
        why = "it holds the last token too"
    elif rows.contradicts(earlier):
        why = "it read other tokens as padding than the mask now marks"
    elif changed and mask_length == length:
        why = "the earlier text has changed"
    else:
        return Turn(mask_length - cached, mask, ids)
    if mask_length != length:
        raise ValueError(f"generate() cannot go on from this cache, because {why}. Pass the whole conversation.")
    say_once(f"generate() reads the whole input again in place of the cache, because {why}.")
    cache.reset()
    return Turn(length, mask, ids)
