"""What rounding activations to 8 bits costs on a CPU: `python -m benchmarks.rounding`.

Random weights would hide it, so a small Nemotron-H is first trained on the bytes of Python's standard library.
"""

import copy
import os
import sysconfig
from pathlib import Path
from unittest import mock

import gguf
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from modeling.layers.quantised import QuantisedLinear
from modeling.ops.linear import cpu
from modeling.ops.linear.formats import GGUF_FORMATS

from .quantised import projections, quantise
from .trained import trained

SHAPE = {
    "hybrid_override_pattern": "M-M*-", "hidden_size": 128, "intermediate_size": 512, "mamba_num_heads": 8,
    "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 32,
}  # fmt: skip
STEPS, ROWS, LENGTH, HELD_OUT = 600, 16, 128, 256


def samples() -> Tensor:
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    rows = torch.tensor(list(text[: len(text) // LENGTH * LENGTH])).view(-1, LENGTH)
    return rows[torch.randperm(len(rows))]


def packed(model: PreTrainedModel, form: str) -> PreTrainedModel:
    if form not in GGUF_FORMATS:
        return quantise(model, form)
    for path in projections(model, "nvfp4"):
        linear = model.get_submodule(path)
        codes = gguf.quantize(linear.weight.detach().numpy(), gguf.GGMLQuantizationType[form])
        model.set_submodule(path, QuantisedLinear(linear, GGUF_FORMATS[form], {"weight": torch.from_numpy(codes)}))
    return model


@torch.no_grad()
def log_probabilities(model: PreTrainedModel, rows: Tensor, backend: str) -> Tensor:
    """All inputs are rounded, since those of this model are so narrow that most would be spared."""
    with mock.patch.dict(os.environ, HYBRIDLM_BACKEND=backend), mock.patch.object(cpu, "WIDEST_UNROUNDED", 0):
        return model(rows, use_cache=False).logits[:, :-1].flatten(0, 1).float().log_softmax(-1)


def main() -> None:
    torch.manual_seed(0)
    held_out, rest = samples().tensor_split([HELD_OUT])
    model, targets = trained(SHAPE, rest[: STEPS * ROWS].split(ROWS), 4e-3), held_out[:, 1:].flatten()
    exact = log_probabilities(model, held_out, "torch")
    print(f"float32 weights: loss {F.nll_loss(exact, targets):.4f}")
    for form in ("Q8_0", "Q4_0", "nvfp4"):
        small = packed(copy.deepcopy(model), form).bfloat16()
        for name, backend in (("bfloat16", "torch"), ("8 bits", "numba")):
            got = log_probabilities(small, held_out, backend)
            divergence = F.kl_div(got, exact, reduction="batchmean", log_target=True)
            print(f"{form}, activations in {name}: loss {F.nll_loss(got, targets):.4f}, divergence {divergence:.5f}")


if __name__ == "__main__":
    main()
