"""Writes the archive that test_released.py opens. It must run on the released code, and not on today's:

    mkdir released && git archive a8d56b5 | tar -x -C released
    PYTHONPATH=released python tests/released/write_archive.py tests/released/0.1.0.tar.xz

The committed archive was written so, with transformers 5.27.1 and peft 0.22.0.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hub_upload.export import export
from tests.hub.conftest import SOURCE_CARD, TOKENIZER_WRITERS
from tests.tiny import TINY, random_ids, tiny_model

TEXT = "aab 日本語の中文 camelCase'S 0123"
EXPORTS = {"jamba": 320, "plamo2": 768, "kimi_k3": 2048}  # with room for each tokenizer's ids
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
# Each adapter's checkpoint, whether its experts were stacked, and what it adapts.
ADAPTERS = {
    "jamba-stacked": ("jamba", True, {"target_modules": ["q_proj", "in_proj"], "target_parameters": STACKED}),
    "jamba-separate": ("jamba", False, {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "kimi-stacked": ("kimi_linear", True, {"target_modules": ["q_proj", "kv_b_proj"], "target_parameters": STACKED}),
    "kimi-separate": ("kimi_linear", False, {"target_modules": ["o_proj", "w1", "w2", "w3"]}),
    "nemotron-separate": ("nemotron_h-moe", False, {"target_modules": ["in_proj", "up_proj", "down_proj"]}),
}


def coarsen(tensors):
    """Weights with few distinct values compress well."""
    for tensor in tensors:
        if tensor.ndim > 1:
            step = 2 ** tensor.std().log2().round()
            tensor.div_(step).round_().mul_(step).add_(0.0)  # the sum turns -0.0 into 0.0


@torch.no_grad()
def write_all():
    ids = random_ids(1, 10)
    expected = {"ids": ids}
    for name in TINY:
        model, folder = tiny_model(name, vocab_size=EXPORTS.get(name, 96)), Path("checkpoints", name)
        coarsen(model.state_dict().values())
        model.save_pretrained(folder)
        expected[name] = model(ids).logits[..., :96].clone()
        if name in EXPORTS:
            TOKENIZER_WRITERS[name](folder)
            (folder / "README.md").write_text(SOURCE_CARD)
            export(str(folder), Path("exports", name))
            expected[f"{name}.text"] = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(TEXT))
    export("checkpoints/jamba", Path("exports/jamba-thin"), code_repo="org/code")
    for name, (base, stacked, targets) in ADAPTERS.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(f"checkpoints/{base}", stack_experts=stacked)
        model = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **targets)).eval()
        coarsen(weight for key, weight in model.named_parameters() if "lora_" in key)
        model.save_pretrained(f"adapters/{name}")
        expected[name] = model(ids).logits[..., :96].clone()
    save_file(expected, "expected.safetensors")


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:xz", preset=9) as file:
        os.chdir(scratch)
        write_all()
        for entry in sorted(os.listdir()):
            file.add(entry, filter=anonymous)
