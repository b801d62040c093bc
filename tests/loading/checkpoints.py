"""Writes tiny checkpoints in the publishers' quantised layouts, with the plain model that each stands for."""

import importlib
import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from modeling.layers.quantised import QuantisedLinear
from modeling.layers.quantised_experts import QuantisedExperts

from ..tiny import TINY, random_ids, tiny_model

FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FLOAT8 = torch.float8_e4m3fn
K3_SETTINGS = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", "re:.*lm_head.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"group_size": 32, "num_bits": 4, "strategy": "group", "symmetric": True, "type": "float"},
        }
    },
}
GROUP = 8
WITH_HEAD = ("nemotron_h-moe", "puzzle", "bolt", "nano_omni")
WIDE_EXPERTS = {"moe_intermediate_size": 64, "routed_expert_hidden_size": 32}
WIDE_NEMOTRON = {"moe_shared_expert_intermediate_size": 32}


def four_bits(weight, scales):
    scales = scales.repeat_interleave(weight.shape[1] // scales.shape[1], dim=1)
    codes = ((weight / scales)[..., None] - FLOAT4).abs().argmin(-1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), FLOAT4[codes] * scales


def mxfp4(weight):
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
    codes, values = four_bits(weight, 2**exponents)
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, values


def mxfp8(weight):
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 448).log2().ceil()
    spread = 2 ** exponents.repeat_interleave(32, dim=1)
    codes = (weight / spread).to(FLOAT8)
    return {"weight": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, codes.float() * spread


def nvfp4(weight):
    scale = weight.abs().max() / (6 * 448)
    blocks = (weight.unflatten(1, (-1, 16)).abs().amax(-1) / (6 * scale)).to(FLOAT8)
    codes, values = four_bits(weight, blocks.float() * scale)
    return {"weight": codes, "weight_scale": blocks, "weight_scale_2": scale, "input_scale": torch.rand(())}, values


def fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(FLOAT8)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.rand(1)}, codes.float() * scale


def edit_config(folder, **changes):
    keys = json.loads((folder / "config.json").read_text())
    keys.get("text_config", keys).update(changes)
    (folder / "config.json").write_text(json.dumps(keys))


def settings_of(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", config)["quantization_config"]


def modules_of(model):
    """Its named modules, with a module for each projection of quantised experts."""
    for path, module in model.named_modules():
        yield from (
            module.separate().named_modules(prefix=path) if type(module) is QuantisedExperts else [(path, module)]
        )


def packed(model):
    return {path: module for path, module in modules_of(model) if isinstance(module, QuantisedLinear)}


def read(folder):
    return {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def as_bytes(tensors):
    return {name: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for name, t in tensors.items()}


def write(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def with_unused(name, folder, shards=False, **changes):
    """Writes a checkpoint with each kind of tensor that its model does not use. Returns the model, head included."""
    head = {"num_nextn_predict_layers": 1, "mtp_loss_coef": 0.5} if name in WITH_HEAD else {}
    head = {"num_nextn_predict_layers": 1} if name.startswith("kimi") else head
    model = tiny_model(name, **head | changes)
    model.save_pretrained(folder)
    layers, config = f"{model.base_model_prefix}.layers", model.config
    extra = (
        {f"{layers}.{config.num_hidden_layers}.mlp.experts.0.w1.weight": torch.randn(3, 4)} if "kimi" in name else {}
    )
    for tower in getattr(config, "towers", ())[:2]:
        extra[f"{tower}.layers.0.q_proj.weight"] = torch.randn(8, 16).bfloat16()
        extra[f"{tower}.layers.0.layer_scale1"], extra[f"{tower}.index.weight"] = torch.randn(8), torch.arange(3)
    write(folder, tensors := {**read(folder), **extra})
    if shards:
        (folder / "model.safetensors").unlink()
        homes = {name: f"part{number % 2}.safetensors" for number, name in enumerate(sorted(tensors))}
        for file in set(homes.values()):
            save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file, {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return model


def stock_class(name, head="ForCausalLM"):
    """transformers' own class for a tiny model's family."""
    model_type = TINY[name]["model_type"]
    family = {"jamba": "Jamba", "nemotron_h": "NemotronH", "kimi_linear": "KimiLinear"}[model_type]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fla", None)  # transformers 5.17 would call its GPU kernels on the CPU
        return getattr(importlib.import_module(f"transformers.models.{model_type}"), family + head)


def quantise(model, folder, format_of, settings=None):
    """Saves `model` with each weight in the format `format_of(module)`, if any. Returns it dequantised."""
    model.save_pretrained(folder)
    plain, quantised = read(folder), {}
    for name in list(plain):
        module = name.removesuffix(".weight")
        if plain[name].ndim == 2 and name != module and (encode := format_of(module)):
            parts, plain[name] = encode(plain[name])
            quantised.update({f"{module}.{part}": tensor for part, tensor in parts.items()})
        else:
            quantised[name] = plain[name]
    write(folder, quantised)
    if settings:
        edit_config(folder, quantization_config=settings)
    assert not model.load_state_dict(plain, strict=False).unexpected_keys
    return model


def k3_mxfp4(folder):
    model = tiny_model("kimi_k3", **WIDE_EXPERTS)
    quantise(model, folder, lambda module: ".experts." in module and mxfp4, K3_SETTINGS)
    write(folder, {**read(folder), "vision_tower.encoder.final_layernorm.weight": torch.ones(8)})
    return model


def nemotron_fp8(folder):
    """Only hf_quant_config.json and the tensors say so."""
    model = quantise(tiny_model("nemotron_h"), folder, lambda module: module.endswith(("n_proj", "p_proj")) and fp8)
    scales = {f"backbone.layers.2.mixer.{x}_proj.{x}_scale": torch.rand(()) for x in "kv"}
    write(folder, {**read(folder), **scales})
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return model


def nemotron_nvfp4(folder):
    """Only the tensors say so."""
    model = tiny_model("nemotron_h-moe", **WIDE_NEMOTRON)
    return quantise(model, folder, lambda module: module.endswith("_proj") and nvfp4)


def nemotron_mixed(folder):
    def format_of(module):
        if module.endswith((".in_proj", ".out_proj")):
            return fp8
        return ("experts." in module or module == "lm_head") and nvfp4

    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    model = quantise(tiny_model("nemotron_h-moe", **WIDE_NEMOTRON), folder, format_of, settings)
    write(folder, {**read(folder), "mtp.layers.0.enorm.weight": torch.ones(32)})
    return model


def fp8_in_blocks(weight):
    """The blocks at the right and lower edges are partial."""
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    spread = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(FLOAT8)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def awq(weight):
    groups = weight.T.unflatten(0, (-1, GROUP))
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round()
    codes = (groups / scales + zeros).round().clamp(0, 15)
    qweight, qzeros = (
        nibbles(t.flatten(0, 1).unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)) for t in (codes, zeros)
    )
    parts = {"qweight": qweight, "qzeros": qzeros, "scales": scales[:, 0].contiguous()}
    return parts, ((codes - zeros) * scales).flatten(0, 1).T


def nemotron_fp8_blocks(folder):
    def format_of(module):
        return fp8_by_row if module.endswith("o_proj") else module.endswith("_proj") and fp8_in_blocks

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return quantise(tiny_model("nemotron_h", intermediate_size=144), folder, format_of, settings)


def kimi_awq(folder):
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    converted = ("w1", "w2", "w3", "q_proj", "o_proj", "kv_b_proj", "up_proj")
    return quantise(tiny_model("kimi_linear"), folder, lambda module: module.endswith(converted) and awq, settings)


def nibbles(values):
    """Eight values from 0 to 15 in each int32 along the last axis, the first one lowest."""
    return (values.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def in_integers(weight, group):
    scales = (weight.unflatten(1, (-1, group)).abs().amax(-1) / 7).half().float()
    spread = scales.repeat_interleave(group, dim=1)
    codes = (weight / spread).round()
    return nibbles(codes + 8), scales, codes * spread


def int4(weight, group=GROUP):
    codes, scales, values = in_integers(weight, group)
    return {"weight_packed": codes, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}, values


def with_zero_points(weight, group):
    """Codes (outputs, inputs), zero points and scales (outputs, groups), and the values. A last group may be short."""
    groups = weight.split(group, dim=1)
    low = torch.stack([part.amin(1) for part in groups], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in groups], 1).clamp(min=0)
    scales = ((high - low) / 15).half().float()
    zeros = (-low / scales).round()
    spread, shift = (t[:, torch.arange(weight.shape[1]) // group] for t in (scales, zeros))
    codes = (weight / spread + shift).round().clamp(0, 15)
    return codes, zeros, scales, (codes - shift) * spread


def int4_with_zeros(weight, group=GROUP):
    codes, zeros, scales, values = with_zero_points(weight, group)
    packed_zeros = nibbles(torch.nn.functional.pad(zeros.T, (0, -len(zeros) % 8))).T.contiguous()
    parts = {"weight_packed": nibbles(codes), "weight_scale": scales, "weight_zero_point": packed_zeros}
    return {**parts, "weight_shape": torch.tensor(weight.shape)}, values


def compressed_fp8_in_blocks(weight):
    parts, values = fp8_in_blocks(weight)
    return {"weight": parts["weight"], "weight_scale": parts["weight_scale_inv"]}, values


def compressed_nvfp4(weight):
    parts, values = nvfp4(weight)
    scales = {"weight_global_scale": 1 / parts["weight_scale_2"][None], "input_global_scale": torch.rand(1)}
    return {"weight_packed": parts["weight"], "weight_scale": parts["weight_scale"], **scales}, values


def fp8_by_row(weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).to(FLOAT8)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def gptq_v2(weight, group=32):
    codes, zeros, scales, values = with_zero_points(weight, group)
    parts = {"qweight": nibbles(codes).T, "qzeros": nibbles(zeros.T), "scales": scales.T.half()}
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // group
    return {**{name: part.contiguous() for name, part in parts.items()}, "g_idx": groups}, values


def gptq(weight, group=32):
    """Version 1 stores each zero point less one. GPTQModel subtracts from the whole word."""
    parts, values = gptq_v2(weight, group)
    return {**parts, "qzeros": parts["qzeros"] - 0x11111111}, values


SCHEMES = {
    "pack-quantized": (int4, {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}),
    "float-quantized": (fp8_by_row, {"num_bits": 8, "type": "float", "strategy": "channel"}),
}


def compressed(folder, name, scheme):
    model, (encode, weights) = tiny_model(name), SCHEMES[scheme]
    linears = {path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    ignored = sorted(path for path in linears if path.endswith(("lm_head", "dt_proj")))
    settings = {
        "quant_method": "compressed-tensors",
        "format": scheme,
        "quantization_status": "compressed",
        "ignore": ignored,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {**weights, "symmetric": True}}},
    }
    return quantise(
        model, folder, lambda m: (m in linears or ".experts." in m) and m not in ignored and encode, settings
    )


def gptq_plamo(folder, converted=("_proj",), encode=gptq, **changes):
    model = tiny_model("plamo2", hidden_size=64, intermediate_size=64, mamba_num_heads=32, tie_word_embeddings=False)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False, **changes}
    return quantise(model, folder, lambda module: module.endswith(converted) and encode, settings)


def nemotron_compressed(folder):
    """One file with a group of layers in each of compressed-tensors' kinds of weight."""
    fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    blocks = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
    groups = {
        "(in|out)_proj": (compressed_fp8_in_blocks, "float-quantized", blocks),
        "[qkvo]_proj": (int4_with_zeros, "pack-quantized", {**SCHEMES["pack-quantized"][1], "symmetric": False}),
        "(up|down)_proj": (compressed_nvfp4, "nvfp4-pack-quantized", fp4),
    }
    groups = {rf".*\.{ending}$": group for ending, group in groups.items()}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": {"targets": [f"re:{pattern}"], "format": layout, "weights": weights}
            for number, (pattern, (_, layout, weights)) in enumerate(groups.items())
        },
    }

    def format_of(module):
        return next((group[0] for pattern, group in groups.items() if re.match(pattern, module)), None)

    return quantise(tiny_model("nemotron_h-moe", **WIDE_NEMOTRON), folder, format_of, settings)


_WRITERS = (
    k3_mxfp4, nemotron_fp8, nemotron_fp8_blocks, nemotron_nvfp4, nemotron_mixed, nemotron_compressed, kimi_awq,
    gptq_plamo,
)  # fmt: skip
QUANTISED = {writer.__name__: writer for writer in _WRITERS}


def generated(model, **more):
    """Greedy tokens and their logits, for a batch with a padded row."""
    ids = random_ids(2, 9).to(model.device if model.device.type != "meta" else "cpu")
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    out = model.generate(ids, attention_mask=mask, max_new_tokens=5, **options, **more)
    return out.sequences.cpu(), torch.stack(out.logits).cpu()


def assert_same(model, expected, tolerance=1e-4, **more):
    torch.testing.assert_close(generated(model, **more), generated(expected, **more), atol=tolerance, rtol=tolerance)


def placed(model, even, odd):
    """A device map that alternates from the embedding through the layers to the head. Tied weights stay together."""
    blocks = set(model.base_model.blocks)
    device_map = {}
    for path, module in model.named_modules():
        if not path.startswith(tuple(f"{done}." for done in device_map)):
            if module in blocks or list(module.parameters(recurse=False)):
                tied = model.config.tie_word_embeddings and module is model.get_output_embeddings()
                device_map[path] = even if tied or len(device_map) % 2 == 0 else odd
    return device_map


def mapped(model, places):
    """A device map with a place for each layer. The embedding goes with the first, and the rest with the last."""
    layers, device_map = dict(zip(model.base_model.blocks, places, strict=True)), {}
    for path in placed(model, None, None):
        module = model.get_submodule(path)
        first = getattr(module, "weight", None) is model.get_input_embeddings().weight
        device_map[path] = layers.get(module, places[0 if first else -1])
    return device_map
