"""compressed-tensors and GPTQ checkpoints: those that our layers read, and those that transformers' quantisers do."""

import itertools
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import CompressedTensorsConfig, GPTQConfig
from transformers.quantizers import AutoHfQuantizer

from hub_upload.verify import verify
from modeling.loading.quantised.settings import for_transformers
from modeling.ops.linear.dequantise import dequantise

from ..tiny import TINY, random_ids, tiny_model
from .checkpoints import (
    SCHEMES,
    as_bytes,
    assert_same,
    compressed,
    edit_config,
    gptq,
    gptq_plamo,
    gptq_v2,
    load,
    packed,
    read,
    settings_of,
    write,
)

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
BY_LIBRARY = {
    "FP8": {"weights": {**FP8, "strategy": "tensor"}, "input_activations": {**FP8, "strategy": "tensor"}},
    "FP8 by channel": {"weights": {**FP8, "strategy": "channel"}},
    "compressed-tensors FP8 in blocks": {"weights": {**FP8, "strategy": "block", "block_structure": [128, 128]}},
    "compressed-tensors NVFP4": {
        "weights": {**FP4, "scale_dtype": torch.float8_e4m3fn},
        "input_activations": {**FP4, "dynamic": "local"},
    },
    "INT4": {"weights": {**INT4, "strategy": "channel", "group_size": None}},
    "INT4 with zero points": {"weights": {**INT4, "symmetric": False}},
}


@torch.no_grad()
def compressed_by_library(folder, scheme, targets=("re:.*_proj$",), **changes):
    """compressed-tensors rounds, packs and declares the weights. Returns those that it unpacks again, by module."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny_model("nemotron_h", hybrid_override_pattern="M-*", intermediate_size=144, **changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": {"targets": [*targets], **scheme}}))
    for name, tensor in model.named_parameters():
        if name.endswith("_zero_point") and not scheme["weights"].get("symmetric", True):
            tensor.random_(-8, 8)
        elif name.endswith("_scale"):  # NVFP4's are values of FP8
            tensor.copy_(torch.empty_like(tensor).uniform_(0.02, 0.08).to(torch.float8_e4m3fn))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {path: module.weight for path, module in model.named_modules() if hasattr(module, "quantization_scheme")}


@pytest.mark.parametrize("name", BY_LIBRARY)
def test_what_the_library_compressed_stays_packed_and_is_saved_as_it_was(tmp_path, name, caplog):
    weights = compressed_by_library(tmp_path, BY_LIBRARY[name])
    verify(tmp_path, headers_only=True)
    model, info = load(tmp_path, output_loading_info=True)
    assert not any(info.values())
    bits = BY_LIBRARY[name].get("input_activations", {}).get("num_bits")
    assert ("stays wide here" in caplog.text) == (bits == 4)
    assert {layer.rounds_inputs for layer in packed(model).values()} == {bits == 8}
    model(random_ids(1, 4))
    assert {path: layer.form.name for path, layer in packed(model).items()} == dict.fromkeys(weights, name)
    for path, layer in packed(model).items():
        tolerance = {"atol": 0, "rtol": 2**-7 if "NVFP4" in name else 1e-6}  # it unpacks NVFP4 in bfloat16
        torch.testing.assert_close(dequantise(layer.stored(), torch.float32), weights[path].float(), **tolerance)
    model.save_pretrained(tmp_path / "saved")
    assert as_bytes(read(tmp_path / "saved")) == as_bytes(read(tmp_path))
    assert settings_of(tmp_path / "saved") == settings_of(tmp_path)


@pytest.mark.parametrize(("name", "scheme"), list(zip(TINY, itertools.cycle(SCHEMES))))
def test_compressed_tensors(tmp_path, name, scheme):
    plain = compressed(tmp_path, name, scheme)
    verify(tmp_path, headers_only=True)
    model = load(tmp_path)
    assert_same(model, plain)
    assert packed(model)
    model.save_pretrained(tmp_path / "saved")
    assert as_bytes(read(tmp_path / "saved")) == as_bytes(read(tmp_path))


def test_a_config_as_an_argument_hands_the_checkpoint_to_the_library(tmp_path):
    pytest.importorskip("compressed_tensors")
    plain, ids = compressed(tmp_path, "nemotron_h-moe", "pack-quantized"), random_ids(2, 9)
    model = load(tmp_path, quantization_config=CompressedTensorsConfig())
    assert not packed(model)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(model.base_model(ids)[0], plain.base_model(ids)[0], atol=1e-4, rtol=0)
    model.save_pretrained(tmp_path / "used")
    dense = load(tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True))
    assert dense.backbone.layers[0].mixer.in_proj.weight.dtype == torch.float32
    for other in (dense, load(tmp_path / "saved"), load(tmp_path / "used")):
        torch.testing.assert_close(other(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("weights", "targets", "changes", "reason"),
    [
        ({**INT4, "num_bits": 8}, ["re:.*_proj$"], {}, "names a layout that they lack"),
        (INT4, ["re:.*_proj$", "Embedding"], {}, "embeddings is quantised"),
        (BY_LIBRARY["INT4"]["weights"], ["re:.*_proj$"], {"hidden_size": 36}, "no multiple of 8"),
    ],
)
def test_what_our_layers_lack_goes_to_the_library(tmp_path, weights, targets, changes, reason, caplog):
    expected = compressed_by_library(tmp_path, {"weights": weights}, targets, **changes)
    verify(tmp_path, headers_only=True)
    model = load(tmp_path)
    assert reason in caplog.text
    model(random_ids(1, 4))
    torch.testing.assert_close({path: model.get_submodule(path).weight for path in expected}, expected)


def declared(weights=INT4, **changes):
    keys = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    return {**keys, "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, **changes}


def test_which_configs_go_to_the_library():
    four_bits = {"quant_method": "gptq", "bits": 4, "group_size": -1}
    ours = [declared(), declared({**INT4, "actorder": "weight"}, sparsity_config={}), four_bits]
    theirs = [
        declared({**INT4, "actorder": "group"}),
        declared({**FP8, "strategy": "block", "block_structure": [64, 64]}, format="float-quantized"),
        declared({**FP8, "strategy": "tensor", "symmetric": False}, format="float-quantized"),
        declared(format="marlin-24"),
        declared(quantization_status="frozen"),
        declared(transform_config={"config_groups": {"v": {"type": "hadamard"}}}),
        declared(sparsity_config={"format": "sparse-24-bitmask"}),
        {**four_bits, "bits": 8},
        {**four_bits, "checkpoint_format": "marlin"},
        {**four_bits, "dynamic": {"+:.*down_proj": {"bits": 8}}},
    ]
    assert [keys for keys in ours + theirs if for_transformers(keys)] == theirs


def test_a_nan_scale_is_refused_whoever_reads_it(tmp_path):
    pytest.importorskip("compressed_tensors")
    compressed(tmp_path, "nemotron_h", "pack-quantized")
    tensors, name = read(tmp_path), "backbone.layers.1.mixer.up_proj.weight_scale"
    tensors[name][3, 1] = torch.nan
    write(tmp_path, tensors)
    for argument in (None, CompressedTensorsConfig()):
        with pytest.raises(ValueError, match=f"{name} holds NaN"):
            load(tmp_path, quantization_config=argument)


def test_the_library_gets_no_config_that_ignores_quantised_weights(tmp_path):
    pytest.importorskip("compressed_tensors")
    groups = {"group_0": {"targets": ["re:.*q_proj"], "weights": SCHEMES["float-quantized"][1]}}
    compressed(tmp_path, "nemotron_h", "float-quantized")
    edit_config(tmp_path, quantization_config=declared(format="float-quantized", config_groups=groups))
    with pytest.raises(ValueError, match="is quantised, but is not among"):
        load(tmp_path, quantization_config=CompressedTensorsConfig())


@pytest.mark.once
def test_a_float8_head_is_dequantised_and_a_saved_config_says_so(tmp_path):
    weights = compressed_by_library(tmp_path, BY_LIBRARY["FP8 by channel"], ["Linear"])
    load(tmp_path).save_pretrained(tmp_path / "saved")
    assert settings_of(tmp_path / "saved")["ignore"] == ["lm_head"]
    torch.testing.assert_close(read(tmp_path / "saved")["lm_head.weight"], weights["lm_head"])


@pytest.mark.once
def test_an_adapter_merges_in_place_and_the_weights_stay_frozen(tmp_path):
    compressed(tmp_path, "nemotron_h", "pack-quantized")
    model = get_peft_model(load(tmp_path), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    before = model(ids := random_ids(2, 9)).logits
    model.merge_adapter()
    torch.testing.assert_close(model(ids).logits, before, atol=1e-4, rtol=0)
    assert all(".lora_" in name for name, weight in model.named_parameters() if weight.requires_grad)


@pytest.mark.parametrize(
    ("encode", "changes"),
    [
        (gptq_v2, {"checkpoint_format": "gptq_v2", "desc_act": True}),
        (partial(gptq, group=48), {"group_size": 48}),  # 64 inputs have two such groups, which are not of 32
        (partial(gptq, group=2**20), {"group_size": -1}),
    ],
)
def test_gptq_in_order_needs_no_library(tmp_path, encode, changes):
    plain = gptq_plamo(tmp_path, encode=encode, **changes)
    model, ids = load(tmp_path), random_ids(2, 9)
    assert packed(model)
    torch.testing.assert_close(model(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)


def test_gptq_out_of_order_goes_to_the_library(tmp_path, monkeypatch, caplog):
    def asked(settings, **_):
        raise ImportError(f"The quantiser for {type(settings).__name__}")

    gptq_plamo(tmp_path)
    tensors, name = read(tmp_path), "model.layers.layers.1.mlp.down_proj.g_idx"
    write(tmp_path, {**tensors, name: tensors[name].roll(1)})
    monkeypatch.setattr(AutoHfQuantizer, "from_config", asked)
    with pytest.raises(ImportError, match="The quantiser for GPTQConfig"):
        load(tmp_path)
    assert f"{name} is not in order" in caplog.text


@pytest.mark.parametrize(
    "converted", [("_proj",), ("in_proj", "out_proj", "qkv_proj", "o_proj", "up_proj", "down_proj")]
)
def test_gptqmodel_reads_the_same_weights(tmp_path, converted):
    pytest.importorskip("gptqmodel")
    plain = gptq_plamo(tmp_path, converted)
    model = load(tmp_path, quantization_config=GPTQConfig(bits=4))
    assert_same(model, plain, 3e-2)
    model.save_pretrained(tmp_path / "saved")
    assert_same(load(tmp_path / "saved"), plain, 3e-2)


@torch.no_grad()
def test_rearranged_gptq_weights_are_not_saved(tmp_path):
    pytest.importorskip("gptqmodel")
    gptq_plamo(tmp_path, "up_proj")
    model = load(tmp_path, dtype=torch.bfloat16, quantization_config=GPTQConfig(bits=4))
    model(random_ids(1, 4))  # the CPU's kernel for bfloat16 repacks them
    with pytest.raises(ValueError, match="rearranged"):
        model.save_pretrained(tmp_path / "saved")
