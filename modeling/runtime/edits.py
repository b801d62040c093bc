"""The sampler's changes to logits before it cuts and draws: biases, penalties, least lengths and token masks."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..ops.numerics import ceil_div
from ..ops.transfer import upload
from .request import Request

HostDrafts = Callable[[], list[list[int]]]  # waits for the drafts to reach the host
OnError = Callable[[Request, Exception], None]


class Edits:
    """Edits logits. A request index gets a row of biases and of token counts once a request needs them."""

    def __init__(self, requests: int, vocabulary: int, device: torch.device, on_error: OnError) -> None:
        self._shape, self._device, self._on_error = (requests, vocabulary), device, on_error
        self._bias: Tensor | None = None
        self._seen: Tensor | None = None  # 1 if the prompt has the token, plus 2 for each time that it was generated

    @cached_property
    def _bits(self) -> Tensor:
        return upload([1 << bit for bit in range(8)], self._device, np.uint8)

    def add(self, request: Request) -> None:
        """Call it whenever a request gets an index."""
        if bias := request.params.logit_bias:
            self._bias = self._table(self._bias, torch.float32)
            values = upload(list(bias.values()), self._device, np.float32)
            self._bias[request.index].zero_().index_copy_(0, upload(list(bias), self._device), values)
        if request.params.penalises:
            self._seen = self._table(self._seen, torch.int32)
            seen = 2 * np.bincount(np.array(request.generated, dtype=int), minlength=self._shape[1])
            seen[request.prompt] += 1
            self._seen[request.index] = upload(seen, self._device, np.int32)

    def _table(self, table: Tensor | None, dtype: torch.dtype) -> Tensor:
        return torch.empty(self._shape, dtype=dtype, device=self._device) if table is None else table

    def apply(self, logits: Tensor, live: dict[int, Request], drafts: Tensor | None, host_drafts: HostDrafts) -> Tensor:
        """Returns logits (rows, width, vocabulary) themselves or a changed copy. `live` maps rows to their requests."""
        width, device = logits.shape[1], self._device
        biased = [(row, request.index) for row, request in live.items() if request.params.logit_bias]
        penalised = [(row, request.index) for row, request in live.items() if request.params.penalises]
        early = [
            (row, place, token)
            for row, request in live.items()
            if request.params.min_tokens
            for place in range(min(width, request.params.min_tokens - len(request.generated)))
            for token in request.params.banned_early
        ]
        masked, masks = self._masks(live, width, host_drafts)
        if not (biased or penalised or early or masked):
            return logits
        scores = logits.to(torch.float32 if biased or penalised else logits.dtype, copy=True)
        if biased and self._bias is not None:
            rows, indices = upload(biased, device).T
            scores[rows] += self._bias[indices, None]
        if penalised and self._seen is not None:
            rows, indices = upload(penalised, device).T
            seen = self._seen[indices, None].repeat(1, width, 1)
            if drafts is not None:  # each position follows one more of the drafts
                earlier = 2 * torch.ones(width, width - 1, dtype=torch.int32, device=device).tril(-1)
                seen.scatter_add_(2, drafts[rows, None].expand(-1, width, -1), earlier.expand(len(rows), -1, -1))
            scores[rows] = self._penalised(scores[rows], seen, [live[row] for row, _ in penalised])
        if early:
            scores[tuple(upload(early, device).T)] = scores.new_full((), -torch.inf)
        if masked:
            flat = scores.view(-1, scores.shape[2])
            banned = ((upload(masks, device, np.uint8)[..., None] & self._bits) == 0).flatten(1)[:, : flat.shape[1]]
            if len(masked) == len(flat):
                flat.masked_fill_(banned, -torch.inf)
            else:
                rows = upload(masked, device)
                flat[rows] = flat[rows].masked_fill_(banned, -torch.inf)
        return scores

    def count(self, live: dict[int, Request], tokens: Tensor, counts: Tensor | None) -> None:
        """Notes the first counts[row] of the chosen tokens (rows, width) for the penalties."""
        penalised = [(row, request.index) for row, request in live.items() if request.params.penalises]
        if penalised and self._seen is not None:
            rows, indices = upload(penalised, self._device).T
            places = indices[:, None] * self._shape[1] + tokens[rows].clamp(min=0)
            kept = (
                places >= 0
                if counts is None
                else torch.arange(places.shape[1], device=self._device) < counts[rows, None]
            )
            self._seen.view(-1).index_add_(0, places.flatten(), 2 * kept.flatten().int())

    def _penalised(self, scores: Tensor, seen: Tensor, requests: list[Request]) -> Tensor:
        values = [
            (r.params.repetition_penalty, r.params.frequency_penalty, r.params.presence_penalty) for r in requests
        ]
        repetition, frequency, presence = upload(values, self._device, np.float32).T[..., None, None]
        scores = torch.where(seen > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
        if any(value[1] or value[2] for value in values):
            scores = scores - frequency * (seen // 2) - presence * (seen > 1)
        return scores

    def _masks(self, live: dict[int, Request], width: int, host_drafts: HostDrafts) -> tuple[list[int], ArrayLike]:
        """Returns the flat rows that have a mask, and the masks as bits. No mask is asked for after a banned draft."""
        rows, masks = [], []
        if (prepared := self._prepare_masks(live)) is not None and width == 1:
            return prepared
        for row, request in live.items():
            if request.token_mask is None or request.ended:
                continue
            generated, length = request.generated, len(request.generated)
            try:
                for place in range(int(min(width, request.room))):
                    if (mask := request.token_mask(generated)) is not None:
                        masks.append(self._as_bits(np.asarray(mask)))
                        rows.append(row * width + place)
                    if place + 1 < width:
                        generated.append(draft := host_drafts()[row][place])
                        if draft in request.stop_token_ids or not (
                            mask is None or masks[-1][draft // 8] >> draft % 8 & 1
                        ):
                            break
            except Exception as error:
                self._on_error(request, error)
            finally:
                del generated[length:]
        return rows, masks

    def _prepare_masks(self, live: dict[int, Request]) -> tuple[list[int], ArrayLike] | None:
        """Masks that share a `prepare` function are first shown to it together, so that it can work in parallel.

        It may return their bits as one int32 table. If that covers every mask, it is returned here with its rows.
        """
        groups: dict[Callable[..., NDArray[np.int32] | None] | None, list[int]] = {}
        for row, request in live.items():
            if request.token_mask is not None:
                groups.setdefault(getattr(request.token_mask, "prepare", None), []).append(row)
        for prepare, rows in groups.items():
            try:
                table = prepare and prepare([(live[row].token_mask, live[row].generated) for row in rows])
                if table is not None and len(groups) == 1:
                    return rows, table.view(np.uint8)
            except Exception as error:
                for row in rows:
                    self._on_error(live[row], error)
        return None

    def _as_bits(self, mask: NDArray[np.generic]) -> NDArray[np.uint8]:
        if mask.dtype not in (np.bool_, np.int32, np.uint32) or mask.shape[-1:] != (mask.size,):
            raise ValueError(
                f"`token_mask` returned {mask.dtype} of shape {mask.shape}. It must return None, a bool for each "
                "token, or one row of int32 with a bit for each."
            )
        mask = np.ascontiguousarray(mask).ravel()
        given = np.packbits(mask, bitorder="little") if mask.dtype == np.bool_ else mask.view(np.uint8)  # type: ignore[arg-type]
        bits = np.zeros(ceil_div(self._shape[1], 8), dtype=np.uint8)
        bits[: len(given)] = given[: len(bits)]
        return bits
