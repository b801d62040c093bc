"""Models that count upwards, so that a benchmark decides which drafts are right.

Random weights accept no draft. So the embedding and the output head are given values that leave the work of every
layer as it was.
"""

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from modeling.loading.quantised.rounding import to_fp8, to_nvfp4

FIRST = 100  # the token that the count starts from
FEW, LONG = 21, 512  # the lengths of the shortest and of the longest call
TOKENS_A_ROUND = 2.87  # published for Lightning with three drafts
_LOUD = 100.0  # an embedding this large drowns what the layers add to it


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
