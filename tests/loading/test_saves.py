"""A save keeps every tensor of its source, describes what it wrote, and leaves nothing stale."""

import copy
import json
import os
import pickle
import shutil
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BitsAndBytesConfig,
    FineGrainedFP8Config,
)

from ..hub.helpers import command, contents, edit_json, fails
from ..tiny import TINY, VARIANTS, close, random_ids, tiny_config, tiny_model
from ..tuning.conftest import fresh_accelerate  # noqa: F401
from ..tuning.helpers import trainer
from .checkpoints import (
    QUANTISED,
    WIDE_NEMOTRON,
    as_bytes,
    load,
    nvfp4,
    quantise,
    read,
    settings_of,
    with_unused,
    write,
)

NAMES = ["nemotron_h-moe", "kimi_linear", "kimi_k3", "puzzle", "bolt"]
IDS = random_ids(1, 6)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    parent = tmp_path_factory.mktemp("unused")
    for name in NAMES:
        with_unused(name, parent / name, shards=name in ("kimi_k3", "puzzle"))
    return parent


@pytest.fixture
def source(sources, name, tmp_path):
    return shutil.copytree(sources / name, tmp_path / "source")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def unused_of(folder):
    return as_bytes(load(folder).unused)


@pytest.mark.parametrize("name", NAMES)
def test_saves_in_place_keep_every_tensor_and_leave_no_stale_shard(source):
    want, before = read(source), config_of(source)
    changed = next(key for key in want if "embed" in key)
    for size in ("40KB", "1GB", "70KB"):
        model = load(source)
        assert model.unused and not model.unused.keys() & model.state_dict().keys()
        model.get_input_embeddings().weight.data += 1
        want[changed] += 1
        model.save_pretrained(source, max_shard_size=size)
        assert as_bytes(read(source)) == as_bytes(want) and config_of(source) == before
        assert (source / "model.safetensors").exists() != (source / "model.safetensors.index.json").exists()
    assert not [path for path in source.iterdir() if path.name.startswith((".", "part"))]


@pytest.mark.parametrize("name", ["puzzle", "bolt"])
@pytest.mark.parametrize("fate", ["removed", "overwritten"])
def test_the_tensors_outlast_the_sources_files_a_cast_and_a_copy(source, tmp_path, fate):
    want, model = unused_of(source), load(source, dtype=torch.float64)
    for file in source.glob("*.safetensors"):
        file.unlink() if fate == "removed" else file.write_bytes(b"another run")
    model = pickle.loads(pickle.dumps(copy.deepcopy(model.float())))
    assert torch.equal(model.generate(IDS, max_new_tokens=3, use_mtp=True), model.generate(IDS, max_new_tokens=3))
    model.bfloat16().save_pretrained(tmp_path / "saved")
    assert unused_of(tmp_path / "saved") == want
    assert {tensor.device.type for tensor in model.to("meta").unused.values()} == {"cpu"}


@pytest.mark.parametrize("name", ["kimi_k3", "bolt"])
def test_offloaded_weights_are_saved_in_place(source, tmp_path):
    want, prefix = as_bytes(read(source)), load(source).base_model_prefix
    places = {path: "cpu" for path, _ in load(source).named_modules() if path.rpartition(".")[0] == prefix}
    places |= {f"{prefix}.layers": "disk", "language_model.lm_head": "cpu"}
    model = load(source, device_map=places, offload_folder=tmp_path / "disk")
    with pytest.warns(UserWarning, match="offloaded"):
        model.save_pretrained(source, max_shard_size="60KB")
    assert as_bytes(read(source)) == want


@pytest.mark.parametrize("name", NAMES)
def test_every_class_keeps_the_tensors_of_the_others(source, tmp_path):
    want, before = as_bytes(read(source)), config_of(source)
    inner = AutoModel.from_pretrained(source)
    inner.save_pretrained(source)
    assert as_bytes(read(source)) == want and config_of(source) == before
    for auto in (AutoModelForSequenceClassification, AutoModelForTokenClassification):
        model = auto.from_pretrained(source, num_labels=3)
        model.save_pretrained(saved := tmp_path / auto.__name__)
        assert {key: value for key, value in as_bytes(read(saved)).items() if not key.startswith("score.")} == want
        assert config_of(saved)["architectures"] == [type(model).__name__]
        assert not any(auto.from_pretrained(saved, output_loading_info=True)[1].values())
        command("verify", saved, "--headers-only")
    inner.save_pretrained(tmp_path / "inner", keep_unused_tensors=False)
    assert config_of(tmp_path / "inner")["architectures"] == [type(inner).__name__]
    assert not any("lm_head" in key or key.startswith(inner.base_model_prefix) for key in read(tmp_path / "inner"))


@pytest.mark.parametrize("name", ["bolt"])
def test_an_inner_model_with_new_tokens_is_not_saved_as_the_causal_model_whose_head_lacks_them(source):
    inner, before = AutoModel.from_pretrained(source), read(source)
    inner.resize_token_embeddings(128, mean_resizing=False)
    inner.save_pretrained(source)
    assert config_of(source)["architectures"] == [type(inner).__name__] and read(source).keys() == before.keys()
    command("verify", source, "--headers-only")


def test_a_tied_head_is_not_kept_beside_an_embedding_that_trains(tmp_path):
    tiny_model("plamo2").save_pretrained(tmp_path)
    write(tmp_path, {**read(tmp_path), "lm_head.weight": read(tmp_path)["model.embed_tokens.weight"]})
    inner = AutoModel.from_pretrained(tmp_path)
    inner.get_input_embeddings().weight.data += 1
    inner.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path).lm_head.weight, inner.get_input_embeddings().weight)


def test_tensors_that_no_config_declares_are_reported_and_kept(tmp_path):
    tiny_model("jamba").save_pretrained(tmp_path)
    write(tmp_path, want := {**read(tmp_path), "value_head.weight": torch.ones(1, 32)})
    model, report = load(tmp_path, num_hidden_layers=2, output_loading_info=True)
    assert {"value_head.weight", "model.layers.2.mamba.D"} <= set(report["unexpected_keys"])
    model.save_pretrained(tmp_path / "saved")
    assert as_bytes(read(tmp_path / "saved")) == as_bytes(want)
    fails("keep_unused_tensors=False", "verify", tmp_path / "saved", "--headers-only")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("when", ["loading", "saving"])
def test_dropping_takes_an_argument_and_the_config_follows(source, tmp_path, when):
    model = load(source, keep_unused_tensors=when != "loading")
    model.save_pretrained(tmp_path / "lean", keep_unused_tensors=when != "saving")
    assert read(tmp_path / "lean").keys() == read(source).keys() - unused_of(source).keys()
    outer = config_of(tmp_path / "lean")
    text = outer.get("text_config", outer.get("llm_config", outer))
    assert "vision_config" not in outer and not any(text[key] for key in text if "mtp" in key or "nextn" in key)
    assert outer["architectures"] == config_of(source)["architectures"]
    close(load(tmp_path / "lean")(IDS).logits, model(IDS).logits)
    if when == "saving":  # the model itself has lost nothing
        model.save_pretrained(tmp_path / "whole")
        assert config_of(tmp_path / "whole") == config_of(source) and unused_of(tmp_path / "whole") == unused_of(source)


@pytest.mark.parametrize("name", ["kimi_k3", "bolt"])
@pytest.mark.filterwarnings("ignore:Merge lora module to 4-bit")
def test_a_merge_keeps_them_however_the_model_was_quantised(source, tmp_path):
    settings = [None, FineGrainedFP8Config(), BitsAndBytesConfig(load_in_4bit=True)]
    for number, each in enumerate(settings):
        model = load(source, quantization_config=each, device_map="cpu")
        model.save_pretrained(tmp_path / f"{number}-before")
        merged = get_peft_model(model, LoraConfig(r=2, target_modules=["o_proj"])).merge_and_unload()
        merged.save_pretrained(tmp_path / str(number))
        assert unused_of(tmp_path / str(number)) == unused_of(tmp_path / f"{number}-before") == unused_of(source)


def test_a_merge_dequantises_a_quantised_head_with_the_model(tmp_path):
    plain = tiny_model("nemotron_h-moe", **WIDE_NEMOTRON, num_nextn_predict_layers=1, mtp_loss_coef=0.5)
    quantise(plain, tmp_path, lambda module: module.endswith("_proj") and nvfp4).save_pretrained(tmp_path / "plain")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    merged = get_peft_model(load(tmp_path), LoraConfig(r=2, target_modules=["o_proj"])).merge_and_unload()
    merged.save_pretrained(tmp_path)
    torch.testing.assert_close(read(tmp_path), read(tmp_path / "plain"))
    assert not (tmp_path / "hf_quant_config.json").exists()


@pytest.mark.parametrize("name", ["kimi_k3", "bolt"])
def test_trainers_checkpoints_have_them_and_resume_without_complaint(source, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1}
    trainer(load(source), tmp_path / "run", **options).train()
    resumed = trainer(load(source), tmp_path / "again", **options)
    with mock.patch.object(transformers.trainer.logger, "warning") as warning:
        resumed.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    assert not [call for call in warning.call_args_list if "keys" in str(call)]
    assert unused_of(tmp_path / "again" / "checkpoint-2") == unused_of(source)


@pytest.mark.parametrize("name", ["bolt"])
def test_a_push_sends_them(source, tmp_path):
    model, sent = load(source), {}

    def upload(folder, repo_id, *_, **__):
        sent.update(repo=repo_id, tensors=as_bytes(read(folder)), config=config_of(folder))

    hub = mock.Mock(**{"create_repo.side_effect": lambda name, **_: mock.Mock(repo_id=name)})
    with mock.patch.multiple(transformers.modeling_utils, hf_api=lambda: hub, create_and_tag_model_card=mock.Mock()):
        model._upload_modified_files = upload
        model.save_pretrained(tmp_path / "mine", push_to_hub=True)
    assert sent == {"repo": "mine", "tensors": as_bytes(read(source)), "config": config_of(source)}


@pytest.mark.parametrize(
    "names", [["Plamo2ForConditionalGeneration"], ["AutoModelForCausalLM"], ["Plamo2ForCausalLM", "Mine"]]
)
def test_architectures_stay(tmp_path, names):
    tiny_model("plamo2").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=names)
    model = load(tmp_path)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert config_of(tmp_path)["architectures"] == model.config.architectures == names


@pytest.mark.parametrize("name", ["puzzle"])
def test_an_export_that_is_saved_in_place_stays_one(source, tmp_path, capsys):
    command("export", source, tmp_path / "out", "--link")
    before, model = contents(source), load(tmp_path / "out", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "out")
    model.save_pretrained(tmp_path / "elsewhere")
    command("verify", tmp_path / "out", "--headers-only")
    assert capsys.readouterr().out.endswith("\nok\n") and contents(source) == before
    assert "auto_map" not in config_of(tmp_path / "elsewhere")


@pytest.mark.parametrize("name", ["kimi_k3"])
def test_a_failed_save_leaves_the_earlier_checkpoint_whole(source):
    before, model = contents(source), load(source, dtype=torch.bfloat16)
    full_disk = mock.patch.object(
        transformers.modeling_utils, "safe_save_file", side_effect=[None, OSError("No space")]
    )
    with full_disk, pytest.raises(OSError, match="No space"):
        model.save_pretrained(source, max_shard_size="30KB")
    assert contents(source) == before and not (source / ".partial").exists()
    with pytest.raises(NotADirectoryError, match="Name a folder"):
        model.save_pretrained(source / "config.json")


def test_quantisation_files_stay_only_while_they_are_true(tmp_path):
    QUANTISED["nemotron_mixed"](tmp_path)
    files = {"hf_quant_config.json": '{"quantization": {"quant_algo": "NVFP4"}}', "quantize_config.json": "{}"}
    for name, text in {**files, "my_quant_config.json": "{}"}.items():
        (tmp_path / name).write_text(text)
    load(tmp_path).save_pretrained(tmp_path)
    adapted = load(tmp_path)
    adapted.add_adapter(LoraConfig(r=2, target_modules=["o_proj"]))
    adapted.save_pretrained(tmp_path / "adapter")
    load(tmp_path).dequantize().save_pretrained(tmp_path / "plain")
    assert files.keys() <= contents(tmp_path).keys() and not files.keys() & contents(tmp_path / "adapter").keys()
    load(tmp_path / "plain").save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("*quant*")] == ["my_quant_config.json"]


@pytest.mark.parametrize("case", ["nemotron_compressed", "k3_mxfp4"])
def test_a_quantization_config_of_none_leaves_the_checkpoints_own(case, tmp_path):
    plain = QUANTISED[case](tmp_path)
    for loader in (AutoModelForCausalLM, type(plain)):
        loader.from_pretrained(tmp_path, quantization_config=None).save_pretrained(tmp_path / "saved")
        assert settings_of(tmp_path / "saved") == settings_of(tmp_path)


def test_a_variant_replaces_only_its_own_files(tmp_path):
    model = tiny_model("jamba")
    model.save_pretrained(tmp_path, variant="half", max_shard_size="60KB")
    model.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("model.half-*"))) > 1
    model.save_pretrained(tmp_path, variant="half")
    assert {path.name for path in tmp_path.glob("model*")} == {"model.safetensors", "model.half.safetensors"}


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_follow_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        tiny_model("nemotron_h").save_pretrained(tmp_path / "saved", max_shard_size="60KB")
        next((tmp_path / "saved").glob("*.safetensors")).chmod(0o600)
        command("export", tmp_path / "saved", tmp_path / "exported")
        command("quantize", tmp_path / "saved", tmp_path / "small", "--format", "fp8")
        load(tmp_path / "small").save_pretrained(tmp_path / "saved")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*")} == {0o777 & ~umask}
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*/*")} == {0o666 & ~umask}


@pytest.mark.parametrize("name", ["jamba", "kimi_k3"])
@pytest.mark.parametrize(
    ("text", "end"), [("{}", 7), ("", 7), ('{"top_k": 3, "do_sample": true}', 7), ('{"eos_token_id": [4, 5]}', [4, 5])]
)
def test_a_generation_config_without_an_end_token_keeps_the_configs(tmp_path, name, text, end):
    tiny_model(name, eos_token_id=7).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(text)
    assert load(tmp_path).generation_config.eos_token_id == end


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_generation_config_is_read_as_windows_saves_it_and_a_damaged_one_is_named(tmp_path, encoding):
    tiny_model("jamba", eos_token_id=7).save_pretrained(tmp_path)
    (path := tmp_path / "generation_config.json").write_text('{"eos_token_id": [4, 5]}\r\n', encoding)
    assert load(tmp_path).generation_config.eos_token_id == [4, 5]
    path.write_text('{"max_new_tokens": 3}', encoding)
    settings = load(tmp_path).generation_config
    assert (settings.eos_token_id, settings.max_new_tokens) == (7, 3)
    for text in ('{"eos_token_id": 4,}', "[4]", '{"eos_token_id": ["4"]}'):
        path.write_text(text)
        with pytest.raises(ValueError, match="generation_config.json.*(Mend it|without quotes)"):
            load(tmp_path)
    own = transformers.GenerationConfig(eos_token_id=9)
    assert load(tmp_path, generation_config=own).generation_config.eos_token_id == 9


@pytest.mark.parametrize("name", [*TINY, *list(VARIANTS)[:1]])
def test_a_cast_gives_the_dtypes_and_values_of_loading_in_that_dtype(name):
    model = tiny_model(name)
    model.train()(IDS, labels=IDS).loss.backward()
    for dtype in (torch.bfloat16, torch.float16):
        built = AutoModelForCausalLM.from_config(tiny_config(name), dtype=dtype)
        built.load_state_dict(model.state_dict())
        cast = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules="all-linear")).double().to(dtype).unload()
        torch.testing.assert_close(cast.state_dict(), built.state_dict(), atol=0, rtol=0)
    wide = [key for key, weight in model.bfloat16().named_parameters() if weight.dtype == torch.float32]
    assert any("A_log" in key for key in wide)
    assert all(weight.grad is None or weight.grad.dtype == weight.dtype for weight in model.parameters())
    assert {weight.device.type for weight in model.to("meta", torch.float16).parameters()} == {"meta"}
