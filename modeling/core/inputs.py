"""Reads a forward's arguments: the tokens, and their padding and packing in whichever form the caller used."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.backends import say_once

_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens", "cu_seqlens")
_KNOWN = {
    *("output_hidden_states", "output_attentions", "output_router_logits", "return_dict", "cache_position"),
    *("seq_idx", *_OFFSETS, "cu_seq_lens_k", "max_length_q", "max_length_k", "max_seqlen"),
    *("num_items_in_batch", "shift_labels", "ignore_index"),  # the heads' losses read these
    *("kept_positions", "chunk_length"),  # ours
}
_MEDIA = (
    *("pixel_values", "pixel_values_videos", "image_features", "grid_thws"),
    *("sound_clips", "input_features", "audio_values"),
)


class Mask(NamedTuple):
    """An attention mask, parsed on the host.

    real: (rows, time) bool for this call's tokens, or None when all are real.
    samples: (rows, time), if the mask numbers packed samples as 1, 1, 2, 2, 2.
    earlier: the real tokens of each row among the cached positions, if the mask covers those.
    """

    real: Tensor | None = None
    samples: Tensor | None = None
    earlier: list[int] | None = None


def check_arguments(extra: Mapping[str, object], cached: int) -> None:
    """Refuses the keyword arguments that we cannot honour, and says once which we do not know."""
    for name, value in extra.items():
        if name in _KNOWN or value is None or (name == "is_causal" and value):
            continue
        if name in _MEDIA:
            raise ValueError(f"{name} is not supported: these models read text only. Leave the media out.")
        if name == "is_causal":
            raise ValueError("is_causal=False is not supported: a recurrent layer cannot see later tokens.")
        if not torch.compiler.is_compiling():
            say_once(f"forward() does not know the argument `{name}`, and does not use it.")
    position = extra.get("cache_position")
    if isinstance(position, Tensor) and not torch.compiler.is_compiling():
        # The publishers' recurrent layers read only whether it starts at 0, and their callers rely on that.
        first = int(position.flatten()[0])
        if (first == 0) != (cached == 0):
            raise ValueError(
                f"cache_position starts at {first}, but {cached} positions are cached. Pass the cache that the call "
                "before returned, or reset() it to start again. The model counts positions itself."
            )


def given_tokens(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    """Ids (rows, time) or embeddings (rows, time, hidden)."""
    tokens, axes = (inputs_embeds, 3) if input_ids is None else (input_ids, 2)
    if tokens is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    if tokens.ndim != axes or 0 in tokens.shape:
        raise ValueError(
            f"The input is {tuple(tokens.shape)}. Pass input_ids of (batch, length) or inputs_embeds of "
            "(batch, length, hidden), with at least one token."
        )
    return tokens


def read_mask(mask: Tensor | None, rows: int, time: int, cached: int) -> Mask:
    """Checks the mask and copies what it says to the host, which waits for the device once."""
    if mask is None:
        return Mask()
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError(
            "attention_mask must be (batch, length), with 0 at padding: recurrent layers cannot follow a mask over "
            "pairs of tokens. To pack samples, pass position_ids that restart with each."
        )
    if mask.shape[0] != rows or mask.shape[1] not in (time, cached + time):
        raise ValueError(
            f"attention_mask is {tuple(mask.shape)}, but {time} tokens in {rows} rows follow {cached} cached "
            f"positions. Pass a mask of ({rows}, {cached + time}), and only the tokens that the cache has not read."
        )
    if mask.shape[1] == time:
        new, earlier, latest = mask.cpu(), None, 1
    else:
        old = mask[:, :cached]
        summary = torch.cat(
            [old.count_nonzero(1)[:, None], old.amax(1, keepdim=True).long(), mask[:, cached:].long()], 1
        )
        summary = summary.cpu()
        new, earlier, latest = summary[:, 2:], summary[:, 0].tolist(), summary[:, 1:2].clamp(min=1)  # type: ignore[assignment]
    lowest, highest = (float(bound) for bound in new.aminmax())
    if lowest < 0:
        raise ValueError("attention_mask has negative values. Pass 1 for real tokens and 0 at padding, not a bias.")
    real = new != 0
    if cached and highest > 1 and (real & (new != latest)).any():
        raise packed_into_cache()
    return Mask(real if lowest == 0 else None, new if highest > 1 else None, earlier)


def packed_into_cache() -> ValueError:
    return ValueError(
        "Packed samples (position_ids that restart, seq_idx, cu_seq_lens or an attention_mask that numbers them) "
        "cannot go into a filled or recording cache. Pass use_cache=False and no cache."
    )


def document_starts(
    mask: Mask, rows: int, time: int, position_ids: Tensor | None, extra: Mapping[str, object]
) -> Tensor | None:
    """(rows, time) bool on the host, at each real token that begins a document after a row's first; else None.

    A document begins where `position_ids` does not rise, where `seq_idx` or the mask's number changes, and at
    `cu_seq_lens_q`.
    """
    offsets = next((value for value in map(extra.get, _OFFSETS) if isinstance(value, Tensor)), None)
    named = {"position_ids": position_ids, "seq_idx": extra.get("seq_idx"), "attention_mask": mask.samples}
    forms, real = {name: form for name, form in named.items() if isinstance(form, Tensor)}, mask.real
    if time == 1 or (not forms and offsets is None):
        return None
    if offsets is not None:
        forms["cu_seq_lens"] = _documents_at(offsets.cpu().flatten(), real, rows, time).view(rows, time)
    index = torch.arange(time, device="cpu").expand(rows, time)
    latest = index if real is None else torch.where(real, index, -1).cummax(dim=1).values
    before = torch.nn.functional.pad(latest[:, :-1], (1, 0), value=-1)  # the real token before each, or -1
    starts = torch.zeros(rows, time, dtype=torch.bool, device="cpu")
    for name, form in forms.items():
        if form.shape[-1] != time or form.numel() not in (time, rows * time):
            raise ValueError(f"{name} is {tuple(form.shape)}, but the input is ({rows}, {time}). Pass one a token.")
        form = form.cpu().reshape(-1, time).expand(rows, time)
        previous = form.gather(1, before.clamp(min=0))
        starts |= form <= previous if name == "position_ids" else form != previous
    starts &= before >= 0 if real is None else real & (before >= 0)
    return starts if starts.any() else None


def _documents_at(offsets: Tensor, real: Tensor | None, rows: int, time: int) -> Tensor:
    """Offsets run over the flattened batch: over all its positions, or, as for flash-attn, over its real tokens."""
    total = int(offsets[-1])
    if total == rows * time:
        index = torch.arange(total, device=offsets.device)
    elif real is not None and total == int(real.sum()):
        index = real.flatten().cumsum(0) - 1
    else:
        raise ValueError(f"cu_seq_lens ends at {total}, but must end at the batch's number of tokens ({rows * time}).")
    return torch.bucketize(index, offsets.long(), right=True)
