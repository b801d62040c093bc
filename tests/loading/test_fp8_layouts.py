"""The FP8 layouts of ModelOpt and of transformers, and formats that occur only in unused parts of a checkpoint."""

import json

import pytest
import torch

from modeling.loading.files import CheckpointError

from ..hub.helpers import command, edit_json
from ..ops.compare import DEVICE
from ..tiny import close, random_ids, tiny_model, using
from . import checkpoints
from .checkpoints import as_bytes, assert_same, load, packed, quantise, read, with_unused, write

IDS = random_ids(1, 5)
SIZES = {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 160, "moe_latent_size": 32}


def weight_only(weight):
    parts, values = checkpoints.fp8(weight)
    return {"weight": parts["weight"], "weight_scale": parts["weight_scale"]}, values


def in_blocks_with_four_axes(weight):
    parts, values = checkpoints.fp8_in_blocks(weight)
    return {"weight": parts["weight"], "weight_scale": parts["weight_scale_inv"][:, None, :, None].clone()}, values


def for_each_tensor(shape, **more):
    def encode(weight):
        parts, values = checkpoints.fp8(weight)
        scales = {"weight_scale_inv": parts["weight_scale"].view(shape), **more}
        return {"weight": parts["weight"], **{name: scale.clone() for name, scale in scales.items()}}, values

    return encode


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


PER_TENSOR = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "dynamic"}
LAYOUTS = {
    "W8A16_FP8": (weight_only, modelopt("W8A16_FP8")),
    "FP8_PB_WO": (in_blocks_with_four_axes, modelopt("fp8_pb_wo")),
    "MXFP8": (checkpoints.mxfp8, modelopt("MXFP8", group_size=32)),
    "transformers": (for_each_tensor((1, 1)), PER_TENSOR),
    "static": (for_each_tensor((), activation_scale=torch.ones(())), PER_TENSOR | {"activation_scheme": "static"}),
}


def written(layout, folder):
    encode, settings = LAYOUTS[layout]
    return quantise(tiny_model("nemotron_h-moe", **SIZES), folder, lambda m: m.endswith("_proj") and encode, settings)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_generates_as_dequantised_and_is_saved_and_exported_as_it_was_read(layout, tmp_path):
    plain = written(layout, source := tmp_path / "source")
    model, report = load(source, output_loading_info=True)
    assert not any(report.values()) and any(".experts." in path for path in packed(model))
    assert {layer.rounds_inputs for layer in packed(model).values()} == {layout in ("transformers", "static")}
    assert_same(model, plain)
    model.save_pretrained(tmp_path / "saved")
    command("export", tmp_path / "saved", tmp_path / "out")
    assert as_bytes(read(tmp_path / "out")) == as_bytes(read(source))
    assert checkpoints.settings_of(tmp_path / "out") == LAYOUTS[layout][1]
    close(load(tmp_path / "out").dequantize()(IDS).logits, plain(IDS).logits)


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize("layout", ["FP8_PB_WO", "MXFP8", "transformers"])
@torch.no_grad()
def test_the_kernels_read_it(layout, tmp_path, passes):
    plain = written(layout, tmp_path)
    with using("triton"):
        logits = load(tmp_path).to(DEVICE)(IDS[:, :1].to(DEVICE), use_cache=True).logits
    assert passes
    close(logits.cpu(), plain(IDS[:, :1]).logits)


def declared_by_modelopt(module):
    return modelopt("MIXED_PRECISION", quantized_layers={module: {"quant_algo": "W4A8_MXFP4_FP8"}})


def declared_by_compressed_tensors(module):
    group = {"targets": [f"re:{module}.*"], "weights": {"num_bits": 3, "type": "int", "strategy": "channel"}}
    keys = {"format": "pack-quantized", "quantization_status": "compressed", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", **keys}


@pytest.mark.parametrize(
    "declare", [declared_by_modelopt, declared_by_compressed_tensors, lambda _: {"quant_method": "hqq"}]
)
@pytest.mark.parametrize(
    ("name", "module"),
    [("nemotron_h-moe", "mtp.layers.0.mixer.q_proj"), ("bolt", "vision_model.layers.0.q_proj")],
)
def test_a_format_in_an_unused_part_alone_does_not_refuse_the_model(name, module, declare, tmp_path):
    plain = with_unused(name, source := tmp_path / "source")
    codes = {"weight": torch.ones(8, 3, dtype=torch.int8), "weight_scale": torch.ones(8, 1)}
    write(source, want := read(source) | {f"{module}.{part}": tensor for part, tensor in codes.items()})
    edit_json(source / "config.json", quantization_config=declare(module))
    close((model := load(source))(IDS).logits, plain(IDS).logits)
    model.save_pretrained(tmp_path / "saved")
    command("export", tmp_path / "saved", tmp_path / "out")
    assert as_bytes(read(tmp_path / "out")) == as_bytes(want)
    assert checkpoints.settings_of(tmp_path / "out") == declare(module)
    model.save_pretrained(tmp_path / "lean", keep_unused_tensors=False)
    assert "quantization_config" not in json.loads((tmp_path / "lean" / "config.json").read_text())


def test_a_head_in_such_a_format_is_refused_when_it_is_to_draft(tmp_path):
    with_unused("nemotron_h-moe", tmp_path)
    module = "mtp.layers.0.mixer.q_proj"
    write(tmp_path, read(tmp_path) | {f"{module}.weight_scale": torch.ones(1)})
    edit_json(tmp_path / "config.json", quantization_config=declared_by_modelopt(module))
    with pytest.raises(CheckpointError, match="W4A8_MXFP4_FP8"):
        load(tmp_path).generate(IDS, max_new_tokens=3, use_mtp=True)
