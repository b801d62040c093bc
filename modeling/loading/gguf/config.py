"""Derives the keys of a config.json from a GGUF file. The tensors show the layers, and the metadata gives the rest."""

import math
from collections.abc import Callable, Mapping

from ...compat.gguf import Keys
from ...compat.loader import decode_floats
from ...ops.backends import say_once
from ..files import CheckpointError, read_json
from ..writing import CONFIG
from .file import GgufFile

# llama.cpp's converter keeps one end token, and knows the others by their text.
_END_MARKERS = ("</s>", "<|endoftext|>", "<|im_end|>", "<|eom|>", "[EOS]")
_WINDOW_KEYS = ("attention_window_size", "sliding_window")
_PUBLISHED_WINDOWS = {10_000: 2048, 1_000_000: 32768}  # of the published PLaMo 2 models, by their RoPE base
# A GGUF file has no place for these keys.
_NOT_STORED = {
    "jamba": ("hidden_act",),
    "nemotron_h": ("time_step_limit", "mamba_dt_limit", "residual_in_fp32", "mlp_hidden_act", "mamba_hidden_act"),
    "plamo2": (*_WINDOW_KEYS, "full_attention_idx", "rope_local_theta"),
    "kimi_linear": ("moe_renormalize", "num_expert_group", "hidden_act", "logit_scale"),
}


def block_count(file: GgufFile) -> int:
    """Returns the number of the model's own blocks, which a drafting head's may follow."""
    count: int = file.setting(".block_count")
    heads = file.setting(".nextn_predict_layers", 0)
    if type(count) is not int or not 0 <= heads < count <= len(file.tensors):
        raise file.lacks(f"the tensors of its {count} blocks")
    return count - heads


def model_type(file: GgufFile) -> str:
    file.check_architecture()
    if isinstance(file.metadata.get("nemotron_h_moe.expert_used_count"), list):
        return "nemotron_h_puzzle"
    return file.architecture.removesuffix("_moe").replace("-", "_")


def check_model_type(file: GgufFile, wanted: str) -> None:
    if (found := model_type(file)) != wanted:
        raise CheckpointError(
            f"{file.path} holds a {found} model, but the class or config is for {wanted}. Load it with an Auto class."
        )


def config_keys(file: GgufFile, overrides: Mapping[str, object]) -> Keys:
    """`overrides` are from_pretrained's arguments, which transformers applies afterwards."""
    kind = model_type(file)
    keys: Keys = {
        "model_type": kind,
        "dtype": "bfloat16",
        "vocab_size": file.shape("token_embd.weight")[0],
        "hidden_size": file.setting(".embedding_length"),
        "num_hidden_layers": block_count(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **_token_keys(file),
    }
    if length := file.setting(".context_length", 0):
        keys["max_position_embeddings"] = length
    keys |= _FAMILY_KEYS[file.architecture](file)
    source = _source_config(file, keys)
    keys |= {key: source[key] for key in _NOT_STORED[kind.removesuffix("_puzzle")] if key in source}
    if kind == "plamo2" and not any(key in keys or key in overrides for key in _WINDOW_KEYS):
        keys["attention_window_size"] = _published_window(file)
    if kind == "kimi_linear" and keys.get("topk_group", 1) != 1 and "num_expert_group" not in {**keys, **overrides}:
        raise _cannot_say(file, "into how many groups its experts fall", "num_expert_group")
    return keys


def _source_config(file: GgufFile, keys: Keys) -> Keys:
    """Returns the config.json beside the file, if it describes this model."""
    source = decode_floats(read_json(path)) if (path := file.beside(CONFIG)) else {}
    same = all(source.get(key) == keys[key] for key in ("model_type", "hidden_size", "vocab_size"))
    return source if same and source.get("num_hidden_layers") in (None, keys["num_hidden_layers"]) else {}


def _cannot_say(file: GgufFile, what: str, key: str) -> CheckpointError:
    return CheckpointError(
        f"{file.path} does not say {what}. Put the model's {CONFIG} beside it, or pass its `{key}` to from_pretrained."
    )


def _published_window(file: GgufFile) -> int:
    base = file.setting(".rope.freq_base", 10_000)
    if base not in _PUBLISHED_WINDOWS:
        raise _cannot_say(file, "how long its attention window is", _WINDOW_KEYS[0])
    say_once(
        f"{file.path} does not say how long its attention window is, so it gets the {_PUBLISHED_WINDOWS[base]:,} "
        f"tokens of the published models with a RoPE base of {base:,.0f}. For another, put the model's {CONFIG} beside "
        "it, or pass `attention_window_size` to from_pretrained."
    )
    return _PUBLISHED_WINDOWS[base]


def _token_keys(file: GgufFile) -> Keys:
    ids = {
        kind: file.metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "padding", "eos", "eot", "eom")
    }
    tokens: list[str] = file.setting("tokenizer.ggml.tokens", [])
    named = (ids["eos"], ids["eot"], ids["eom"], *(tokens.index(text) for text in _END_MARKERS if text in tokens))
    ends = list(dict.fromkeys(token for token in named if token is not None))
    end = ends[0] if len(ends) == 1 else ends or None
    return {"bos_token_id": ids["bos"], "pad_token_id": ids["padding"], "eos_token_id": end}


def _blocks_with(file: GgufFile, name: str) -> list[int]:
    return [block for block in range(block_count(file)) if f"blk.{block}.{name}" in file.tensors]


def _renamed(file: GgufFile, **keys: str) -> Keys:
    """Of a list with a value for each block, it takes the largest, since blocks of other kinds have 0."""
    values: Keys = {key: file.setting(name) for key, name in keys.items()}
    return {key: max(value, default=0) if isinstance(value, list) else value for key, value in values.items()}


def _period_and_offset(blocks: list[int], count: int) -> tuple[int, int]:
    first = blocks[0] if blocks else count
    return blocks[1] - first if len(blocks) > 1 else max(count, first + 1), first


def _jamba(file: GgufFile) -> Keys:
    keys = _renamed(
        file,
        intermediate_size=".feed_forward_length",
        num_attention_heads=".attention.head_count",
        num_key_value_heads=".attention.head_count_kv",
        mamba_d_state=".ssm.state_size",
        mamba_d_conv=".ssm.conv_kernel",
        mamba_dt_rank=".ssm.time_step_rank",
        rms_norm_eps=".attention.layer_norm_rms_epsilon",
    )
    routed = _blocks_with(file, "ffn_gate_inp.weight")
    for kind, blocks in (("attn", _blocks_with(file, "attn_q.weight")), ("expert", routed)):
        keys[f"{kind}_layer_period"], keys[f"{kind}_layer_offset"] = _period_and_offset(blocks, block_count(file))
    return keys | {
        "architectures": ["JambaForCausalLM"],
        "num_key_value_heads": keys["num_key_value_heads"] or None,
        "num_experts": file.setting(".expert_count") if routed else 1,
        "num_experts_per_tok": file.setting(".expert_used_count") if routed else 1,
        "mamba_expand": _quotient(file, ".ssm.inner_size", ".embedding_length"),
        "mamba_conv_bias": bool(_blocks_with(file, "ssm_conv1d.bias")),
        "mamba_proj_bias": bool(_blocks_with(file, "ssm_in.bias")),
    }


def _quotient(file: GgufFile, dividend: str, divisor: str) -> int:
    return file.setting(dividend) // max(file.setting(divisor), 1)


def _nemotron_layers(file: GgufFile) -> str:
    signs = {"M": "ssm_in.weight", "*": "attn_q.weight", "-": "ffn_up.weight", "E": "ffn_gate_inp.weight"}
    letters = {block: letter for letter, name in signs.items() for block in _blocks_with(file, name)}
    if absent := [block for block in range(block_count(file)) if block not in letters]:
        raise file.lacks(f"the tensors of block {absent[0]}")
    return "".join(letter for _, letter in sorted(letters.items()))


def _nemotron(file: GgufFile) -> Keys:
    pattern, drafts = _nemotron_layers(file), file.setting(".nextn_predict_layers", 0)
    keys = _renamed(
        file,
        num_attention_heads=".attention.head_count",
        num_key_value_heads=".attention.head_count_kv",
        head_dim=".attention.key_length",
        mamba_num_heads=".ssm.time_step_rank",
        n_groups=".ssm.group_count",
        ssm_state_size=".ssm.state_size",
        conv_kernel=".ssm.conv_kernel",
    )
    eps = file.setting(".attention.layer_norm_rms_epsilon", 0.0) or file.setting(".attention.layer_norm_epsilon")
    keys |= {
        **dict.fromkeys(("layer_norm_epsilon", "norm_eps"), eps),  # the converter needs both spellings
        "architectures": ["NemotronHForCausalLM"],
        "hybrid_override_pattern": pattern,
        "num_key_value_heads": keys["num_key_value_heads"] or None,
        "mamba_head_dim": _quotient(file, ".ssm.inner_size", ".ssm.time_step_rank"),
        "use_conv_bias": bool(_blocks_with(file, "ssm_conv1d.bias")),
        "use_bias": bool(_blocks_with(file, "ssm_in.bias")),
        "attention_bias": bool(_blocks_with(file, "attn_q.bias")),
        "mlp_bias": bool(_blocks_with(file, "ffn_up.bias")),
    }
    if widths := [file.shape(f"blk.{block}.ffn_up.weight")[0] for block in _blocks_with(file, "ffn_up.weight")]:
        keys["intermediate_size"] = widths[0] if len(set(widths)) == 1 else widths
    if drafts:
        keys |= {"num_nextn_predict_layers": drafts, "mtp_hybrid_override_pattern": "*E"}
    return keys | (_nemotron_experts(file, pattern) if "E" in pattern or drafts else {})


def _nemotron_experts(file: GgufFile, pattern: str) -> Keys:
    own = {"moe_intermediate_size": ".expert_feed_forward_length", "num_experts_per_tok": ".expert_used_count"}
    keys = {
        **_renamed(file, **own),
        "n_routed_experts": file.setting(".expert_count"),
        "n_shared_experts": file.setting(".expert_shared_count", 1),
        "moe_shared_expert_intermediate_size": file.setting(".expert_shared_feed_forward_length"),
        "moe_latent_size": file.setting(".moe_latent_size", 0) or None,
        "n_group": file.setting(".expert_group_count", 1),
        "topk_group": file.setting(".expert_group_used_count", 1),
        "norm_topk_prob": file.setting(".expert_weights_norm"),
        "routed_scaling_factor": file.setting(".expert_weights_scale"),
    }
    if model_type(file) != "nemotron_h_puzzle":
        return keys
    kinds = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
    blocks: list[Keys] = [{"block_type": kinds[letter]} for letter in pattern]
    for key, name in own.items():
        values: int | list[int] = file.setting(name)
        for block, letter, value in zip(blocks, pattern, values if isinstance(values, list) else ()):
            block.update({key: value} if letter == "E" else {})
    return keys | {"architectures": ["NemotronHPuzzleForCausalLM"], "block_configs": blocks}


def _plamo(file: GgufFile) -> Keys:
    attending, count = _blocks_with(file, "attn_qkv.weight"), block_count(file)
    period, first = _period_and_offset(attending, count)
    keys = _renamed(
        file,
        intermediate_size=".feed_forward_length",
        mamba_num_heads=".ssm.time_step_rank",
        mamba_d_state=".ssm.state_size",
        mamba_d_conv=".ssm.conv_kernel",
        rms_norm_eps=".attention.layer_norm_rms_epsilon",
        rope_theta=".rope.freq_base",
        rope_local_theta=".rope.freq_base",
    )
    return keys | {
        "architectures": ["Plamo2ForCausalLM"],
        "num_attention_heads": file.shape(f"blk.{first}.attn_q_norm.weight")[0],
        "num_key_value_heads": file.shape(f"blk.{first}.attn_k_norm.weight")[0],
        "hidden_size_per_head": _quotient(file, ".ssm.inner_size", ".ssm.time_step_rank"),
        "mamba_enabled": len(attending) < count,
        # Layer `step // 2` is the first with attention.
        "mamba_step": max(2, period if len(attending) > 1 else 2 * first + (count > 3 * first)),
    }


def _kimi(file: GgufFile) -> Keys:
    kda, routed, count = _blocks_with(file, "ssm_a"), _blocks_with(file, "ffn_gate_inp.weight"), block_count(file)
    keys = _renamed(
        file,
        intermediate_size=".feed_forward_length",
        num_attention_heads=".attention.head_count",
        num_key_value_heads=".attention.head_count",
        kv_lora_rank=".attention.kv_lora_rank",
        qk_rope_head_dim=".rope.dimension_count",
        v_head_dim=".attention.value_length_mla",
        rms_norm_eps=".attention.layer_norm_rms_epsilon",
    )
    keys |= {
        "architectures": ["KimiLinearForCausalLM"],
        "mla_use_nope": True,
        "qk_nope_head_dim": file.setting(".attention.key_length_mla") - keys["qk_rope_head_dim"],
        "q_lora_rank": file.setting(".attention.q_lora_rank", 0) or None,
        "linear_attn_config": {
            "kda_layers": [block + 1 for block in kda],
            "full_attn_layers": [block + 1 for block in range(count) if block not in kda],
            "num_heads": math.prod(file.shape(f"blk.{kda[0]}.ssm_a")) if kda else keys["num_attention_heads"],
            **_renamed(file, head_dim=".kda.head_dim", short_conv_kernel_size=".ssm.conv_kernel"),
        },
    }
    if not routed:
        return keys
    keys |= _renamed(
        file,
        num_experts=".expert_count",
        num_experts_per_token=".expert_used_count",
        moe_intermediate_size=".expert_feed_forward_length",
        num_shared_experts=".expert_shared_count",
        routed_scaling_factor=".expert_weights_scale",
    )
    if groups := file.setting(".expert_group_count", 0):
        keys["num_expert_group"] = groups
    return keys | {
        "first_k_dense_replace": routed[0],
        "moe_layer_freq": 1 if routed == list(range(routed[0], count)) else math.gcd(*routed) or count,
        "topk_group": file.setting(".expert_group_used_count", 1),
        "moe_renormalize": file.setting(".expert_weights_norm", True),
        "moe_router_activation_func": {1: "softmax", 2: "sigmoid"}.get(file.setting(".expert_gating_func", 2)),
    }


_FAMILY_KEYS: dict[str, Callable[[GgufFile], Keys]] = {
    "jamba": _jamba,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "plamo2": _plamo,
    "kimi-linear": _kimi,
}
