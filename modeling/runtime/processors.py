"""Turns transformers' lists of processors and criteria into the sampler's own settings, as far as that is exact."""

import math
from dataclasses import replace

from torch import Tensor
from transformers import generation as stock
from transformers.generation import LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from .request import SamplingParams

_WARPERS = {
    stock.MinPLogitsWarper: "min_p",
    stock.TopPLogitsWarper: "top_p",
    stock.TopKLogitsWarper: "top_k",
    stock.TemperatureLogitsWarper: "temperature",
}


def absorb_last(processors: LogitsProcessorList, params: SamplingParams) -> tuple[LogitsProcessorList, SamplingParams]:
    """Takes the temperature and the cuts off the end of the list, if `params` draws. Returns what is left of both."""
    rest = LogitsProcessorList(processors)
    for kind, name in _WARPERS.items() if params.temperature else ():
        if rest and type(last := rest[-1]) is kind:
            if getattr(last, "min_tokens_to_keep", 1) == 1 and getattr(last, "filter_value", -math.inf) == -math.inf:
                params = replace(params, **{name: getattr(rest.pop(), name)})
    return rest, params


def absorb_first(
    processors: LogitsProcessorList, params: SamplingParams, prompt_length: int, vocabulary: int
) -> tuple[LogitsProcessorList, SamplingParams]:
    """Takes biases, bans, the repetition penalty and least lengths off the start, for texts without padding."""
    rest = LogitsProcessorList(processors)
    while rest and (changes := _as_params(rest[0], params, prompt_length, vocabulary)) is not None:
        params = replace(params, **changes)  # type: ignore[arg-type]
        del rest[0]
    return rest, params


def _as_params(
    processor: object, params: SamplingParams, prompt_length: int, vocabulary: int
) -> dict[str, object] | None:
    kind, own, bias = type(processor), getattr(processor, "__dict__", {}), dict(params.logit_bias)
    if kind is stock.SuppressTokensLogitsProcessor:
        banned = [token for token in own["suppress_tokens"].tolist() if 0 <= token < vocabulary]
        return {"logit_bias": bias | dict.fromkeys(banned, -math.inf)}
    if kind in (stock.SequenceBiasLogitsProcessor, stock.NoBadWordsLogitsProcessor):
        for (token, *more), value in own["sequence_bias"].items():
            if more or token >= vocabulary or (params.repetition_penalty != 1 and value > -math.inf):
                return None
            bias[token] = bias.get(token, 0.0) + value
        return {"logit_bias": bias}
    if kind is stock.RepetitionPenaltyLogitsProcessor:
        plain = params.repetition_penalty == 1 and own.get("prompt_ignore_length") is None
        return {"repetition_penalty": own["penalty"]} if plain else None
    if kind in (stock.MinLengthLogitsProcessor, stock.MinNewTokensLengthLogitsProcessor):
        length = own["min_length"] if "min_length" in own else own["prompt_length_to_skip"] + own["min_new_tokens"]
        ends = frozenset(token for token in _ids(own["eos_token_id"]) if 0 <= token < vocabulary)
        if not params.min_tokens or ends == params.banned_early:
            return {"min_tokens": max(params.min_tokens, length - prompt_length), "banned_early": ends}
    return None


def split_criteria(criteria: StoppingCriteriaList) -> tuple[float, frozenset[int], list[StoppingCriteria]]:
    """Returns the greatest length of a text, the stop tokens, and the other criteria."""
    if type(criteria) is not StoppingCriteriaList:
        return criteria.max_length or math.inf, frozenset(), [criteria]
    length = min((one.max_length for one in criteria if type(one) is stock.MaxLengthCriteria), default=math.inf)
    ends = frozenset(
        token for one in criteria if type(one) is stock.EosTokenCriteria for token in _ids(one.eos_token_id)
    )
    return length, ends, [one for one in criteria if type(one) not in (stock.MaxLengthCriteria, stock.EosTokenCriteria)]


def _ids(tokens: Tensor) -> list[int]:
    return tokens.flatten().tolist()
