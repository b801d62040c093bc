import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from ..tiny import TINY, random_ids, tiny_model
from .helpers import command, edit_json, fails

INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.0.feed_forward.experts.2.up_proj.weight"
PLAIN = "model.layers.1.self_attn.q_proj.weight"


def shard_of(folder, name):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][name]


def change(file, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(tensors)
    save_file(tensors, file)


def refused(folder, message):
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(folder)
    fails(message, "verify", folder, "--headers-only")
    fails(message, "export", folder, folder.with_name("out"))


def accepted(folder, model):
    command("verify", folder, "--headers-only")
    ids = random_ids(1, 5)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", [PLAIN, EXPERT, "lm_head.weight"])
def test_a_missing_tensor_stops_the_load_unless_allowed(source, tmp_path, name):
    shard = shard_of(source, name)
    want = {key: value.clone() for file in source.glob("*.safetensors") for key, value in load_file(file).items()}
    change(shard, lambda tensors: tensors.pop(name))
    refused(source, f"lacks {name}.*allow_missing_weights")
    AutoModelForCausalLM.from_pretrained(source, allow_missing_weights=True).save_pretrained(tmp_path / "filled")
    got = load_file(tmp_path / "filled" / "model.safetensors")
    assert [key for key in want if not torch.equal(got[key], want[key])] == [name]
    assert 0.01 < got[name].std() < 0.03


@pytest.mark.parametrize("name", [PLAIN, EXPERT])
def test_a_wrong_shape(source, name):
    change(shard_of(source, name), lambda tensors: tensors.update({name: torch.zeros(3, 5)}))
    refused(source, re.escape(f"{name} has shape (3, 5)"))
    if name == PLAIN:
        model = AutoModelForCausalLM.from_pretrained(source, ignore_mismatched_sizes=True)
        assert model.get_parameter(name).shape == (32, 32)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "cut short"),
        (lambda file: file.write_bytes(b""), "cut short"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "git lfs pull"),
        (lambda file: file.unlink(), "is missing"),
    ],
)
@pytest.mark.parametrize("position", [0, -1])
def test_a_damaged_shard(source, damage, message, position):
    shard = sorted(source.glob("*.safetensors"))[position]
    edit_json(source / "config.json", dtype=None)
    damage(shard)
    refused(source, f"{shard.name}.*{message}")


def test_a_shard_left_out_of_the_index(source):
    shard, weight_map = shard_of(source, PLAIN).name, json.loads((source / INDEX).read_text())["weight_map"]
    edit_json(source / INDEX, weight_map={name: file for name, file in weight_map.items() if file != shard})
    refused(source, f"index leaves out {shard}")


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_leave_its_folder(source, tmp_path, absolute):
    outside = shutil.copy(shard_of(source, PLAIN), tmp_path / "outside.safetensors")
    edit_json(source / INDEX, weight_map={PLAIN: str(outside) if absolute else "../outside.safetensors"})
    refused(source, "outside its folder")


def test_quantised_tensors_need_a_quantisation_config(source):
    packed = {f"{EXPERT}_packed": torch.zeros(48, 16, dtype=torch.uint8), f"{EXPERT}_scale": torch.ones(48, 1)}
    change(shard_of(source, EXPERT), lambda tensors: (tensors.pop(EXPERT), tensors.update(packed)))
    refused(source, "quantised weights.*quantization_config")
    edit_json(source / "config.json", quantization_config={"quant_method": "compressed-tensors"})
    command("verify", source, "--headers-only")


def test_a_quantiser_gets_its_checkpoint_and_gaps_are_still_found(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model("plamo2").save_pretrained(tmp_path / "plain")
    options = BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=options, device_map="cpu")
    model.save_pretrained(tmp_path / "4bit")
    command("verify", tmp_path / "4bit", "--headers-only")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "4bit", device_map="cpu")
    torch.testing.assert_close(again.state_dict(), model.state_dict())
    change(tmp_path / "4bit" / "model.safetensors", lambda tensors: tensors.pop("model.norm.weight"))
    refused(tmp_path / "4bit", "lacks model.norm.weight")


def test_an_adapter_folder_loads(tmp_path):
    peft, ids = pytest.importorskip("peft"), random_ids(1, 5)
    tiny_model("jamba").save_pretrained(tmp_path / "base")
    options = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(str(tmp_path / "base")), options)
    adapted.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")(ids)[0], adapted(ids)[0])


def test_the_commands_refuse_a_tensor_too_many(source):
    change(shard_of(source, PLAIN), lambda tensors: tensors.update({"model.layers.9.x.weight": torch.zeros(1)}))
    fails("holds model.layers.9.x.weight", "verify", source, "--headers-only")


@pytest.mark.parametrize("name", TINY)
def test_new_heads_and_stacked_experts_are_fine(tmp_path, name):
    model, ids = tiny_model(name), random_ids(1, 5)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    accepted(tmp_path / "stacked", model)
    model.save_pretrained(tmp_path / "whole")
    AutoModel.from_pretrained(tmp_path / "whole").save_pretrained(tmp_path / "inner")
    command("verify", tmp_path / "inner", "--headers-only")
    for auto in (AutoModelForSequenceClassification, AutoModelForCausalLM):
        inner = auto.from_pretrained(tmp_path / "inner").base_model
        torch.testing.assert_close(inner(ids).last_hidden_state, model.base_model(ids).last_hidden_state)


def test_a_tied_head_may_also_be_in_the_file(tmp_path):
    model = tiny_model("phi4flash")
    model.save_pretrained(tmp_path)
    head = model.get_input_embeddings().weight.detach().clone()
    change(tmp_path / "model.safetensors", lambda tensors: tensors.update({"lm_head.weight": head}))
    accepted(tmp_path, model)


def test_infinity_in_a_config(tmp_path):
    model = tiny_model("nemotron_h")
    model.save_pretrained(tmp_path)
    for infinity in (float("inf"), {"__float__": "Infinity"}):
        edit_json(tmp_path / "config.json", time_step_limit=[0.0, infinity])
        accepted(tmp_path, model)


def test_a_pickle_is_checked_and_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    model = tiny_model("jamba")
    model.config.save_pretrained(tmp_path)
    for extra, message in [({}, f"lacks {PLAIN}"), ({"x": Trap()}, "Weights only load failed")]:
        torch.save({k: v for k, v in model.state_dict().items() if k != PLAIN} | extra, tmp_path / "pytorch_model.bin")
        with pytest.raises(Exception, match=message):
            AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()
