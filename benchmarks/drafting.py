"""Speculative decoding at batch 1: `python -m benchmarks.drafting [MODEL ...]` prints each figure.

The models count upwards. The prompt, or the weights of the head, then decide which drafts are right.
"""

from collections.abc import Callable
from functools import cache, partial

from transformers import PreTrainedModel

from . import models
from .batching import Figures
from .counting import FEW, LONG, count, lightning, make_count
from .run import parser_for, record, run_waves
from .work import seconds
from .workload import LIGHTNING_SHAPE

LIGHTNING = "Nemotron-3.5-Lightning-NVFP4"  # it has the shape of Nemotron-3-Nano, and a drafting head
DENSE = ("Jamba-Reasoning-3B", "Phi-4-mini-flash", "Nemotron-H-4B", "Nemotron-Nano-9B-v2", "plamo-2-translate")
MODELS = (*DENSE, LIGHTNING, "Kimi-Linear-48B-A3B")  # the last needs an H200
_AS_LIGHTNING = "@lightning"
MANY = 221  # the length of the longer call
_CONSTANT = {"num_assistant_tokens_schedule": "constant"}
LOOKUP, HEAD = {"prompt_lookup_num_tokens": 4}, {"use_mtp": True, "num_assistant_tokens": 3}


def token_ms(model: PreTrainedModel, **options: object) -> float:
    """By the difference between two calls, so that the host's loop counts, but not the prompt."""
    few, many = (partial(count, model, new, **options) for new in (FEW, MANY))
    return 1e3 * (seconds(many, 2) - seconds(few, 2)) / (MANY - FEW)


plain_ms = cache(token_ms)


def speed(model: PreTrainedModel, **options: object) -> float:
    return plain_ms(model) / token_ms(model, **options)


def steps_a_round(model: PreTrainedModel, **options: object) -> float:
    """With no draft right, each round gives one token."""
    return 1 / speed(model, **options)


def speed_of_a_call(model: PreTrainedModel, right: bool, **options: object) -> float:
    """With the prompt and the first rounds, in which the pace has yet to learn whether drafts pay."""
    call = partial(count, model, LONG, right)
    return seconds(call, 2) / seconds(partial(call, **options), 3)


def _figure(measure: Callable[..., float], model: PreTrainedModel, warming: bool, **options: object) -> Figures:
    if not warming:
        return {"value": measure(model, **options)}
    for new in (FEW, FEW, MANY):  # the second call captures the prompt's graph
        count(model, new, **options)
    return {}


# Each figure but `step_ms` is a ratio to plain decoding.
_BY_LOOKUP = {
    "steps_a_round": partial(_figure, steps_a_round, right=False, **LOOKUP, **_CONSTANT),
    "speed_all_right": partial(_figure, speed, **LOOKUP),
    "speed_none_right": partial(_figure, speed_of_a_call, right=False, **LOOKUP),
}
_BY_HEAD = {
    "speed_with_head": partial(_figure, speed, **HEAD, **_CONSTANT),
    "speed_with_head_paced": partial(_figure, speed, **HEAD),
}
WORK = {"step_ms": partial(_figure, plain_ms), **_BY_LOOKUP, **_BY_HEAD}


def build(name: str, device: str) -> PreTrainedModel:
    if name.endswith(_AS_LIGHTNING):
        return lightning(models.config_keys(name), device)
    make_count(model := models.build(name, device))
    return model


def _job(name: str) -> str:
    if name.startswith(LIGHTNING):
        shape = name.replace(LIGHTNING, LIGHTNING_SHAPE)
        return f"drafting/{shape}{_AS_LIGHTNING}/step_ms,{','.join(_BY_HEAD)}"
    return f"drafting/{name}/step_ms,{','.join(_BY_LOOKUP)}"


def main() -> None:
    """The dense models fit an H100 together, so they warm up side by side."""
    parser = parser_for(__doc__, patience=240)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="by default all; NAME:12 keeps 12 layers")
    args = parser.parse_args()
    names = args.models or MODELS
    if unknown := [name for name in names if name.partition(":")[0] not in MODELS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(MODELS)}.")
    dense = [name for name in names if name.partition(":")[0] in DENSE]
    waves = [dense, *([name] for name in names if name not in dense)]
    record(run_waves([list(map(_job, wave)) for wave in waves if wave], None, args.patience), args)


if __name__ == "__main__":
    main()
