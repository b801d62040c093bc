"""Checks and times decoding at Puzzle's and Bolt's shapes: `python -m benchmarks.variants [MODEL ...]`.

Prints a line of JSON for each model. Fails if a model decodes without CUDA graphs, or if its logits lie further from
float32's than bfloat16 explains. A model needs room in float32: about 40 GiB for 12 layers.
"""

import argparse
import gc
import json
import os
import sys
from unittest import mock

import torch
from torch import Tensor
from transformers import PreTrainedModel

from modeling.runtime.resolved import resolve_model

from .models import SHAPES, active_bytes, build, config_keys
from .work import copy_bandwidth, decode, random_ids
from .workload import PROMPT

MODELS = ("Nemotron-3.5-Bolt-74B-A9B:12", "Nemotron-3-Puzzle-75B-A9B:12")
STEPS = 64
MARGIN = 1.5  # our error may be this many times that of the torch back end


def _logits_in_torch(model: PreTrainedModel, ids: Tensor) -> Tensor:
    with mock.patch.dict(os.environ, HYBRIDLM_BACKEND="torch"):
        return model(ids, use_cache=False, logits_to_keep=STEPS).logits[0].float()


def _error(got: Tensor, exact: Tensor) -> float:
    """The median over the steps, because rounding makes a few tokens choose other experts on every back end."""
    return float(((got - exact).norm(dim=-1) / exact.norm(dim=-1)).median())


@torch.no_grad()
def agreement(model: PreTrainedModel) -> dict[str, float]:
    """Compares the logits of generate()'s steps with those of one pass in torch. It leaves the model in float32."""
    options = {"max_new_tokens": STEPS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options["suppress_tokens"] = [*model.config.placeholders()] or None  # the pass would refuse them
    output = model.generate(random_ids(model, 1, PROMPT), **options)
    ours, ids = torch.cat(output.logits).float(), output.sequences[:, :-1]
    rounded = _logits_in_torch(model, ids)
    exact = _logits_in_torch(model.float(), ids)
    return {"error": _error(ours, exact), "torch_error": _error(rounded, exact), "from_torch": _error(ours, rounded)}


def measure(name: str, device: str) -> dict[str, object]:
    model = build(name, device)
    decode(model, warming=True)
    figures, bandwidth = decode(model, warming=False), copy_bandwidth()
    read, resolved = active_bytes(model, config_keys(name)) + figures["cache_bytes"], resolve_model(model.base_model)
    path = {"graphs": len(resolved.graphs.kept), "fallback_reason": resolved.fallback_reason}
    del resolved  # it holds the bfloat16 weights
    share = read / (figures["step_ms"] / 1e3) / bandwidth
    about = {"model": name, "card": torch.cuda.get_device_name(), "bandwidth": bandwidth}
    return {**about, **figures, "read_bytes": read, "share": share, **path, **agreement(model)}


def faults(row: dict[str, object]) -> list[str]:
    checks = {
        "decodes without CUDA graphs": row["graphs"],
        f"decodes without the in-place kernels: {row['fallback_reason']}": row["fallback_reason"] is None,
        "differs from the torch back end by more than rounding": row["error"] <= MARGIN * row["torch_error"],
    }
    return [f"{row['model']} {fault}." for fault, passed in checks.items() if not passed]


def main(device: str = "cuda") -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help=f"by default {' and '.join(MODELS)}")
    names, found = parser.parse_args().models, []
    for name in names:
        if name.partition(":")[0] not in SHAPES:
            parser.error(f"{name!r} is not one of {', '.join(SHAPES)}")
    for name in names:
        print(json.dumps(row := measure(name, device)), flush=True)
        found += faults(row)
        gc.collect()
        torch.cuda.empty_cache()
    if found:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
