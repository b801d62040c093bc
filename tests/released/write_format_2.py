"""Writes the archive of what format 2 added: `quantize`'s outputs and saved drafting heads. It runs on that code:

    mkdir released && git archive 23b34c8 | tar -x -C released
    PYTHONPATH=released python tests/released/write_format_2.py tests/released/format-2.tar.xz

The committed archive was written so, with transformers 5.27.1. The copies' Python files are left out.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from hub_upload.quantize import quantize
from tests.released.write_archive import anonymous, coarsen
from tests.tiny import random_ids, tiny_model

COPIES = ["nemotron-fp8", "nemotron-nvfp4", "kimi_k3-fp8", "kimi_k3-nvfp4"]
HEAD = {"num_nextn_predict_layers": 1, "mtp_loss_coef": 1.0, "moe_shared_expert_intermediate_size": 32}


@torch.no_grad()
def write_all(sources):
    load, ids, expected = AutoModelForCausalLM.from_pretrained, random_ids(1, 10), {}
    for name, model in (("nemotron", tiny_model("nemotron_h-moe", **HEAD)), ("kimi_k3", tiny_model("kimi_k3"))):
        coarsen(model.state_dict().values())
        model.save_pretrained(sources / name)
    for name in COPIES:
        source, _, form = name.partition("-")
        quantize(str(sources / source), Path("quantised", name), form)
    per_tensor = FineGrainedFP8Config(weight_block_size=None)
    load(sources / "nemotron", quantization_config=per_tensor).save_pretrained("quantised/fp8-on-load")
    expected.update({folder.name: load(folder)(ids).logits for folder in Path("quantised").iterdir()})

    load(sources / "nemotron", mtp_loss_coef=1.0).save_pretrained("heads/trained")
    (drafted := load(sources / "nemotron")).generate(ids, max_new_tokens=2, use_mtp=True)
    drafted.save_pretrained("heads/drafted")
    save_file(drafted.state_dict(), "heads/state_dict.safetensors")
    for name in ("heads/drafted", "heads/trained", "quantised/nemotron-fp8"):
        with torch.enable_grad():
            expected[f"{name}.loss"] = load(name, mtp_loss_coef=1.0).train()(ids, labels=ids).loss.detach()
    save_file(expected, "format-2.safetensors")


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:xz", preset=9) as file:
        Path(scratch, "kept").mkdir()
        os.chdir(Path(scratch, "kept"))
        write_all(Path(scratch))
        for entry in sorted(os.listdir()):
            file.add(entry, filter=lambda member: None if member.name.endswith(".py") else anonymous(member))
