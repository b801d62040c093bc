"""`hybridlm quantize`."""

import re
import sys
import weakref

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hub_upload import quantize, shards
from modeling.loading.quantised import rounding
from modeling.ops.linear.dequantise import dequantise

from ..loading import checkpoints
from ..loading.checkpoints import load, read, settings_of, stock_class, write
from ..tiny import TINY, random_ids, tiny_config, tiny_model
from .helpers import command, contents, fails, run

ERRORS = {"fp8": (0.02, 0.03), "nvfp4": (0.08, 0.11)}  # of normally distributed weights
KEPT = (
    r"embed|lm_head|norm|conv|router|\.gate\.|A_log|\.D$|bias|lambda|_weight|_res_|\.mamba\."
    r"|\.(dt|x|bcdt|f_a|f_b|b|kv_b)_proj"
)


@pytest.mark.parametrize("form", ERRORS)
@pytest.mark.parametrize("name", [name for name in TINY if name != "nemotron_h"])
def test_it_loads_and_has_the_error_that_it_reports(name, form, tmp_path, capsys):
    wide = checkpoints.WIDE_NEMOTRON if name == "nemotron_h-moe" else {}
    tiny_model(name, **wide).save_pretrained(tmp_path / "full")
    command("quantize", tmp_path / "full", tmp_path / "small", "--format", form)
    printed = capsys.readouterr()
    model, info = load(tmp_path / "small", output_loading_info=True)
    assert not any(info.values()) and "100%" in printed.err
    full, small, restored = read(tmp_path / "full"), read(tmp_path / "small"), model.dequantize().state_dict()
    changed = {key for key in full if small[key].itemsize == 1}
    assert changed == {key for key in full if full[key].ndim == 2 and not re.search(KEPT, key)}
    assert all(torch.equal(full[key], small[key]) for key in full.keys() - changed)
    left = settings_of(tmp_path / "small")["ignore"]
    assert {key for key in full if key.endswith("_proj.weight") and key[:-7] not in left} <= changed
    assert "lm_head" in left and not changed & {f"{module}.weight" for module in left}
    before, after = (torch.cat([tensors[key].flatten() for key in changed]) for tensors in (full, restored))
    error, (least, most) = float((after - before).norm() / before.norm()), ERRORS[form]
    share = sum(t.nbytes for t in small.values()) / sum(t.nbytes for t in full.values())
    assert least < error < most
    assert f"relative error: {error:.2%}" in printed.out and f"which is {share:.0%} of" in printed.out


@pytest.mark.parametrize("form", ERRORS)
def test_every_value_goes_to_its_nearest_code(form):
    weight = torch.randn(40, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 0, 40)[:, None]
    ours = getattr(rounding, f"to_{form}")(weight, float(weight.abs().max()))
    torch.testing.assert_close(
        dequantise(ours, torch.float32), getattr(checkpoints, form)(weight)[1], atol=0, rtol=1e-6
    )


@pytest.mark.parametrize("encode", [rounding.to_fp8, rounding.to_nvfp4])
@pytest.mark.parametrize("largest", [0, 1e-42, 1, 3e38])
def test_zeros_and_extreme_sizes_stay_finite(encode, largest):
    weight = torch.zeros(2, 32)
    weight[0, 0] = largest
    restored = dequantise(encode(weight, largest), torch.float32)
    torch.testing.assert_close(restored, weight, atol=1e-38, rtol=1e-6)


@pytest.mark.parametrize("form", ERRORS)
def test_pieces_and_shards_change_nothing_and_joined_weights_share_a_global_scale(form, source, tmp_path, monkeypatch):
    command("quantize", source, tmp_path / "whole", "--format", form)
    monkeypatch.setattr(quantize, "_AT_ONCE", 100)
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    command("quantize", source, tmp_path / "cut", "--format", form)
    whole, cut = read(tmp_path / "whole"), read(tmp_path / "cut")
    assert len(list((tmp_path / "cut").glob("*.safetensors"))) > 2
    assert whole.keys() == cut.keys() and all(torch.equal(whole[key].float(), cut[key].float()) for key in whole)
    command("verify", tmp_path / "cut", "--headers-only")
    if (scale := {"nvfp4": "weight_scale_2"}.get(form)) is None:
        return
    q, k, v, o = (float(cut[f"model.layers.1.self_attn.{x}_proj.{scale}"]) for x in "qkvo")
    gate, up, other = (
        float(cut[f"model.layers.0.feed_forward.experts.{x}_proj.{scale}"]) for x in ("0.gate", "0.up", "1.up")
    )
    assert q == k == v != o and gate == up != other


def test_fp8_has_the_nearest_codes_for_each_rows_own_scale():
    weight = torch.randn(40, 64) * torch.logspace(-30, 30, 40)[:, None]
    weight[3] = 0
    ours = dequantise(rounding.to_fp8_by_row(weight), torch.float32)
    torch.testing.assert_close(ours, checkpoints.fp8_by_row(weight)[1].nan_to_num(0), atol=0, rtol=1e-6)


@pytest.mark.parametrize(("form", "spoilt"), [("fp8", 1), ("nvfp4", 48)])
def test_an_outlier_spoils_only_its_own_row_in_fp8_and_the_report_shows_it(form, spoilt, tmp_path, capsys):
    tiny_model("nemotron_h").save_pretrained(tmp_path / "full")
    tensors, name = read(tmp_path / "full"), "backbone.layers.4.mixer.up_proj.weight"
    tensors[name][5, 2] = 1e7
    write(tmp_path / "full", tensors)
    command("quantize", tmp_path / "full", tmp_path / "small", "--format", form)
    restored = load(tmp_path / "small").dequantize().state_dict()[name]
    errors = (restored - tensors[name])[:, 3:].norm(dim=1) / tensors[name][:, 3:].norm(dim=1)
    assert (errors > 0.05).sum() == spoilt
    printed = capsys.readouterr().out
    assert re.search(rf"at most 100.00% in row {5 if spoilt == 1 else '.+'} of {name}", printed)
    assert f"{spoilt} row(s) are off by over 33%, in {name}." in printed


@pytest.mark.parametrize("form", ERRORS)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("norm_f.weight", torch.nan),
        ("0.mixer.A_log", -torch.inf),
        ("v_proj.weight", torch.nan),
        ("hnorm.weight", torch.inf),
    ],
)
def test_nan_or_infinity_in_any_tensor_is_refused(name, value, form, tmp_path):
    checkpoints.with_unused("nemotron_h-moe", tmp_path / "full")
    tensors = read(tmp_path / "full")
    name = min(key for key in tensors if key.endswith(name))
    tensors[name].view(-1)[1] = value
    write(tmp_path / "full", tensors)
    fails(f"{name} holds NaN or infinity", "quantize", tmp_path / "full", tmp_path / "small", "--format", form)
    assert not (tmp_path / "small").exists()


def test_no_more_than_a_shard_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 400)
    made, held = [], []

    def groups():
        for number in range(30):
            held.append(sum(reference() is not None for reference in made))
            made.append(weakref.ref(tensor := torch.zeros(25)))
            yield {str(number): tensor}

    assert shards.write_shards(groups(), tmp_path) == 3000
    assert max(held) == 4 and len(read(tmp_path)) == 30


@pytest.mark.slow
@pytest.mark.once
def test_a_user_without_hybridlm_runs_it_and_the_documents_come_along(sources, tmp_path):
    arguments = ("quantize", sources["nemotron_h-moe"], "small", "--format", "nvfp4")
    printed = run(sys.executable, "-m", "hub_upload", *arguments, cwd=tmp_path)
    assert "no multiple of 16: backbone.layers.1.mixer.shared_experts.down_proj.weight and 1 more" in printed
    assert {"LICENSE.txt", "README.source.md", "hf_quant_config.json"} <= contents(tmp_path / "small").keys()
    command("verify", tmp_path / "small")


def test_other_spellings_heads_and_unused_tensors(tmp_path):
    keys = tiny_config("nemotron_h-moe", **checkpoints.WIDE_NEMOTRON).to_dict()
    stock = stock_class("nemotron_h-moe")
    stock(stock.config_class(**keys)).save_pretrained(tmp_path / "stock", save_original_format=False)
    write(tmp_path / "stock", {**read(tmp_path / "stock"), "mtp.layers.0.eh_proj.weight": torch.ones(32, 64)})
    command("quantize", tmp_path / "stock", tmp_path / "small", "--format", "fp8")
    small = read(tmp_path / "small")
    assert small["backbone.layers.1.mixer.experts.3.up_proj.weight"].itemsize == 1
    assert torch.equal(small["mtp.layers.0.eh_proj.weight"], torch.ones(32, 64))
    assert "mtp.layers.0.eh_proj" in settings_of(tmp_path / "small")["ignore"]
    ids = random_ids(2, 9)
    logits, expected = (load(tmp_path / folder)(ids).logits for folder in ("small", "stock"))
    assert 0 < (logits - expected).norm() < 0.1 * expected.norm()

    classifier = tiny_model("plamo2", AutoModelForSequenceClassification)
    classifier.save_pretrained(tmp_path / "classifier")
    command("quantize", tmp_path / "classifier", tmp_path / "small", "--format", "fp8", "--force")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "small")
    assert torch.equal(loaded.score.weight, classifier.score.weight)


def test_bad_input_loses_nothing(tmp_path):
    full, small = tmp_path / "full", tmp_path / "small"
    tiny_model("nemotron_h").save_pretrained(full)
    command("quantize", full, small, "--format", "fp8")
    tensors, name = read(full), "backbone.layers.4.mixer.up_proj.weight"
    tensors[name][2, 2] = torch.nan
    write(full, tensors)
    before = contents(tmp_path)
    fails("--force", "quantize", full, small, "--format", "nvfp4")
    fails("would replace the source", "quantize", full, full, "--format", "fp8", "--force")
    fails("quantised already", "quantize", small, tmp_path / "smaller", "--format", "nvfp4")
    fails(f"{name} holds NaN", "quantize", full, small, "--format", "nvfp4", "--force")
    assert contents(tmp_path) == before
