"""Prepares the folder of a quantised model for a `vllm` job, which runs this module as a command.

Importing `modeling` in that job's own process would hand vLLM our config classes in place of the ones it knows.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from hub_upload.checkpoint import CONFIG, Settings
from hub_upload.quantize import FORMATS, declare, quantize
from modeling.layers.experts import Experts

from .models import build, outline
from .quantised import int4_group, left_out, projections
from .vllm_peer import DRAFTER, EXPECTED, LONGEST, LONGEST_CONVERSATION, dummy_config
from .work import random_ids
from .workload import dspark_keys

COMPARED_TOKENS = 512


def _in_compressed_tensors(model: PreTrainedModel) -> Settings:
    """INT4 in the groups that `quantise` takes, except that vLLM needs one size for all of the routed experts."""
    sizes = {"Linear": 128}
    for path in projections(model, "int4"):
        if (size := int4_group(model.get_submodule(path).in_features)) < sizes["Linear"]:
            target = r"re:.*\.experts\." if ".experts." in path else rf"re:.*\.{'[.]'.join(path.split('.')[-2:])}$"
            sizes[target] = min(size, sizes.get(target, size))
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group"}
    groups = {
        f"group_{number}": {"targets": [target], "weights": {**weights, "group_size": size}}
        for number, (target, size) in enumerate(sizes.items())
    }
    layout = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return {**layout, "config_groups": groups, "ignore": left_out(model, "int4")}


def _in_mixed_precision(nvfp4: list[str], fp8: list[str]) -> Settings:
    """ModelOpt's settings for modules under vLLM's names. NVFP4 leaves the activations wide."""
    layers = {path: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for path in nvfp4}
    layers |= {path: {"quant_algo": "FP8"} for path in fp8}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _as_lightning(model: PreTrainedModel) -> Settings:
    """vLLM gives a layer's routed experts the format of the first."""
    paths = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    return _in_mixed_precision(
        [path for path in paths if re.search(r"\.experts\.0\.|\.shared_experts\.|^lm_head$", path)],
        [path for path in paths if path.endswith((".in_proj", ".out_proj"))],
    )


def _dspark(target: PreTrainedConfig) -> Settings:
    """vLLM numbers its layers on from the target's, and has no quantised Markov head."""
    first = target.num_hidden_layers
    keys = dspark_keys(target.hidden_size, target.vocab_size, first)
    mlps = [f"model.layers.{first + layer}.mlp" for layer in range(keys["num_hidden_layers"])]
    nested = ("target_layer_ids", "mask_token_id", "causal", "use_swa", "swa_window_size", "attention_sink_bias")
    return {
        **keys,
        "max_position_embeddings": LONGEST_CONVERSATION,
        "model_type": "qwen3",
        "dflash_config": {key: keys[key] for key in nested},
        "dspark_bonus_anchor": not keys["sample_from_anchor"],
        "quantization_config": _in_mixed_precision(
            ["model.fc", *(f"{mlp}.{part}_proj" for mlp in mlps for part in ("gate", "up", "down"))], []
        ),
    }


def write_config(name: str, folder: Path) -> None:
    """For dummy weights. It leaves out the projections that our side of the comparison leaves out."""
    format, model, settings = name.partition("@")[2], outline(name), dummy_config(name)
    if format == "int4":
        settings["quantization_config"] = _in_compressed_tensors(model)
    elif format == "lightning":
        settings["quantization_config"] = _as_lightning(model)
        (folder / DRAFTER).mkdir()
        (folder / DRAFTER / CONFIG).write_text(json.dumps(_dspark(model.config)))
    (folder / CONFIG).write_text(json.dumps(settings))
    if format in FORMATS:
        declare(folder, FORMATS[format], left_out(model, format), model)


def _log_probabilities(model: PreTrainedModel, ids: torch.Tensor) -> list[float]:
    logits = model(ids, use_cache=False).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


@torch.no_grad()
def write_checkpoint(name: str, folder: Path, device: str) -> None:
    """Runs `hybridlm quantize` on random weights, and adds our log-probabilities of one prompt before and after."""
    shape, _, format = name.partition("@")
    model = build(shape, device)
    model.config.max_position_embeddings = LONGEST
    for module in model.modules():
        if isinstance(module, nn.Linear | Experts):
            for weight in module.parameters():  # each keeps its input's size, so that every layer moves the logits
                weight.normal_(std=weight.shape[-1] ** -0.5)
    ids = random_ids(model, 1, COMPARED_TOKENS)
    expected = {"prompt": ids[0].tolist(), "source": _log_probabilities(model, ids)}
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        quantize(source, folder, format)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    (folder / EXPECTED).write_text(json.dumps({**expected, "quantised": _log_probabilities(model, ids)}))


def main(name: str, folder: str, device: str | None = None) -> None:
    """Given a device, it writes weights too."""
    if device:
        write_checkpoint(name, Path(folder), device)
    else:
        write_config(name, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
