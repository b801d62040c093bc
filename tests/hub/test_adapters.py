"""`export`, `quantize` and `verify` on an adapter's folder. The expected logits are those of the unmerged adapter."""

import json
import shutil
import sys

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from hub_upload import shards

from ..snippets import ROOT
from ..tiny import close, random_ids, tiny_model
from .conftest import TOKENIZER_WRITERS
from .helpers import command, contents, edit_json, fails, put_in_cache, run

pytestmark = pytest.mark.once
IDS = random_ids(2, 9)
ENDS = ["embed_tokens", "lm_head"]


def everywhere(model):
    stacks = {".".join(name.split(".")[-2:]) for name, weight in model.named_parameters() if ".experts." in name}
    return {"target_modules": "all-linear", "target_parameters": sorted(s for s in stacks if s.startswith("experts"))}


def adapt(model, folder, **options):
    """Saves an adapter in which everything that trains has changed. Returns its logits."""
    adapted = get_peft_model(model, LoraConfig(r=2, lora_alpha=6, **options or everywhere(model)))
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
            weight.add_(0.05 * torch.randn_like(weight))
        adapted.save_pretrained(folder)
        return adapted.eval()(IDS).logits


def logits(folder, auto=AutoModelForCausalLM):
    return auto.from_pretrained(folder, trust_remote_code=False)(IDS).logits


def settings(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def adapter(source, tmp_path):
    adapt(AutoModelForCausalLM.from_pretrained(source), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("name", TOKENIZER_WRITERS)
def test_an_export_of_an_adapter_is_the_merged_model(name, sources, tmp_path):
    expected = adapt(AutoModelForCausalLM.from_pretrained(sources[name]), tmp_path / "adapter")
    command("export", tmp_path / "adapter", tmp_path / "merged")
    command("upload", tmp_path / "merged", "org/name", "--dry-run", "--headers-only")
    close(logits(tmp_path / "merged"), expected)
    assert not torch.allclose(logits(sources[name]), expected, atol=0.01)
    files = contents(tmp_path / "merged")
    assert {"LICENSE.txt", "README.source.md", "README.adapter.md", "tokenizer_config.json"} <= files.keys()
    assert not any(name.startswith("adapter") for name in files)


KINDS = {
    "dora": ("jamba", {"target_modules": "all-linear", "use_dora": True}),
    "patterns": ("jamba", {"target_modules": r".*\.(in|x)_proj", "use_rslora": True, "rank_pattern": {"x_proj": 4}}),
    "one stack": ("jamba", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    "routers": ("nemotron_h-moe", {"target_modules": ["gate", "in_proj"]}),
    "saved routers": ("kimi_linear", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
    "a saved block": ("nemotron_h-moe", {"target_modules": ["up_proj"], "modules_to_save": ["layers.1.mixer"]}),
    "biases": ("phi4flash", {"target_modules": ["Wqkv"], "bias": "all"}),
    "lora_bias": ("phi4flash", {"target_modules": ["Wqkv"], "lora_bias": True}),
    "a tied head": ("phi4flash", {"target_modules": ["lm_head"]}),
    "a tied embedding": ("phi4flash", {"target_modules": ["embed_tokens"]}),
    "a saved embedding": ("phi4flash", {"target_modules": ["fc1"], "modules_to_save": ["embed_tokens"]}),
    "a padded head": ("plamo2", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}),
    "tied copies": ("phi4flash", {"target_modules": ["fc1"], "modules_to_save": ENDS, "ensure_weight_tying": True}),
    "tied factors": ("phi4flash", {"target_modules": ENDS, "ensure_weight_tying": True}),
    "tied tokens": ("phi4flash", {"target_modules": ["fc1"], "trainable_token_indices": IDS[0, :3].tolist()}),
    "tokens": ("jamba", {"target_modules": ["x_proj"], "trainable_token_indices": IDS[0, :3].tolist()}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_lora_merges(kind, tmp_path):
    name, options = KINDS[kind]
    tiny_model(name, vocab_size=100).save_pretrained(tmp_path / "base")
    expected = adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter", **options)
    command("export", tmp_path / "adapter", tmp_path / "merged")
    close(logits(tmp_path / "merged"), expected)
    if name == "phi4flash":
        assert settings(tmp_path / "merged").get("tie_word_embeddings", True) != kind.startswith("a ")


@pytest.mark.parametrize("name, loading", [("kimi_linear", {"stack_experts": False}), ("bolt", {"mtp_loss_coef": 1.0})])
def test_adapters_on_separate_experts_and_on_the_drafting_head_merge(name, loading, tmp_path):
    tiny_model(name, **{key: loading[key] for key in loading if "mtp" in key}).save_pretrained(tmp_path / "base")
    if name == "bolt":
        edit_json(
            tmp_path / "base/config.json", llm_config={**settings(tmp_path / "base")["llm_config"], "mtp_loss_coef": 0}
        )
    adapt(model := AutoModelForCausalLM.from_pretrained(tmp_path / "base", **loading), tmp_path / "adapter")
    command("export", tmp_path / "adapter", tmp_path / "merged")

    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", **loading)
    expected = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().state_dict()
    assert any(("mtp." if name == "bolt" else "experts.3.") in key and "lora_" in key for key in model.state_dict())
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged", **loading).state_dict(), expected)


@pytest.mark.parametrize("name", ["phi4flash", "kimi_k3", "plamo2"])
def test_added_tokens_and_the_adapters_own_tokenizer_come_along(name, sources, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(sources[name]), AutoTokenizer.from_pretrained(sources[name])
    tokenizer.add_tokens(["<added>"])
    tokenizer.chat_template = "{{ messages[0].content }}<added>"
    tokenizer.save_pretrained(tmp_path / "adapter")
    model.resize_token_embeddings(2051, mean_resizing=False)
    expected = adapt(model, tmp_path / "adapter")
    command("export", tmp_path / "adapter", tmp_path / "merged")
    close(logits(tmp_path / "merged"), expected)
    chat, merged = [{"role": "user", "content": "a"}], AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert merged.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)


@pytest.mark.parametrize("name", ["jamba", "kimi_k3"])
def test_a_classifiers_adapter_gives_a_classifier(name, sources, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(sources[name], num_labels=3)
    expected = adapt(model, tmp_path / "adapter", target_modules="all-linear", task_type="SEQ_CLS")
    command("export", tmp_path / "adapter", tmp_path / "merged")
    command("verify", tmp_path / "merged", "--headers-only")
    close(logits(tmp_path / "merged", AutoModelForSequenceClassification), expected)


def test_a_bfloat16_base_is_rounded_once_and_keeps_its_other_tensors(tmp_path):
    tiny_model("jamba").bfloat16().save_pretrained(tmp_path / "base")
    adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter", target_modules=["q_proj"])
    command("export", tmp_path / "adapter", tmp_path / "merged")
    expected, name = load_file(tmp_path / "base/model.safetensors"), "model.layers.1.self_attn.q_proj.weight"
    A, B = (tensor for _, tensor in sorted(load_file(tmp_path / "adapter/adapter_model.safetensors").items()))
    expected[name] = (expected[name].float() + B @ A * 3).bfloat16()
    torch.testing.assert_close(load_file(tmp_path / "merged/model.safetensors"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("form", ["fp8", "nvfp4"])
def test_quantising_an_adapter_equals_quantising_its_export(form, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 200_000)
    command("export", adapter, tmp_path / "merged")
    for source in (adapter, tmp_path / "merged"):
        command("quantize", source, tmp_path / f"{source.name}-small", "--format", form)
    assert len(list(tmp_path.glob("merged/*.safetensors"))) > 2
    assert torch.equal(logits(tmp_path / "adapter-small"), logits(tmp_path / "merged-small"))


def test_verify_checks_an_adapter_and_upload_asks_for_an_export(adapter, source, capsys):
    command("verify", adapter, "--headers-only")
    assert f"before publishing it: it is an adapter for {source}" in capsys.readouterr().out
    fails("is not an export: it is an adapter", "upload", adapter, "org/name", "--dry-run", "--headers-only")


@pytest.mark.slow
def test_verify_runs_the_merged_model(adapter, source, tmp_path, capsys):
    command("export", adapter, tmp_path / "merged")
    losses = []
    for folder in (adapter, tmp_path / "merged", source):
        command("verify", folder)
        losses.append([line for line in capsys.readouterr().out.splitlines() if line.startswith(("run", "loss"))])
    assert losses[0] == losses[1] != losses[2]


def test_a_base_that_has_moved_or_is_quantised_is_named_by_the_option(adapter, source, tmp_path):
    command("export", adapter, tmp_path / "expected")
    command("quantize", source, tmp_path / "small", "--format", "fp8")
    for base, message in [("/gone/base", "was not found"), (None, "names no base"), (tmp_path / "small", "quantised")]:
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=base and str(base))
        assert "--base" in fails(message, "export", adapter, tmp_path / "merged")
    command("export", adapter, tmp_path / "merged", "--base", source)
    assert contents(tmp_path / "merged") == contents(tmp_path / "expected")


def test_an_adapter_and_its_base_come_from_the_hub(adapter, source, tmp_path, monkeypatch):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/base")
    for folder, repo in ((source, "org/base"), (adapter, "org/adapter")):
        put_in_cache(folder, tmp_path / "hub", repo)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    command("export", "org/adapter", tmp_path / "merged")
    command("export", adapter, tmp_path / "expected", "--base", source)
    assert torch.equal(logits(tmp_path / "merged"), logits(tmp_path / "expected"))
    assert "base_model: org/base" in (tmp_path / "merged/README.md").read_text()


def test_a_folder_with_a_model_and_an_adapter_is_merged_only_on_request(adapter, source, tmp_path, capsys):
    command("export", adapter, tmp_path / "expected")
    shutil.copytree(adapter, source, dirs_exist_ok=True, ignore=shutil.ignore_patterns("README.md"))
    shutil.copy(source / "config.json", adapter)
    command("export", source, tmp_path / "plain")
    assert "The adapter is left out" in capsys.readouterr().out
    assert not torch.equal(logits(tmp_path / "plain"), logits(tmp_path / "expected"))
    for number, arguments in enumerate([(source, "--base", source), (adapter,)]):
        command("export", arguments[0], tmp_path / str(number), *arguments[1:])
        assert torch.equal(logits(tmp_path / str(number)), logits(tmp_path / "expected"))


def test_what_cannot_be_merged_is_refused_and_nothing_is_written(adapter, source, sources, tmp_path):
    target, config, file = tmp_path / "merged", adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    fails("would replace the source", "export", adapter, source, "--force")
    fails("--link is for weights", "export", adapter, target, "--link")
    fails("--code-only would leave out", "export", adapter, target, "--code-only")
    fails("--base is for an adapter", "export", source, target, "--base", source)
    fails("does not fit .* --base", "export", adapter, target, "--base", sources["kimi_linear"])
    before, tensors = config.read_text(), {key: tensor.clone() for key, tensor in load_file(file).items()}
    for key, value, message in [
        ("init_lora_weights", "pissa", "`init_lora_weights` 'pissa'"),
        ("r", 3, "mismatch"),
        ("r", "2", "`r` '2'"),
    ]:
        edit_json(config, **{key: value})
        fails(message, "export", adapter, target)
        config.write_text(before)
    first = min(tensors)
    for changed, message in [
        ({key: tensors[key] for key in tensors if key != first}, "lacks .*lora_A"),
        ({**tensors, first: tensors[first] * torch.nan}, "holds NaN"),
        ({**tensors, "base_model.model.extra.weight": torch.ones(1)}, "holds extra.weight"),
    ]:
        save_file(changed, file)
        fails(message, "export", adapter, target)
    file.write_bytes(file.read_bytes()[:-1])
    fails("is cut short", "export", adapter, target)
    get_peft_model(tiny_model("jamba"), IA3Config(target_modules=["x_proj"], feedforward_modules=[])).save_pretrained(
        adapter
    )
    fails("`peft_type` 'IA3'", "export", adapter, target)
    assert {path.name for path in tmp_path.iterdir()} == {"adapter", "source"}


MEASURE = """
import re, sys
import peft
from hub_upload import cli, export, shards

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

shards.SHARD_BYTES, before = 2**24, peak()
cli.main(["export", "adapter", "merged"])
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_merging_holds_less_than_one_layers_experts(tmp_path):
    sizes = {"hidden_size": 512, "moe_latent_size": None, "moe_intermediate_size": 1024, "n_routed_experts": 64}
    tiny_model("nemotron_h-moe", **sizes).save_pretrained(tmp_path / "base")
    adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    growth = int(run(sys.executable, "-c", MEASURE, cwd=tmp_path, PYTHONPATH=str(ROOT)).split()[-1])
    assert growth < 64 * 512 * 1024 * 4 < (tmp_path / "base/model.safetensors").stat().st_size / 4
