"""Tiny random models that cover every kind of layer and option."""

import copy
import os
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from modeling.families import FAMILIES

_COMMON = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "pad_token_id": 0}
_NEMOTRON = {
    **_COMMON, "model_type": "nemotron_h", "num_key_value_heads": 2, "head_dim": 16, "mamba_num_heads": 4,
    "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16,
}  # fmt: skip
_KDA = {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4}
_KIMI = {
    **_COMMON, "model_type": "kimi_linear", "num_hidden_layers": 3, "linear_attn_config": _KDA, "kv_lora_rank": 24,
    "num_key_value_heads": 4, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_experts": 4,
    "num_experts_per_token": 2, "moe_intermediate_size": 16, "num_shared_experts": 1, "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.446, "mla_use_nope": True,
}  # fmt: skip
_K3 = {
    **_KIMI, "linear_attn_config": {**_KDA, "use_full_rank_gate": True, "gate_lower_bound": -5.0}, "q_lora_rank": 16,
    "mla_use_output_gate": True, "routed_expert_hidden_size": 16, "latent_moe_use_norm": True, "hidden_act": "situ",
    "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0, "attn_res_block_size": 2, "logit_scale": 0.75,
    "num_experts": 8, "num_expert_group": 4, "topk_group": 2,
}  # fmt: skip
TINY = {
    "phi4flash": {
        **_COMMON, "model_type": "phi4flash", "num_hidden_layers": 8, "hidden_size": 64, "num_attention_heads": 8,
        "num_key_value_heads": 4, "sliding_window": 7,
    },
    "jamba": {
        **_COMMON, "model_type": "jamba", "num_hidden_layers": 3, "num_key_value_heads": 2, "attn_layer_period": 3,
        "attn_layer_offset": 1, "expert_layer_offset": 0, "num_experts": 4, "mamba_dt_rank": 8,
    },
    "nemotron_h": {**_NEMOTRON, "hybrid_override_pattern": "M-*M-"},
    "nemotron_h-moe": {
        **_NEMOTRON, "hybrid_override_pattern": "ME*E", "n_routed_experts": 4, "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 24, "moe_latent_size": 16, "routed_scaling_factor": 2.5,
    },
    "kimi_linear": _KIMI,
    "kimi_k3": {"model_type": "kimi_k3", "text_config": _K3, "vision_config": {"patch_size": 14}},
    "plamo2": {
        **_COMMON, "model_type": "plamo2", "num_hidden_layers": 4, "num_key_value_heads": 2, "mamba_num_heads": 3,
        "hidden_size_per_head": 16, "mamba_d_state": 16, "attention_window_size": 6, "full_attention_idx": [3],
        "rope_local_theta": 500.0,
    },
}  # fmt: skip
_SIZES = ("n_routed_experts", "moe_intermediate_size", "num_experts_per_tok")
_PUZZLE = {
    **_NEMOTRON, "model_type": "nemotron_h_puzzle", "ssm_state_size": 24, "moe_latent_size": 16,
    "moe_shared_expert_intermediate_size": 32, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1,
    "eos_token_id": 2,
    "block_configs": [
        {"block_type": "mamba"}, {"block_type": "moe", **dict(zip(_SIZES, (6, 32, 3)))},
        {"block_type": "attention"}, {"block_type": "moe", **dict(zip(_SIZES, (4, 16, 2)))},
    ],
    "mtp_block_configs": [{"block_type": "attention"}, {"block_type": "moe", **dict(zip(_SIZES, (2, 48, 1)))}],
}  # fmt: skip
_MEDIA = {"eos_token_id": 11, "img_context_token_id": 96, "sound_context_token_id": 97, "vision_config": {"depth": 1}}
_WRAPPED = {**TINY["nemotron_h-moe"], "moe_shared_expert_intermediate_size": 32, "vocab_size": 100}
# The other model types of Nemotron. They share its layers, so only the tests of what is their own take them.
VARIANTS = {
    "puzzle": _PUZZLE,
    "bolt": {**_MEDIA, "model_type": "nemotron_h_omni", "llm_config": {**_PUZZLE, "vocab_size": 100}},
    "nano_omni": {**_MEDIA, "model_type": "NemotronH_Nano_Omni_Reasoning_V3", "llm_config": _WRAPPED},
    "nano_vl": {
        **_MEDIA,
        "model_type": "NemotronH_Nano_VL_V2",
        "llm_config": {**TINY["nemotron_h"], "vocab_size": 100},
    },
}
WITH_EXPERTS = ["jamba", "nemotron_h-moe", "kimi_linear", "kimi_k3"]


def tiny_config(name, **changes):
    keys = copy.deepcopy((TINY | VARIANTS)[name])
    keys.get("text_config", keys.get("llm_config", keys)).update(changes)
    return FAMILIES[keys.pop("model_type")].config(**keys)


def tiny_model(name, auto=AutoModelForCausalLM, **changes):
    """Every weight is random and large enough to matter, and the states decay slowly enough to carry mistakes."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = auto.from_config(tiny_config(name, **changes))
        for key, tensor in model.state_dict().items():
            if "A_log" in key:
                tensor.normal_(-1.5, 0.5)
            elif "dt_bias" in key or "dt_proj.bias" in key:
                tensor.normal_(-1.0, 0.5)
            elif "embed" in key and not model.config.tie_word_embeddings:
                tensor.normal_()
            elif tensor.ndim > 1 and not key.endswith("_weight"):
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            else:
                tensor.add_(0.2 * torch.randn_like(tensor))
    if model.can_generate():
        model.generation_config.eos_token_id = None
    return model.eval()


def random_ids(rows, time, seed=0):
    return torch.randint(3, _COMMON["vocab_size"], (rows, time), generator=torch.Generator().manual_seed(seed))


def close(got, want):
    torch.testing.assert_close(got, want, atol=3e-4, rtol=0)


def using(backend):
    return mock.patch.dict(os.environ, HYBRIDLM_BACKEND=backend)


def lengths_at(layer, monkeypatch):
    """Records how many tokens a row brings to a layer. A hook would change that, since it has to see them all."""
    lengths, run = [], layer.run
    monkeypatch.setattr(
        layer, "run", lambda hidden, *rest: lengths.append(hidden.shape[1]) or run(hidden, *rest), False
    )
    return lengths
