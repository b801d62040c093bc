"""Checks that each published config builds a model with the published tensors' names and shapes, and no warning.

Usage: check_hub.py FOLDER, where each subfolder has a config.json and a tensors.json that maps names to shapes.
"""

import json
import re
import sys
import warnings
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from modeling.loading.names import checkpoint_shapes

SKIPPED = ("vision_tower.", "mm_projector.")


def published_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """`{0..7}` in a name stands for eight tensors. An MXFP4 weight holds two numbers a byte."""
    shapes = {}
    for name, shape in json.loads(path.read_text()).items():
        if name.startswith(SKIPPED) or name.endswith(".weight_scale"):
            continue
        if name.endswith(".weight_packed"):
            name, shape = name.removesuffix("_packed"), (shape[0], 2 * shape[1])
        span = re.search(r"\{(\d+)\.\.(\d+)\}", name)
        names = [name.replace(span[0], str(i)) for i in range(int(span[1]), int(span[2]) + 1)] if span else [name]
        shapes.update(dict.fromkeys(names, tuple(shape)))
    return shapes


def main(hub: Path) -> None:
    lists, failed = sorted(hub.glob("*/tensors.json")), 0
    if not lists:
        sys.exit(f"No subfolder of {hub} has a tensors.json.")
    for path in lists:
        published = published_shapes(path)
        head = {"mtp_loss_coef": 1.0} if any("mtp." in name for name in published) else {}  # this builds the head
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("error")
            ours = checkpoint_shapes(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path.parent, **head)))
        wrong = sorted(name for name in ours.keys() | published.keys() if ours.get(name) != published.get(name))
        print(f"{path.parent.name}: {len(published)} tensors, {len(wrong)} differ")
        for name in wrong[:5]:
            print(f"  {name}: ours {ours.get(name)}, published {published.get(name)}")
        failed += bool(wrong)
    sys.exit(f"{failed} of {len(lists)} configs differ." if failed else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
