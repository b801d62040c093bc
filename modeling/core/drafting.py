"""From generate()'s settings to a way of drafting."""

from numbers import Integral

from transformers import GenerationConfig, PreTrainedModel

from ..layers.layer import Layer
from ..ops.backends import say_once
from ..runtime.drafting.drafters import LONGEST_MATCH, DraftModel
from ..runtime.drafting.head import HeadSource
from ..runtime.drafting.method import Method, Source
from ..runtime.drafting.policy import MAX_DRAFTS

DRAFT_SETTINGS = ("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold")
_SCHEDULES = (None, "constant", "heuristic", "heuristic_transient")
_ONLY_IN_TRANSFORMERS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type")
_MATCH = 4  # tokens that prompt lookup compares by default


def drafting_method(
    model: PreTrainedModel, config: GenerationConfig, assistant: PreTrainedModel | None
) -> Method | None:
    """None where only transformers' own loop knows the drafter. The call's settings come before the assistant's."""
    asked = {"prompt_lookup_num_tokens": config.prompt_lookup_num_tokens, "use_mtp": config.use_mtp or None}
    names = [name for name, value in {**asked, "assistant_model": assistant}.items() if value is not None]
    blockwise = hasattr(assistant, "drafting_for")  # an export's model takes the package's block drafter too
    foreign = [name for name in _ONLY_IN_TRANSFORMERS if getattr(config, name, None) is not None]
    if blockwise and getattr(config, "speculation_type", None) == "dflash":
        foreign.remove("speculation_type")
    if foreign:
        if config.use_mtp or blockwise:
            ours = "use_mtp=True" if config.use_mtp else "A block drafter"
            raise ValueError(f"{ours} does not go together with `{foreign[0]}`. Leave one of them out.")
        return None
    if len(names) > 1:
        say_once(f"only one drafter can run, so `{names[0]}` is used and `{'` and `'.join(names[1:])}` not.")
    configs = [config, getattr(assistant, "generation_config", None) if names[0] == "assistant_model" else None]
    most, schedule, threshold = (
        next((value for source in configs if (value := getattr(source, name, None)) is not None), None)
        for name in DRAFT_SETTINGS
    )
    if schedule not in _SCHEDULES:
        raise ValueError(f"`num_assistant_tokens_schedule` is {schedule!r}. It must be one of {_SCHEDULES}.")
    source: Source | int
    if names[0] == "prompt_lookup_num_tokens":
        source = _count("max_matching_ngram_size", config.max_matching_ngram_size or _MATCH, LONGEST_MATCH)
        most = _count(names[0], config.prompt_lookup_num_tokens, MAX_DRAFTS)
    elif config.use_mtp or assistant is None:
        source, most = HeadSource(model.drafting_head(), model), _most(most, MAX_DRAFTS)
    elif blockwise:
        source, most = assistant.drafting_for(model), _most(most, assistant.config.most_drafts)
    else:
        most = _most(most, MAX_DRAFTS)
        if not _can_assist(assistant, model):
            return None
        source = DraftModel(assistant.get_decoder(), assistant)
    if threshold:
        say_once("`assistant_confidence_threshold` has no effect: the number of drafts follows their acceptance.")
    return Method(source, most, schedule == "constant")


def batching_method(
    model: PreTrainedModel, config: GenerationConfig, assistant: PreTrainedModel | None
) -> Method | None:
    """For continuous batching, which has no other loop to fall back to. None if no drafts are asked for."""
    drafters = (assistant, config.prompt_lookup_num_tokens, config.assistant_early_exit, config.use_mtp or None)
    if all(drafter is None for drafter in drafters):
        return None
    method = drafting_method(model, config, assistant)
    if method is None:
        raise ValueError(
            "Continuous batching drafts by prompt lookup, use_mtp, or an assistant_model that is a BlockDrafter or a "
            f"hybridlm model with the same vocabulary, and without {', '.join(_ONLY_IN_TRANSFORMERS)}. For the others, "
            "call generate()."
        )
    return method


def _most(asked: object, limit: int) -> int:
    return limit if asked is None else _count("num_assistant_tokens", asked, limit)


def _count(name: str, value: object, limit: int) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"`{name}` is {value!r}. It must be a whole number above 0.")
    if int(value) > limit:
        say_once(f"`{name}` is {value}, but drafting goes up to {limit}.")
    return min(int(value), limit)


def _can_assist(assistant: PreTrainedModel, model: PreTrainedModel) -> bool:
    """An export has its own copy of these classes, which this copy's runner does not know."""
    blocks = getattr(assistant.get_decoder(), "blocks", None) if hasattr(assistant, "drafting_head") else None
    return (
        blocks is not None and isinstance(blocks[0], Layer) and assistant.config.vocab_size == model.config.vocab_size
    )
