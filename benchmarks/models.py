"""Builds our model, or transformers' own, at a published shape."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

SHAPES: dict[str, dict[str, object]] = json.loads(Path(__file__).with_name("shapes.json").read_text())
NATIVE = ("jamba", "nemotron_h", "kimi_linear")  # the model types that transformers has a class for


def config_keys(name: str) -> dict[str, object]:
    """`name` is a key of SHAPES; `name:12` keeps its first 12 layers, and `build` reads what follows an `@`."""
    name, _, cut = name.partition("@")[0].partition(":")
    keys = json.loads(json.dumps(SHAPES[name]))
    if cut:
        layers = keys["num_hidden_layers"] = int(cut)
        for key in keys.keys() & {"hybrid_override_pattern", "block_configs"}:
            keys[key] = keys[key][:layers]
        for key in ("kda_layers", "full_attn_layers") if "linear_attn_config" in keys else ():
            keys["linear_attn_config"][key] = [layer for layer in keys["linear_attn_config"][key] if layer <= layers]
    return keys


def _exported_config(keys: dict[str, object], scratch: Path) -> PreTrainedConfig:
    (scratch / "config.json").write_text(json.dumps(keys))
    command = [sys.executable, "-m", "hub_upload", "export", "--code-only", scratch, scratch.with_name("repo")]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return AutoConfig.from_pretrained(scratch.with_name("repo"), trust_remote_code=True)


def build(name: str, device: str, home: str = "modeling", **options: object) -> PreTrainedModel:
    """In bfloat16, never stopping at an end token.

    `home` is where the class comes from: `modeling`, `transformers`, or `transformers_modules` for an export. Once
    a process has imported `modeling`, it gets no other. `name@nvfp4` is quantised, `name@lora` has an adapter, and
    `name@nvfp4@lora` both.
    """
    if home == "modeling":
        import modeling  # noqa: F401
    torch.manual_seed(0)
    changes = name.split("@")[1:]
    late = bool(changes) and changes[0] not in ("lora", "nf4")  # each weight is made just before it is quantised
    with tempfile.TemporaryDirectory() as scratch, torch.device("meta" if late else device):
        if home == "transformers_modules":
            source = Path(tempfile.mkdtemp(dir=scratch))
            config, options["trust_remote_code"] = _exported_config(config_keys(name), source), True
        else:
            config = AutoConfig.for_model(**config_keys(name))
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
    assert type(model).__module__.startswith(f"{home}."), type(model)
    model.generation_config.eos_token_id = None
    for change in changes:
        from .quantised import adapt, quantise

        model = adapt(model) if change == "lora" else quantise(model, change, device if late else None)
    return model.eval()


def outline(name: str) -> PreTrainedModel:
    """The model on the meta device, with separate experts as in a checkpoint."""
    from modeling.loading.quantised.modules import unstack_experts

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_keys(name)), dtype=torch.bfloat16)
    unstack_experts(model)
    return model


def weight_bytes(model: PreTrainedModel) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def _chosen_share(keys: dict[str, object], name: str) -> float:
    """The share of its experts that a token chooses, in the layer that holds the weight `name`."""
    if "block_configs" in keys:
        keys = keys | keys["block_configs"][int(name.partition(".layers.")[2].partition(".")[0])]
    top_k = keys.get("num_experts_per_tok") or keys["num_experts_per_token"]
    return top_k / (keys.get("n_routed_experts") or keys["num_experts"])


def active_bytes(model: PreTrainedModel, keys: dict[str, object]) -> int:
    """The weights that one token's step reads: no embedding table unless it is the head, and the chosen experts."""
    total = sum(
        math.ceil(weight.nbytes * (_chosen_share(keys, name) if ".experts." in name else 1))
        for name, weight in model.named_parameters()
    )
    table = model.get_input_embeddings().weight
    return total if table is model.get_output_embeddings().weight else total - table.nbytes
