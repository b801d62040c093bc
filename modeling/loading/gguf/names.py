"""Gives a GGUF file's tensors the hub's names, and undoes what llama.cpp's converter changed in them."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...compat.gguf import TensorEntry
from ..files import CheckpointError, listed
from .config import block_count
from .file import GgufFile
from .tensors import HubTensor, SharedBytes, read_bytes, read_values, rows_of

_IN_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")


def _under(module: str, **names: str) -> dict[str, str]:
    return {stored: f"{module}.{name}" for stored, name in names.items()}


_ATTENTION = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}
_MAMBA = {"ssm_in": "in_proj", "ssm_out": "out_proj", "ssm_conv1d": "conv1d", "ssm_a": "A_log", "ssm_d": "D"}
_MLP = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}
_EXPERTS = {f"{stored}_exps": f"experts.{{}}.{name}" for stored, name in _MLP.items()}
_SHARED = {f"{stored}_shexp": f"shared_experts.{name}" for stored, name in _MLP.items()}
_ROUTER = {"ffn_gate_inp": "gate", "exp_probs_b.bias": "gate.e_score_correction_bias"}
_DT_BIAS = {"ssm_dt.bias": "dt_bias"}

# A key is a whole name in a block, or one without its `.weight` or `.bias`, which the hub's name then has too.
_JAMBA = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "pre_ff_layernorm",
    **_under("self_attn", **_ATTENTION),
    **_under("mamba", **_MAMBA, ssm_x="x_proj", ssm_dt="dt_proj"),
    **_under("mamba", ssm_dt_norm="dt_layernorm", ssm_b_norm="b_layernorm", ssm_c_norm="c_layernorm"),
    **_under("feed_forward", **_MLP, **_EXPERTS, ffn_gate_inp="router"),
}
_NEMOTRON = {
    "attn_norm": "norm",
    **_under("mixer", **_ATTENTION, **_MAMBA, **_DT_BIAS, **_MLP, **_EXPERTS, **_SHARED, **_ROUTER, ssm_norm="norm"),
    **_under("mixer", ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj"),
}
# One block holds both layers of the drafting head: attention, then experts.
_NEMOTRON_HEAD = {
    **{stored: f"{int(not stored.startswith('attn'))}.{name}" for stored, name in _NEMOTRON.items()},
    **{f"nextn.{name}": f"0.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "post_attention_norm": "1.norm",
    "nextn.shared_head_norm": "1.final_layernorm",
}
_PLAMO = {
    "attn_norm": "pre_mixer_norm",
    "post_attention_norm": "post_mixer_norm.weight",
    "ffn_norm": "pre_mlp_norm",
    "post_ffw_norm": "post_mlp_norm.weight",
    **_under("mixer", **_MAMBA, **_DT_BIAS, ssm_x="bcdt_proj", ssm_dt="dt_proj"),
    **_under("mixer", ssm_dt_norm="dt_norm_weight", ssm_b_norm="B_norm_weight", ssm_c_norm="C_norm_weight"),
    **_under("mixer", attn_qkv="qkv_proj", attn_output="o_proj"),
    "attn_q_norm.weight": "mixer.q_weight",
    "attn_k_norm.weight": "mixer.k_weight",
    **_under("mlp", ffn_up="gate_up_proj", ffn_down="down_proj"),
}
_KIMI = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **_under("self_attn", **_ATTENTION, **_DT_BIAS, ssm_a="A_log", ssm_beta="b_proj", ssm_norm="o_norm"),
    **_under("self_attn", **{f"ssm_conv1d_{part}": f"{part}_conv1d" for part in "qkv"}),
    **_under("self_attn", **{f"ssm_{part}": f"{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")}),
    **_under("self_attn", attn_q_a="q_a_proj", attn_q_a_norm="q_a_layernorm", attn_q_b="q_b_proj"),
    **_under("self_attn", attn_kv_a_mqa="kv_a_proj_with_mqa", attn_kv_a_norm="kv_a_layernorm"),
    **_under("self_attn", attn_kv_b="kv_b_proj", attn_k_b="kv_b_proj", attn_v_b="kv_b_proj"),
    **_under("mlp", **_MLP),
    **_under("block_sparse_moe", **_SHARED, **_ROUTER),
    **_under("block_sparse_moe.experts.{}", ffn_gate_exps="w1", ffn_up_exps="w3", ffn_down_exps="w2"),
}
# The embedding, the list of layers, the final norm, and the names in a layer.
_LAYOUTS = {
    "jamba": ("embed_tokens", "layers", "final_layernorm", _JAMBA),
    "nemotron_h": ("embeddings", "layers", "norm_f", _NEMOTRON),
    "plamo2": ("embed_tokens", "layers.layers", "norm", _PLAMO),
    "kimi-linear": ("embed_tokens", "layers", "norm", _KIMI),
}
_PLAMO_NORM_OFFSETS = {
    **dict.fromkeys(("output_norm", "attn_norm", "ffn_norm"), 1.0),
    "post_attention_norm": 1 / 5,
    "post_ffw_norm": 5**-1.5,
}


def hub_tensors(file: GgufFile, inner: str) -> dict[str, HubTensor]:
    """Returns every tensor of the file, under its name in a causal model's checkpoint. `inner` is the prefix there."""
    family, count = file.architecture.removesuffix("_moe"), block_count(file)
    embedding, layers, norm = (f"{inner}.{name}" for name in _LAYOUTS[family][:3])
    in_layer = _LAYOUTS[family][3]
    has_head = family == "nemotron_h" and file.setting(".nextn_predict_layers", 0)
    tensors: dict[str, HubTensor] = {}
    unknown = []
    for stored, entry in file.tensors.items():
        if not (block := _IN_BLOCK.fullmatch(stored)):
            table, prefix, short = {"token_embd": embedding, "output_norm": norm, "output": "lm_head"}, "", stored
        elif has_head and int(block[1]) == count:
            table, prefix, short = _NEMOTRON_HEAD, "mtp.layers.", block[2]
        else:
            table, prefix, short = in_layer if int(block[1]) < count else {}, f"{layers}.{block[1]}.", block[2]
        stem, _, suffix = short.rpartition(".")
        name = table.get(short) or (f"{table[stem]}.{suffix}" if stem in table and suffix in ("weight", "bias") else "")
        if not name or not entry.nbytes:
            unknown.append(stored)
        elif "{}" in name:
            tensors.update({prefix + name.format(index): one for index, one in enumerate(_experts(stored, entry))})
        else:
            tensors[prefix + name] = _restored(file, stored, stem or short)
    if unknown:
        raise no_place_for(file, unknown)
    return tensors


def no_place_for(file: GgufFile, names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{file.path} holds {listed(names)}, for which this {file.architecture} model has no place. "
        "Convert the checkpoint that is not quantised, and quantise it with llama-quantize."
    )


def _values(entry: TensorEntry, dtype: torch.dtype) -> Tensor:
    return read_values(entry, torch.float32 if entry.kind == "F32" else dtype)


def _experts(name: str, entry: TensorEntry) -> Iterator[HubTensor]:
    stack, rows = SharedBytes(entry), math.prod(entry.shape[1:-1])
    for index in range(entry.shape[0] if len(entry.shape) > 1 else 0):
        one = rows_of(entry, index * rows, rows)
        yield HubTensor(name, entry.kind, entry.shape[1:], partial(_values, one), partial(stack.expert, index))


def _restored(file: GgufFile, name: str, stem: str) -> HubTensor:
    entry, family = file.tensors[name], file.architecture.removesuffix("_moe")
    tensor = HubTensor(name, entry.kind, entry.shape, partial(_values, entry), partial(read_bytes, entry))
    count, width = math.prod(entry.shape), entry.shape[-1]

    def changed(shape: tuple[int, ...], change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> HubTensor:
        return HubTensor(name, entry.kind, shape, lambda _: change(read_values(entry, torch.float32)).view(shape))

    if stem == "ssm_a":
        shape = {"jamba": entry.shape, "kimi-linear": (1, 1, count, 1)}.get(family, (count,))
        return changed(shape, lambda A: A.double().neg().log().float())
    if stem.startswith("ssm_conv1d") and name.endswith(".weight"):
        return changed((count // width, 1, width))
    if stem in ("ssm_d", "ssm_norm"):
        return changed((count,))
    if family == "plamo2" and stem in _PLAMO_NORM_OFFSETS:
        return changed(entry.shape, lambda weight: weight - _PLAMO_NORM_OFFSETS[stem])
    if family == "nemotron_h" and stem in ("attn_q", "attn_k"):
        undo = partial(_halves_apart, head_dim=file.setting(".attention.key_length"))
        return replace(tensor, values=lambda dtype: undo(_values(entry, dtype)), codes=lambda: undo(read_bytes(entry)))
    if stem in ("attn_k_b", "attn_v_b"):
        return _joined_key_value(file, name.rpartition(stem)[0])
    return replace(tensor, codes=None) if stem == "attn_kv_b" else tensor  # attention reads its weight


def _halves_apart(rows: Tensor, head_dim: int) -> Tensor:
    """The converter interleaves the two halves of each head's rows, as for RoPE."""
    return rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).reshape(rows.shape)


def _joined_key_value(file: GgufFile, block: str) -> HubTensor:
    """The file holds the keys' part as (heads, rank, size), and the values' part as (heads, size, rank)."""
    names = f"{block}attn_k_b.weight", f"{block}attn_v_b.weight"
    key, value = map(file.shape, names)
    if len(key) != 3 or key[:2] != value[::2]:
        raise CheckpointError(f"In {file.path}, the shapes {key} and {value} of {' and '.join(names)} do not fit.")

    def values(dtype: torch.dtype) -> Tensor:
        keys, values = (read_values(file.tensors[name], dtype) for name in names)
        return torch.cat([keys.transpose(1, 2), values], dim=1).flatten(0, 1)

    return HubTensor(names[0], file.tensors[names[0]].kind, (key[0] * (key[2] + value[1]), key[1]), values)
