"""transformers' beam search, with the beams kept on the host. On the device they cost a hundred tiny kernels a step."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerateBeamDecoderOnlyOutput

from ..ops.transfer import upload
from .fixed_batch import LentCache
from .processors import split_criteria

_OUT = np.float32(-1e9)  # added to the score of a beam that must not be chosen


def _highest(scores: NDArray[np.float32], count: int) -> NDArray[np.int64]:
    return (-scores).argsort(axis=1, kind="stable")[:, :count]


class Beams(NamedTuple):
    """Each is (prompts, beams, ...). origins: the row from which each new token came, and -1 after the last."""

    tokens: NDArray[np.int64]
    origins: NDArray[np.int32]
    scores: NDArray[np.float32]
    ended: NDArray[np.bool_]

    def take(self, places: NDArray[np.int64]) -> "Beams":
        prompts = np.arange(len(places))[:, None]
        return Beams(*(part[prompts, places] for part in self))

    def beside(self, others: "Beams") -> "Beams":
        return Beams(*(np.concatenate(parts, axis=1) for parts in zip(self, others)))  # type: ignore[arg-type]

    def best(self, count: int) -> "Beams":
        return self.take(_highest(self.scores, count))

    def barred(self, where: NDArray[np.bool_]) -> "Beams":
        return self._replace(scores=self.scores + _OUT * where.astype(np.float32))


def beam_search(
    cache: LentCache,
    ids: Tensor,
    logits: Tensor,
    processors: LogitsProcessorList,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    ends: list[int],
    pad: int | None,
) -> GenerateBeamDecoderOnlyOutput:
    """`ids` has each prompt once for every beam, and `logits` follow it. The criteria are given ids on the host."""
    ahead = cache.private and logits.is_cuda  # a step starts before the host knows that the search goes on
    width, start, device = config.num_beams, ids.shape[1], ids.device
    shape, candidates = (len(ids) // width, width), max(2, 1 + len(ends)) * width
    running = Beams(
        np.full((*shape, config.max_length), (pad or ends[0]) if ends else -1, dtype=np.int64),
        np.full((*shape, config.max_length - start), -1, dtype=np.int32),
        np.zeros(shape, dtype=np.float32),
        np.zeros(shape, dtype=bool),
    )
    running.tokens[:, :, :start] = ids.view(*shape, start).cpu().numpy()
    finished, running = running.barred(np.ones(shape, dtype=bool)), running.barred(np.arange(width) > 0)
    improvable, prompts = np.ones((shape[0], 1), dtype=bool), np.arange(shape[0])[:, None]
    longest, stops, rest = split_criteria(criteria)
    stop_tokens, others = np.array(list(stops)), StoppingCriteriaList(rest)
    out = GenerateBeamDecoderOnlyOutput(
        sequences=ids, scores=() if config.output_scores else None, logits=() if config.output_logits else None
    )
    for new, length in enumerate(range(start + 1, config.max_length + 1), 1):
        scores = logits.to(device).log_softmax(dim=-1, dtype=torch.float32)
        if processors:
            scores = processors(upload(running.tokens[:, :, : length - 1].reshape(len(ids), -1), device), scores)
        if config.return_dict_in_generate and config.output_scores:
            out.scores += (scores,)
        if config.return_dict_in_generate and config.output_logits:
            out.logits += (logits.to(device, torch.float32, copy=True),)
        totals = scores + upload(running.scores.reshape(-1, 1), device, np.float32)
        highest, where = totals.view(shape[0], -1).topk(candidates)
        places = where.to("cpu", non_blocking=where.is_cuda)  # the next copy waits for this one too
        best = highest.cpu().numpy()

        parents, tokens = np.divmod(places.numpy(), scores.shape[-1])
        ended = (tokens[..., None] == stop_tokens).any(axis=2) | (length >= longest)
        if others:
            texts = np.concatenate([running.tokens[prompts, parents, : length - 1], tokens[..., None]], axis=2)
            ended |= others(torch.from_numpy(texts.reshape(-1, length)), out.scores).numpy().reshape(best.shape)
        going = _highest(best + _OUT * ended, width)
        origins = width * prompts + parents
        cache.rows.select(origins[prompts, going].ravel().tolist())
        if ahead and not ended.all():  # the GPU has been idle since the readback, so all else comes after this
            logits = cache.decode(upload(tokens[prompts, going].ravel(), device))

        longer = running.take(parents)._replace(scores=best, ended=ended)
        longer.tokens[:, :, length - 1], longer.origins[:, :, new - 1] = tokens, origins
        running = longer.barred(ended).take(going)
        closed = ~improvable | (finished.ended.all(axis=1, keepdims=True) & (config.early_stopping is True))
        done = longer._replace(
            scores=best / np.float32(new**config.length_penalty), ended=longer.ended & (np.arange(candidates) < width)
        )
        done = done.barred(closed).barred(~done.ended)
        finished = finished.beside(done).best(width)

        hoped = config.max_length - start if config.early_stopping == "never" and config.length_penalty > 0 else new
        worst = np.where(finished.ended, finished.scores.min(axis=1, keepdims=True), _OUT)
        improvable &= (running.scores[:, :1] / np.float32(hoped**config.length_penalty) > worst).any(1, keepdims=True)
        if longer.ended.all() or not improvable.any() or (config.early_stopping is True and finished.ended.all()):
            break
        if not ahead:
            logits = cache.decode(upload(running.tokens[:, :, length - 1].ravel(), device))

    chosen, lineage, final, _ = (torch.from_numpy(part[:, : config.num_return_sequences]) for part in finished)
    new = int((lineage >= 0).sum(dim=-1).max())
    out.sequences = chosen.flatten(0, 1)[:, : start + new].to(device)
    out.beam_indices = lineage.flatten(0, 1)[:, :new].to(device)
    if config.output_scores:
        out.sequences_scores = final.flatten().to(device)
    return GenerateBeamDecoderOnlyOutput(**vars(out))  # puts the keys in their order
