"""compressed-tensors and GPTQ checkpoints, which transformers' own quantisers load."""

import itertools

import pytest
import torch

from hub_upload.verify import verify

from ..tiny import TINY, random_ids
from .checkpoints import SCHEMES, assert_same, compressed, edit_config, gptq_plamo, load, read, write


@pytest.mark.parametrize(("name", "scheme"), list(zip(TINY, itertools.cycle(SCHEMES))))
def test_compressed_tensors(tmp_path, name, scheme):
    pytest.importorskip("compressed_tensors")
    plain = compressed(tmp_path, name, scheme)
    verify(tmp_path, headers_only=True)
    model = load(tmp_path)
    model.save_pretrained(tmp_path / "saved")
    assert_same(model, plain)
    again, ids = load(tmp_path / "saved"), random_ids(2, 9)
    torch.testing.assert_close(again.base_model(ids)[0], plain.base_model(ids)[0], atol=1e-4, rtol=0)
    assert_same(again, plain)
    model.save_pretrained(tmp_path / "used")
    assert_same(load(tmp_path / "used"), plain)


def test_a_nan_scale_is_refused_before_another_library_reads_it(tmp_path):
    pytest.importorskip("compressed_tensors")
    compressed(tmp_path, "nemotron_h", "pack-quantized")
    tensors, name = read(tmp_path), "backbone.layers.1.mixer.up_proj.weight_scale"
    tensors[name][3, 1] = torch.nan
    write(tmp_path, tensors)
    with pytest.raises(ValueError, match=f"{name} holds NaN"):
        load(tmp_path)


def test_a_config_that_ignores_quantised_weights_is_refused(tmp_path):
    pytest.importorskip("compressed_tensors")
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    groups = {"group_0": {"targets": ["re:.*q_proj"], "weights": SCHEMES["float-quantized"][1]}}
    compressed(tmp_path, "nemotron_h", "float-quantized")
    edit_config(tmp_path, quantization_config={**settings, "config_groups": groups})
    with pytest.raises(ValueError, match="is quantised, but is not among"):
        load(tmp_path)


@pytest.mark.parametrize(
    "converted", [("_proj",), ("in_proj", "out_proj", "qkv_proj", "o_proj", "up_proj", "down_proj")]
)
def test_gptq_plamo(tmp_path, converted):
    pytest.importorskip("gptqmodel")
    plain = gptq_plamo(tmp_path, converted)
    verify(tmp_path, headers_only=True)
    model = load(tmp_path)
    assert_same(model, plain, 3e-2)
    model.save_pretrained(tmp_path / "saved")
    assert_same(load(tmp_path / "saved"), plain, 3e-2)


@torch.no_grad()
def test_rearranged_gptq_weights_are_not_saved(tmp_path):
    pytest.importorskip("gptqmodel")
    gptq_plamo(tmp_path, "up_proj")
    model = load(tmp_path, dtype=torch.bfloat16)
    model(random_ids(1, 4))  # the CPU's kernel for bfloat16 repacks them
    with pytest.raises(ValueError, match="rearranged"):
        model.save_pretrained(tmp_path / "saved")
