"""Works out padding and packing, once a forward, from whichever form the caller used."""

from typing import Any

import torch
from torch import Tensor


def real_tokens(mask: Tensor | None, rows: int, time: int, seen: int) -> Tensor | None:
    """(rows, time) bool for this call's tokens, or None when all are real."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError(
            "attention_mask must be (batch, length), with 0 at padding: recurrent layers cannot follow a mask over "
            "pairs of tokens. To pack samples, pass position_ids that restart with each."
        )
    if mask.shape[0] != rows or mask.shape[1] not in (time, seen + time):
        raise ValueError(
            f"attention_mask is {tuple(mask.shape)}, but {time} tokens in {rows} rows follow {seen} cached positions. "
            f"Pass a mask of ({rows}, {seen + time}), and only the tokens that the cache has not read."
        )
    real = mask[:, -time:] != 0
    compiled_step = time == 1 and torch.compiler.is_compiling()
    return real if compiled_step or not real.all() else None


def document_starts(
    real: Tensor | None, rows: int, time: int, position_ids: Tensor | None, extra: Any
) -> Tensor | None:
    """(rows, time) bool at each real token that begins a document after a row's first; None when nothing is packed.

    A document begins where `position_ids` does not rise, where `seq_idx` changes, and at `cu_seq_lens_q`.
    """
    seq_idx = extra.get("seq_idx")
    offsets = next(
        (extra[key] for key in ("cu_seq_lens_q", "cu_seq_lens", "cu_seqlens") if extra.get(key) is not None), None
    )
    forms = {"position_ids": position_ids, "seq_idx": seq_idx}
    given = [form for form in (position_ids, seq_idx, offsets) if form is not None]
    if time == 1 or not given:
        return None
    device = given[0].device if real is None else real.device
    for name, form in forms.items():
        if form is not None and (form.shape[-1] != time or form.numel() not in (time, rows * time)):
            raise ValueError(f"{name} is {tuple(form.shape)}, but the input is ({rows}, {time}). Pass one a token.")
    index = torch.arange(time, device=device).expand(rows, time)
    latest = index if real is None else torch.where(real, index, -1).cummax(dim=1).values
    before = torch.nn.functional.pad(latest[:, :-1], (1, 0), value=-1)  # the real token before each, or -1

    def with_previous(form: Tensor) -> tuple[Tensor, Tensor]:
        form = form.to(device).reshape(-1, time).expand(rows, time)
        return form, form.gather(1, before.clamp(min=0))

    starts = torch.zeros(rows, time, dtype=torch.bool, device=device)
    if position_ids is not None:
        starts |= torch.le(*with_previous(position_ids))
    if seq_idx is not None:
        starts |= torch.ne(*with_previous(seq_idx))
    if offsets is not None:
        starts |= torch.ne(*with_previous(_documents_at(offsets.to(device).flatten(), real, rows, time)))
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
