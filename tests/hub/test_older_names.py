"""Checkpoints under names that the hub no longer uses are read, and saved under today's."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from modeling.loading.files import CheckpointError

from ..tiny import random_ids, tiny_model
from .helpers import command, edit_json, fails

FILE = "model.safetensors"
# From today's names to the older ones. Of the tiny Jamba's layers, the middle one is dense.
RENAMINGS = {
    "jamba": {
        r"\.b_layernorm": ".B_layernorm",
        r"\.c_layernorm": ".C_layernorm",
        "pre_ff_": "pre_moe_",
        r"\.1\.feed_forward": ".1.moe.experts.0",
        "feed_forward": "moe",
    },
    "kimi_linear": {r"\.mlp\.": ".block_sparse_moe."},
}
FIRST_JAMBA_KEYS = {"n_ctx": 4096, "calc_logits_for_entire_prompt": False, "mamba_inner_layernorms": True}


def write_older(name, folder):
    """Returns the model and its tensors under today's names."""
    model = tiny_model(name)
    model.save_pretrained(folder)
    today = older = {key: tensor.clone() for key, tensor in load_file(folder / FILE).items()}
    for pattern, replacement in RENAMINGS[name].items():
        before, older = older, {re.sub(pattern, replacement, key): tensor for key, tensor in older.items()}
        assert older.keys() != before.keys()
    save_file(older, folder / FILE, {"format": "pt"})
    if name == "jamba":
        edit_json(folder / "config.json", **FIRST_JAMBA_KEYS)
    return model, today


@pytest.mark.parametrize("stack_experts", [True, False])
@pytest.mark.parametrize("name", RENAMINGS)
def test_they_load_and_are_saved_under_todays_names(name, stack_experts, tmp_path):
    (model, today), ids = write_older(name, tmp_path), random_ids(2, 9)
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path, stack_experts=stack_experts, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
    loaded.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again" / FILE), today, atol=0, rtol=0)


@pytest.mark.parametrize("name", RENAMINGS)
@torch.no_grad()
def test_they_load_into_the_inner_model_and_from_disk(name, tmp_path):
    (model, _), ids = write_older(name, tmp_path), random_ids(2, 9)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(ids)[0], model.base_model(ids)[0])
    places = {f"model.{child}": "cpu" for child, _ in model.base_model.named_children()}
    places |= {"model.layers": "disk", "lm_head": "cpu"}
    offloaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    torch.testing.assert_close(offloaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", RENAMINGS)
def test_verify_accepts_them_and_still_finds_a_gap(name, tmp_path, capsys):
    write_older(name, tmp_path)
    command("verify", tmp_path, "--headers-only")
    assert "they fit the config" in capsys.readouterr().out
    tensors = load_file(tmp_path / FILE)
    del tensors[min(key for key in tensors if "moe" in key and "up_proj" in key)]
    save_file(tensors, tmp_path / FILE, {"format": "pt"})
    fails("lacks .*up_proj", "verify", tmp_path, "--headers-only")
    with pytest.raises(CheckpointError, match="lacks .*up_proj"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_verify_refuses_a_tensor_under_both_names(tmp_path):
    _, today = write_older("kimi_linear", tmp_path)
    save_file(today | load_file(tmp_path / FILE), tmp_path / FILE, {"format": "pt"})
    fails(r"holds model\.layers\.0\.block_sparse_moe", "verify", tmp_path, "--headers-only")
