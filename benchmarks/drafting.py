"""Speculative decoding at batch 1: `python -m benchmarks.drafting [MODEL ...]` prints a JSON line for each figure.

Random weights accept no draft. So the embedding and the output head are set to make a model count upwards, which
leaves the work of every layer as it was. The prompt, or the weights of the head, then decide which drafts are right.
"""

import json
import subprocess
import sys
import traceback
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from modeling.loading.quant_rounding import to_fp8, to_nvfp4

from .models import build, config_keys
from .work import seconds

LIGHTNING = "Nemotron-3.5-Lightning-NVFP4"  # it has the shape of Nemotron-3-Nano, and a drafting head
DENSE = ("Jamba-Reasoning-3B", "Phi-4-mini-flash", "Nemotron-H-4B", "Nemotron-Nano-9B-v2", "plamo-2-translate")
MODELS = (*DENSE, "Kimi-Linear-48B-A3B", LIGHTNING)
FIRST, FEW, MANY, LONG = 100, 21, 221, 512  # the token that the count starts from, and the lengths of calls
TOKENS_A_ROUND, PATIENCE = 2.87, 240  # published for Lightning with three drafts; seconds for one model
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
def make_head_count(model: PreTrainedModel) -> None:
    """The head goes by the second half, which is that of another token wherever a round is to end."""
    table, joining = model.get_input_embeddings().weight, model.mtp.layers[0].eh_proj.weight
    half = table.shape[1] // 2
    table[:, half:] = table[:, :half]
    ends = [FIRST + round(TOKENS_A_ROUND * number) for number in range(1, LONG // 2)]
    table[ends, half:] = table[0, :half].clone()
    joining.zero_()[:half, half : 2 * half].diagonal().fill_(_LOUD)


def lightning(keys: dict[str, object], device: str) -> PreTrainedModel:
    """Experts and output head in NVFP4, Mamba's projections in FP8, the rest and the drafting head in bfloat16."""
    keys = {**keys, "num_nextn_predict_layers": 1}
    config, narrow = AutoConfig.for_model(**keys), {**keys, "moe_intermediate_size": 16, "mtp_loss_coef": 1.0}
    with torch.device(device):  # the routed experts would not fit in bfloat16, so this one has next to none
        donor = AutoModelForCausalLM.from_config(AutoConfig.for_model(**narrow), dtype=torch.bfloat16)
    make_count(donor)
    make_head_count(donor)

    def stored(module: str, weight: Tensor) -> dict[str, Tensor]:
        in_fp4, in_fp8 = "experts." in module or module == "lm_head", module.endswith((".in_proj", ".out_proj"))
        if module.startswith("mtp.") or not (in_fp4 or in_fp8):
            return {"weight": weight}
        return (to_nvfp4 if in_fp4 else to_fp8)(weight.float(), weight.abs().max().item()).named_tensors()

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
    for warm_up in (few, few, many):
        warm_up()
    return 1e3 * (seconds(many, 2) - seconds(few, 2)) / (MANY - FEW)


def works(name: str, model: PreTrainedModel) -> dict[str, Callable[[], float]]:
    """Each figure but the first is a ratio to plain decoding."""
    plain = cache(partial(token_ms, model))

    def none_right() -> float:
        calls = [partial(count, model, LONG, right=False, **options) for options in ({}, LOOKUP)]
        return seconds(calls[0], 2) / seconds(calls[1], 3)

    if name == LIGHTNING:
        return {
            "step_ms": plain,
            "speed_with_head": lambda: plain() / token_ms(model, **HEAD, **_CONSTANT),
            "speed_with_head_paced": lambda: plain() / token_ms(model, **HEAD),
        }
    return {
        "step_ms": plain,
        "steps_a_round": lambda: token_ms(model, right=False, **LOOKUP, **_CONSTANT) / plain(),
        "speed_all_right": lambda: plain() / token_ms(model, **LOOKUP),
        "speed_none_right": none_right,
    }


def measure(name: str) -> None:
    import modeling  # noqa: F401

    if name == LIGHTNING:
        model = lightning(config_keys("Nemotron-3-Nano-30B-A3B"), "cuda")
    else:
        make_count(model := build(name, "cuda"))
    for work, figure in works(name, model).items():
        try:
            result: dict[str, object] = {"value": round(figure(), 3)}
        except Exception as error:  # one failure must not cost the other figures
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {str(error)[:200]}"}
        print(json.dumps({"model": name, "work": work, **result, "card": torch.cuda.get_device_name()}), flush=True)


def main(names: list[str]) -> None:
    """Each model has a process of its own, since a fault on the GPU ends all work in one."""
    if unknown := [name for name in names if name.partition(":")[0] not in MODELS]:
        raise SystemExit(f"{unknown[0]!r} is not one of {', '.join(MODELS)}.")
    for name in names or MODELS:
        command = [sys.executable, "-c", f"from {__package__}.drafting import measure; measure({name!r})"]
        try:
            subprocess.run(command, check=True, timeout=PATIENCE)
        except subprocess.SubprocessError as error:
            print(json.dumps({"model": name, "work": "job", "error": type(error).__name__}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
