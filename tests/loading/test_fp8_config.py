"""`FineGrainedFP8Config` as an argument of from_pretrained."""

from unittest import mock

import pytest
import torch
from transformers import FineGrainedFP8Config

from ..tiny import TINY, random_ids, tiny_model
from .checkpoints import (
    QUANTISED,
    as_bytes,
    fp8,
    fp8_in_blocks,
    load,
    packed,
    placed,
    read,
    settings_of,
    stock_class,
    write,
)

UP = "backbone.layers.1.mixer.up_proj"


def load_fp8(folder, options=(), **settings):
    return load(folder, quantization_config=FineGrainedFP8Config(**settings), **dict(options))


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemotron")
    tiny_model("nemotron_h", hybrid_override_pattern="M-", intermediate_size=144).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", [n if n == "jamba" else pytest.param(n, marks=pytest.mark.once) for n in TINY])
def test_projections_and_experts_are_rounded(tmp_path, name):
    tiny_model(name).save_pretrained(tmp_path)
    model, info = load_fp8(tmp_path, {"output_loading_info": True})
    assert not any(info.values())
    plain, ids = load(tmp_path, stack_experts=False), random_ids(2, 5)
    linears = {path: module for path, module in plain.named_modules() if isinstance(module, torch.nn.Linear)}
    assert packed(model).keys() == {path for path in linears if not path.endswith(("lm_head", "dt_proj", "f_b_proj"))}
    for path in packed(model):
        linears[path].weight.data = fp8_in_blocks(linears[path].weight.data)[1]
    torch.testing.assert_close(model(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("block", "encode"), [((128, 128), fp8_in_blocks), (None, fp8)])
def test_the_block_size_and_the_modules_to_leave_are_honoured_and_saved(nemotron, tmp_path, block, encode):
    model = load_fp8(nemotron, weight_block_size=block, modules_to_not_convert=["backbone.layers.0", "down_proj"])
    assert packed(model).keys() == {UP}
    model.save_pretrained(tmp_path)
    parts = encode(read(nemotron)[f"{UP}.weight"])[0]
    expected = {**read(nemotron), **{f"{UP}.{part}": t for part, t in parts.items() if part != "input_scale"}}
    torch.testing.assert_close(*({name: t.float() for name, t in each.items()} for each in (read(tmp_path), expected)))
    saved = settings_of(tmp_path)
    assert {"lm_head", "backbone.layers.0.mixer.in_proj"} <= set(saved["modules_to_not_convert"])
    for again in (load(tmp_path), load_fp8(tmp_path)):
        assert as_bytes(again.state_dict()) == as_bytes(model.state_dict())
    with pytest.raises(ValueError, match=f"{UP} in FP8, which `modules_to_not_convert` names"):
        load_fp8(tmp_path, modules_to_not_convert=["up_proj"])


@pytest.mark.parametrize("width", [96, 256, 144, 145])
def test_transformers_own_class_reads_saved_blocks_rightly_or_refuses(width, tmp_path):
    tiny_model("nemotron_h", hybrid_override_pattern="*-", intermediate_size=width).save_pretrained(tmp_path)
    model, ids = load_fp8(tmp_path), random_ids(1, 5)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_fp8(tmp_path, dequantize=True)(ids).logits, model(ids).logits)
    with mock.patch("torch.cuda.is_available", lambda: False):  # transformers then dequantises
        if width in (96, 256):
            torch.testing.assert_close(stock_class("nemotron_h").from_pretrained(tmp_path)(ids)[0], model(ids).logits)
        else:
            with pytest.raises((ValueError, RuntimeError), match="scale_fmt|conversion"):
                stock_class("nemotron_h").from_pretrained(tmp_path)


def test_dequantize_gives_plain_weights(nemotron, tmp_path):
    plain = QUANTISED["nemotron_fp8_blocks"](tmp_path)
    for folder, expected in ((tmp_path, plain.state_dict()), (nemotron, read(nemotron))):
        model = load_fp8(folder, dequantize=True)
        torch.testing.assert_close(model.state_dict(), expected)
        assert not hasattr(model.config, "quantization_config")


def test_it_is_placed_by_its_quantised_size_and_never_on_disk(nemotron, tmp_path):
    size = sum(t.nbytes for t in read(nemotron).values())
    model = load_fp8(nemotron, {"device_map": "auto", "max_memory": {"cpu": int(0.8 * size)}})
    assert not any(p.is_meta for p in model.parameters())
    with pytest.raises(ValueError, match="offloaded to disk"):
        load_fp8(nemotron, {"device_map": placed(model, "cpu", "disk"), "offload_folder": tmp_path})


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_scheme": "static"},
        {"weight_block_size": (64, 64)},
        {"scale_fmt": "ue8m0"},
        {"modules_to_convert": ["embeddings"]},
    ],
)
def test_other_options_are_refused_by_name(nemotron, settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}=.* is not supported"):
        load_fp8(nemotron, **settings)


def test_other_formats_and_nan_weights_are_refused(tmp_path):
    QUANTISED["nemotron_nvfp4"](tmp_path / "nvfp4")
    with pytest.raises(ValueError, match="quantised already"):
        load_fp8(tmp_path / "nvfp4")
    tiny_model("nemotron_h").save_pretrained(tmp_path)
    (tensors := read(tmp_path))[f"{UP}.weight"][3, 4] = torch.nan
    write(tmp_path, tensors)
    with pytest.raises(ValueError, match=f"{UP}.weight holds NaN"):
        load_fp8(tmp_path)
