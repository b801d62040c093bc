"""The checkpoints that our quantised layers read, with no other library."""

import copy
import json
import re
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AwqConfig, BitsAndBytesConfig

from hub_upload.verify import verify
from modeling.core.cache import CACHE_KEY

from ..ops.compare import DEVICE
from ..tiny import random_ids, tiny_model, using
from .checkpoints import QUANTISED, as_bytes, assert_same, edit_config, fp8, load, quantise, read, write


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in QUANTISED}
    return {name: (folder, QUANTISED[name](folder)) for name, folder in folders.items()}


@pytest.fixture(params=QUANTISED)
def case(request, published):
    return published[request.param]


def test_generates_as_dequantised_and_saves_what_it_read(case, tmp_path):
    folder, plain = case
    model, info = load(folder, output_loading_info=True)
    assert not any(info.values())
    assert_same(model, plain)
    assert as_bytes(model.state_dict() | model.unused) == as_bytes(read(folder))
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert as_bytes(read(tmp_path)) == as_bytes(read(folder))
    assert_same(load(tmp_path), plain)
    for place in (folder, tmp_path):
        verify(place, headers_only=True)

    def settings(place):
        config = json.loads((place / "config.json").read_text())
        beside = [json.loads(file.read_text()) for file in place.glob("hf_quant_config.json")]
        return config.get("text_config", config).get("quantization_config"), beside

    assert settings(tmp_path) == settings(folder)


@pytest.mark.once
def test_half_precision_leaves_the_quantised_tensors(case):
    folder, plain = case
    quantised = {name: t for name, t in read(folder).items() if t.itemsize <= 2 or "weight_scale" in name}
    ids = random_ids(2, 9)
    for model in (load(folder, dtype=torch.bfloat16), copy.deepcopy(load(folder)).to(torch.bfloat16)):
        assert as_bytes({name: t for name, t in model.state_dict().items() if name in quantised}) == as_bytes(quantised)
        assert (model(ids).logits - plain(ids).logits).abs().median() < 0.05


def test_inner_model_and_dequantize(case, tmp_path):
    folder, plain = case
    ids = random_ids(2, 9)
    torch.testing.assert_close(AutoModel.from_pretrained(folder)(ids)[0], plain.base_model(ids)[0], atol=1e-4, rtol=0)
    load(folder).dequantize().save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(load(tmp_path).state_dict(), plain.state_dict())


def test_offloaded(case, tmp_path):
    folder, plain = case
    size = sum(t.nbytes for t in read(folder).values())
    fitting = load(folder, device_map="auto", max_memory={"cpu": int(1.3 * size)})
    assert not any(p.is_meta for p in fitting.parameters())  # it is placed by its quantised size
    model = load(folder, device_map="auto", max_memory={"cpu": size * 3 // 4}, offload_folder=tmp_path / "disk")
    assert any(p.is_meta and p.dtype != torch.float32 for p in model.parameters())
    assert_same(model, plain)
    model.save_pretrained(tmp_path / "saved")
    assert as_bytes(read(tmp_path / "saved")) == as_bytes(read(folder))
    with pytest.raises(ValueError, match="cannot be dequantised while offloaded"):
        model.dequantize()


@pytest.mark.once
def test_lora_trains_as_on_the_dequantised_weights(case, tmp_path):
    folder, _ = case
    ids, gradients = random_ids(4, 16), []
    for base in (load(folder).dequantize(), load(folder)):
        torch.manual_seed(0)
        config = LoraConfig(target_modules=["in_proj", "up_proj", "down_proj", "w1", "w2"], init_lora_weights=False)
        model = get_peft_model(base, config).train()
        model(ids, labels=ids).loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    model.save_pretrained(tmp_path)
    merged = PeftModel.from_pretrained(load(folder), tmp_path).merge_and_unload()
    assert_same(merged, model.eval(), 1e-3)
    assert not hasattr(merged.config, "quantization_config")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "AWQ gemv"),
        ({"quant_method": "awq", "bits": 8}, "AWQ gemm in 8 bits"),
        ({"quant_method": "fp8", "weight_block_size": [96, 96]}, "FP8 in blocks of .96, 96"),
        ({"quant_method": "something-new"}, "something-new"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "ModelOpt INT4_AWQ"),
        ({"group_size": 64, "bits": 4}, "group_size"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, settings, named):
    tiny_model("jamba").save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    for reader in (load, verify):
        with pytest.raises(ValueError, match=f"{named}.* is not supported"):
            reader(tmp_path)


def test_other_requests_are_refused(published, tmp_path):
    tiny_model("jamba").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="AwqConfig while loading is not supported.*hybridlm quantize"):
        load(tmp_path, quantization_config=AwqConfig())
    with pytest.raises(ValueError, match="quantised already"):
        load(published["nemotron_fp8"][0], quantization_config=BitsAndBytesConfig(load_in_4bit=True))


UP = "backbone.layers.1.mixer.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.weight_scale"), "has weight (F8_E4M3"),
        (lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].float()}), "weight (F32"),
        (lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(32)}), "pre_quant_scale"),
        (lambda t: t.update({f"{UP}.weight_scale": torch.ones(32, 1)}), "weight_scale (F32 [32, 1])"),
        (lambda t: t.update({f"{UP}.weight_scale_inv": t.pop(f"{UP}.weight_scale").repeat(2, 1)}), "_inv (F32 [2, 1])"),
        (lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"][:40]}), "(40, 32), but the config gives (48, 32)"),
    ],
)
def test_damaged_tensors_are_refused(tmp_path, change, message):
    QUANTISED["nemotron_fp8"](tmp_path)
    change(tensors := read(tmp_path))
    write(tmp_path, tensors)
    for reader in (load, verify):
        with pytest.raises(ValueError, match=re.escape(message)):
            reader(tmp_path)


@pytest.mark.parametrize(
    ("name", "part", "bad"),
    [
        ("nemotron_fp8", "weight_scale", torch.inf),
        ("nemotron_fp8_blocks", "weight_scale_inv", torch.nan),
        ("nemotron_nvfp4", "weight_scale", torch.nan),
        ("nemotron_nvfp4", "weight_scale_2", torch.nan),
        ("k3_mxfp4", "weight_scale", 255),
        ("kimi_awq", "scales", torch.nan),
        ("nemotron_compressed", "weight_global_scale", torch.nan),
        ("gptq_plamo", "scales", torch.inf),
    ],
)
def test_a_scale_that_is_not_finite_is_refused_by_name(published, name, part, bad, tmp_path):
    folder = shutil.copytree(published[name][0], tmp_path / "damaged")
    tensors = read(folder)
    damaged = max(key for key in tensors if key.endswith(f".{part}"))
    tensors[damaged].view(-1)[-1] = bad
    write(folder, tensors)
    with pytest.raises(ValueError, match=f"the scale {damaged} holds NaN"):
        load(folder)


@pytest.mark.parametrize("part", ["scales", "qzeros"])
def test_awq_tensors_of_the_wrong_shape_are_refused(published, part, tmp_path):
    folder = shutil.copytree(published["kimi_awq"][0], tmp_path / "damaged")
    tensors, module = read(folder), "model.layers.0.self_attn.q_proj"
    write(folder, {**tensors, f"{module}.{part}": tensors[f"{module}.{part}"][1:].clone()})
    with pytest.raises(ValueError, match=rf"{module} has .*{part} \(\w+ \[3, "):
        load(folder)


MIXER = "backbone.layers.{}.mixer.{}".format


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("nemotron_compressed", MIXER(0, "in_proj.weight_scale")),
        ("nemotron_compressed", MIXER(1, "experts.3.up_proj.weight_scale")),
        ("nemotron_compressed", MIXER(1, "experts.3.up_proj.weight_global_scale")),
        ("nemotron_compressed", MIXER(2, "q_proj.weight_scale")),
        ("nemotron_compressed", MIXER(2, "q_proj.weight_zero_point")),
        ("gptq_plamo", "model.layers.layers.0.mlp.down_proj.scales"),
        ("gptq_plamo", "model.layers.layers.0.mlp.down_proj.qzeros"),
    ],
)
def test_a_missing_or_misshapen_scale_is_refused_by_name(published, name, tensor, tmp_path):
    """Twice as many scales would divide the matrix too, so only the config's group size tells that they are wrong."""
    folder = shutil.copytree(published[name][0], tmp_path / "damaged")
    tensors = read(folder)
    whole = tensors.pop(tensor)
    doubled = torch.cat([whole, whole], dim=0 if name == "gptq_plamo" else -1)
    for damaged, fault in ((tensors, "is missing"), ({**tensors, tensor: doubled}, "must")):
        write(folder, damaged)
        for reader in (load, verify):
            with pytest.raises(ValueError, match=f"{tensor} {fault}"):
                reader(folder)


def test_a_divisor_of_zero_is_refused(published, tmp_path):
    folder = shutil.copytree(published["nemotron_compressed"][0], tmp_path / "damaged")
    name = MIXER(1, "experts.0.down_proj.weight_global_scale")
    write(folder, {**read(folder), name: torch.zeros(1)})
    with pytest.raises(ValueError, match=f"{name} is 0"):
        load(folder)


def test_the_side_file_names_another_format(tmp_path):
    QUANTISED["nemotron_fp8"](tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    for reader in (load, verify):
        with pytest.raises(ValueError, match="W4A8_AWQ"):
            reader(tmp_path)


def test_a_float8_head_is_dequantised(tmp_path):
    plain = quantise(tiny_model("nemotron_h"), tmp_path, lambda module: module == "lm_head" and fp8)
    torch.testing.assert_close(load(tmp_path).lm_head.weight, plain.lm_head.weight)


def test_only_projections_can_be_quantised(tmp_path):
    quantise(tiny_model("jamba"), tmp_path, lambda module: module.endswith("router") and fp8)
    with pytest.raises(ValueError, match="router is in FP8"):
        load(tmp_path)


@pytest.mark.once
@pytest.mark.parametrize("name", ["k3_mxfp4", "nemotron_mixed"])
def test_the_step_kernels(published, name, passes):
    folder, plain = published[name]
    model, ids = load(folder).to(DEVICE), random_ids(1, 5)
    with torch.no_grad():
        with using("torch"):
            cache = model(ids[:, :4].to(DEVICE))[CACHE_KEY]
        with using("triton"):
            logits = model(ids[:, 4:].to(DEVICE), cache=cache).logits
    assert [(shape.decodes, shape.prefills) for shape in passes] == [(1, 0)]
    torch.testing.assert_close(logits.cpu(), plain(ids).logits[:, 4:], atol=1e-4, rtol=0)
