"""Writes tiny GGUF files as llama.cpp's converter does, with the gguf package's own table of names."""

import json
import re

import gguf
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from ..hub.vocabularies import ALPHABET, TEMPLATE
from ..tiny import tiny_model

TYPES = gguf.GGMLQuantizationType
_WIDE = {"intermediate_size": 64, "vocab_size": 320}
_EXPERTS = {**_WIDE, "moe_intermediate_size": 32}
_NEMOTRON = {**_EXPERTS, "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32}
_BLOCKS = [
    {"block_type": "mamba"}, {"block_type": "moe", "moe_intermediate_size": 64, "num_experts_per_tok": 3},
    {"block_type": "attention"}, {"block_type": "moe", "moe_intermediate_size": 32, "num_experts_per_tok": 1},
]  # fmt: skip
# Each case's tiny model, and changes that make its widths whole blocks.
CASES = {
    "jamba": ("jamba", _WIDE),
    "jamba-tied": ("jamba", {**_WIDE, "tie_word_embeddings": True, "num_experts": 1}),
    "nemotron_h": ("nemotron_h", {**_WIDE, "attention_bias": True}),
    "nemotron_h-moe": ("nemotron_h-moe", _NEMOTRON),
    "drafting": ("nemotron_h-moe", {**_NEMOTRON, "num_nextn_predict_layers": 1, "mtp_loss_coef": 0.1}),
    "puzzle": ("puzzle", {**_NEMOTRON, "n_routed_experts": 4, "block_configs": _BLOCKS, "num_nextn_predict_layers": 0}),
    "kimi_linear": ("kimi_linear", {**_EXPERTS, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "q_lora_rank": 32}),
    "plamo2": ("plamo2", {**_WIDE, "attention_window_size": 2048, "full_attention_idx": None, "rope_local_theta": 1e4}),
}
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}"
    r"\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PLAMO_OFFSETS = {"pre_mixer_norm": 1, "pre_mlp_norm": 1, "norm": 1, "post_mixer_norm": 0.2, "post_mlp_norm": 5**-1.5}
_HEAD = {
    **{f"0.{name}.weight": f"nextn.{name}.weight" for name in ("enorm", "hnorm", "eh_proj")},
    "1.norm.weight": "post_attention_norm.weight",
    "1.final_layernorm.weight": "nextn.shared_head_norm.weight",
}
_STACKS = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}


def byte_level(pattern=TEKKEN, pre="pixtral"):
    """Returns a trained tokenizer, and its metadata."""
    backend = Tokenizer(models.BPE(ignore_merges=True))
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder, special = decoders.ByteLevel(), ["<unk>", "<s>", "</s>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    backend.train_from_iterator([ALPHABET * 3, "123 123 aa's  \n\n"], trainer)
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    tokens = sorted(vocabulary := backend.get_vocab(), key=vocabulary.get)
    return backend, {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [*tokens, "[PAD1]"],
        "tokenizer.ggml.token_type": [3] * 4 + [1] * (len(tokens) - 5) + [4, 5],
        "tokenizer.ggml.merges": list(map(" ".join, json.loads(backend.to_str())["model"]["merges"])),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


def _settings(config):
    """Returns the architecture, and its keys."""
    kv = [2 * (kind != "linear_attention" and kind != "moe") for kind in config.layer_types]
    names = {
        "embedding_length": "hidden_size", "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    }  # fmt: skip
    keys = {"block_count": config.num_hidden_layers, "attention.head_count_kv": kv, "ssm.conv_kernel": 4}
    if config.model_type == "jamba":
        architecture, keys["ssm.inner_size"] = "jamba", 2 * config.hidden_size
        names |= {"ssm.state_size": "mamba_d_state", "ssm.time_step_rank": "mamba_dt_rank"}
        names |= {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
    elif config.model_type == "plamo2":
        architecture, keys["ssm.inner_size"] = "plamo2", config.mamba_num_heads * config.hidden_size_per_head
        names |= {"ssm.state_size": "mamba_d_state", "ssm.time_step_rank": "mamba_num_heads"}
        keys["rope.freq_base"] = float(config.rope_theta)
    elif config.model_type == "kimi_linear":
        architecture, keys["kda.head_dim"] = "kimi-linear", config.kda_size("head_dim")
        keys["attention.key_length_mla"] = config.qk_nope_head_dim + config.qk_rope_head_dim
        names |= {
            "attention.kv_lora_rank": "kv_lora_rank", "attention.q_lora_rank": "q_lora_rank",
            "rope.dimension_count": "qk_rope_head_dim", "attention.value_length_mla": "v_head_dim",
            "expert_count": "num_experts", "expert_used_count": "num_experts_per_token",
            "expert_feed_forward_length": "moe_intermediate_size", "expert_shared_count": "num_shared_experts",
            "expert_weights_scale": "routed_scaling_factor",
        }  # fmt: skip
    else:
        architecture = "nemotron_h_moe" if "E" in config.pattern else "nemotron_h"
        keys["ssm.inner_size"] = config.mamba_num_heads * config.mamba_head_dim
        keys["block_count"] += config.num_nextn_predict_layers
        names |= {
            "ssm.state_size": "ssm_state_size", "ssm.time_step_rank": "mamba_num_heads", "ssm.group_count": "n_groups",
            "attention.key_length": "head_dim", "nextn_predict_layers": "num_nextn_predict_layers",
            "expert_count": "n_routed_experts", "expert_weights_scale": "routed_scaling_factor",
            "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
            "expert_weights_norm": "norm_topk_prob", "moe_latent_size": "moe_latent_size",
        }  # fmt: skip
        own = {"expert_feed_forward_length": "moe_intermediate_size", "expert_used_count": "num_experts_per_tok"}
        blocks = getattr(config, "block_configs", None)
        keys |= {
            key: [b.get(name, 0) for b in blocks] if blocks else getattr(config, name) for key, name in own.items()
        }
    keys |= {key: getattr(config, name) for key, name in names.items()}
    return architecture, {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}


def _hub_tensors(model):
    """They share the model's memory."""
    tensors = model.state_dict()
    for path, module in model.named_modules():
        for name, stacked, where in module.slices() if hasattr(module, "slices") else ():
            tensors.pop(f"{path}.{stacked}", None)
            tensors[f"{path}.{name}"] = getattr(module, stacked).detach()[where]
    return {name: t for name, t in tensors.items() if name not in model.all_tied_weights_keys}


def _name(name, table, count):
    if name.startswith("mtp.layers."):
        if (short := name.removeprefix("mtp.layers.")) in _HEAD:
            return f"blk.{count}.{_HEAD[short]}"
        name = f"backbone.layers.{count}{short[1:]}"
    if expert := re.search(r"layers\.(\d+)\.\w+\.experts\.\d+\.(\w+)", name):
        return f"blk.{expert[1]}.ffn_{_STACKS[expert[2]]}_exps.weight"
    name = name.replace("correction_bias", "correction.bias")
    name = name.replace("dt_bias", "dt.bias" if name.startswith("backbone") else "dt_proj.bias")
    return table.get_name(re.sub(r"_weight$", ".weight", name), (".weight", ".bias"))


def _converted(model, architecture, kind):
    """Returns each tensor's values and type. The model's own weights are rounded as the file's are."""
    config, stacks, tensors = model.config, {}, {}
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(code, config.num_hidden_layers + 1)

    def stored(values):
        fits = values.shape[-1] % 32 == 0
        data = gguf.quantize(values.contiguous().numpy(), own := TYPES[kind] if fits else TYPES.F32)
        values.copy_(torch.from_numpy(gguf.dequantize(data, own).copy()))
        return torch.from_numpy(data.copy()), own

    for name, values in _hub_tensors(model).items():
        name = name.replace("model.", "backbone.") if config.model_type == "nemotron_h_puzzle" else name
        new, module = _name(name, table, config.num_hidden_layers), name.split(".")[-2]
        if module == "kv_b_proj":
            key, value = values.unflatten(0, (config.num_attention_heads, -1)).split([32, config.v_head_dim], dim=1)
            tensors[new.replace("kv_b", "k_b")], tensors[new.replace("kv_b", "v_b")] = stored(key.mT), stored(value)
            continue
        is_matrix = values.ndim == 2 and name.endswith(".weight") and module not in ("gate", "router")
        data, own = stored(values) if is_matrix else (values.squeeze(), TYPES.F32)
        if name.endswith("A_log"):
            data = -data.exp()
        if architecture == "plamo2" and module in _PLAMO_OFFSETS:
            data = data + _PLAMO_OFFSETS[module]
        if architecture.startswith("nemotron") and module in ("q_proj", "k_proj"):
            data = data.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(data.shape)
        if architecture.startswith("nemotron") and name.endswith(("A_log", ".D", "mixer.norm.weight")):
            data = data.view(config.n_groups, -1) if module == "norm" else data[:, None]
        if "_exps" in new:
            stacks.setdefault(new, []).append(data)
            data = torch.stack(stacks[new])
        tensors[new] = data, own
    return tensors


def write_file(path, architecture, keys, tensors, part_size=0):
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=part_size)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data.contiguous().numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(folder, case, kind="Q5_0", keys=(), edit=None, part_size=0, **changes):
    """Writes `model.gguf`, and returns the model that has exactly its values. `edit` may change the tensors."""
    family, wide = CASES[case]
    model = tiny_model(family, **{**wide, **changes})
    architecture, settings = _settings(model.config)
    tensors = _converted(model, architecture, kind)
    if edit:
        edit(tensors)
    folder.mkdir(exist_ok=True)
    write_file(folder / "model.gguf", architecture, {**settings, **dict(keys)}, tensors, part_size)
    return model
