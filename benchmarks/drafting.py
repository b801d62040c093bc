"""Speculative decoding at batch 1: `python -m benchmarks.drafting [MODEL ...]` prints each figure.

Random weights accept no draft. So the embedding and the output head are set to make a model count upwards, which
leaves the work of every layer as it was. The prompt, or the weights of the head, then decide which drafts are right.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from modeling.loading.quantised.rounding import to_fp8, to_nvfp4

from . import models
from .batching import Figures
from .run import parser_for, record, run_waves
from .work import seconds

LIGHTNING = "Nemotron-3.5-Lightning-NVFP4"  # it has the shape of Nemotron-3-Nano, and a drafting head
DENSE = ("Jamba-Reasoning-3B", "Phi-4-mini-flash", "Nemotron-H-4B", "Nemotron-Nano-9B-v2", "plamo-2-translate")
MODELS = (*DENSE, LIGHTNING, "Kimi-Linear-48B-A3B")  # the last needs an H200
_LIGHTNING_SHAPE, _AS_LIGHTNING = "Nemotron-3-Nano-30B-A3B", "@lightning"
FIRST, FEW, MANY, LONG = 100, 21, 221, 512  # the token that the count starts from, and the lengths of calls
TOKENS_A_ROUND = 2.87  # published for Lightning with three drafts
_LOUD = 100.0  # an embedding this large drowns what the layers add to it
_CONSTANT = {"num_assistant_tokens_schedule": "constant"}
LOOKUP, HEAD = {"prompt_lookup_num_tokens": 4}, {"use_mtp": True, "num_assistant_tokens": 3}


@torch.no_grad()
def make_count(model: PreTrainedModel) -> None:
    """The model then follows token t with t + 1. It goes by the first half of each embedding alone."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    table.normal_(std=_LOUD)
    weight, half = torch.zeros_like(head.weight), table.shape[1] // 2
    weight[1 : len(table), :half] = table[:-1, :half] / _LOUD
    head.weight = nn.Parameter(weight)


@torch.no_grad()
def make_head_count(model: PreTrainedModel, ends: list[int]) -> None:
    """The head goes by the second half, which is that of another token wherever a round is to end."""
    table, joining = model.get_input_embeddings().weight, model.mtp.layers[0].eh_proj.weight
    half = table.shape[1] // 2
    table[:, half:] = table[:, :half]
    table[ends, half:] = table[0, :half].clone()
    joining.zero_()[:half, half : 2 * half].diagonal().fill_(_LOUD)


def lightning(keys: dict[str, object], device: str, ends: list[int] | None = None) -> PreTrainedModel:
    """Experts and output head in NVFP4, Mamba's projections in FP8, the rest and the drafting head in bfloat16.

    The head's draft is wrong after each of the tokens `ends`, by default so that three drafts yield TOKENS_A_ROUND.
    """
    keys = {**keys, "num_nextn_predict_layers": 1}
    config, narrow = AutoConfig.for_model(**keys), {**keys, "moe_intermediate_size": 16, "mtp_loss_coef": 1.0}
    with torch.device(device):  # the routed experts would not fit in bfloat16, so this one has next to none
        donor = AutoModelForCausalLM.from_config(AutoConfig.for_model(**narrow), dtype=torch.bfloat16)
    make_count(donor)
    make_head_count(donor, ends or [FIRST + round(TOKENS_A_ROUND * number) for number in range(1, LONG // 2)])

    def stored(module: str, weight: Tensor) -> dict[str, Tensor]:
        in_fp4, in_fp8 = "experts." in module or module == "lm_head", module.endswith((".in_proj", ".out_proj"))
        if module.startswith("mtp.") or not (in_fp4 or in_fp8):
            return {"weight": weight}
        parts = (to_nvfp4 if in_fp4 else to_fp8)(weight.float(), weight.abs().max().item()).named_tensors()
        return parts if in_fp4 else {**parts, "input_scale": torch.ones(1)}  # which declares FP8 activations

    tensors = {}
    for name, tensor in donor.state_dict().items():
        module, _, last = name.rpartition(".")
        if module.endswith(".experts"):  # all are copies of one, each in memory of its own
            sizes = [config.moe_intermediate_size if size == 16 else size for size in tensor.shape[1:]]
            parts = stored(f"{module}.0.{last}", tensor.new_empty(sizes).normal_(std=0.02))
            for expert in range(len(tensor)):
                tensors.update({f"{module}.{expert}.{last}.{part}": value.clone() for part, value in parts.items()})
        elif last == "weight":
            tensors.update({f"{module}.{part}": value for part, value in stored(module, tensor).items()})
        else:
            tensors[name] = tensor
    model = type(donor).from_pretrained(None, config=config, state_dict=tensors, dtype=donor.dtype, device_map=device)
    model.generation_config.eos_token_id = None
    return model


def count(model: PreTrainedModel, new: int, right: bool = True, **options: object) -> None:
    """The prompt holds the count to come, or with `right` false that count backwards."""
    run = torch.arange(FIRST, FIRST + LONG + 16, device=model.device)
    ids = torch.cat([run if right else run.flip(0), run[:1]])[None]
    text = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options)[0, ids.shape[1] :]
    if not torch.equal(text, run[1 : new + 1]):
        raise AssertionError(f"The model has lost count, so the rate of right drafts is unknown: {text.tolist()}")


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
        shape = name.replace(LIGHTNING, _LIGHTNING_SHAPE)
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
