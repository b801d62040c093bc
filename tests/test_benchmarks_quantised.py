import json
import re
import sys
import weakref

import pytest
import torch

from benchmarks import for_vllm, loaded, models, work
from benchmarks.quantised import adapt, quantise
from hub_upload.verify import verify
from modeling.layers.quantised import QuantisedLinear

from .loading.checkpoints import WIDE_NEMOTRON, modules_of, read
from .ops.compare import DEVICE
from .tiny import TINY, random_ids, tiny_model, using

pytestmark = pytest.mark.once
MOE, EXPERT = "nemotron_h-moe", "backbone.layers.1.mixer.experts.2.down_proj"


@pytest.mark.parametrize(("name", "error"), [("fp8", 0.04), ("nvfp4", 0.12), ("int4", 0.12), ("nf4", 0.12)])
def test_quantise_frees_the_weights_and_adapt_reaches_the_experts(name, error):
    if name == "nf4":
        pytest.importorskip("bitsandbytes")
    model, ids = tiny_model(MOE, **WIDE_NEMOTRON), random_ids(2, 9)
    stack = model.backbone.layers[1].mixer.experts.down_proj
    weight, storage, size = stack[2].detach().clone(), weakref.ref(stack.untyped_storage()), models.weight_bytes(model)
    del stack
    quantise(model, name)
    assert storage() is None and models.weight_bytes(model) < 0.6 * size
    assert type(model.lm_head) is torch.nn.Linear
    rounded = dict(modules_of(model))[EXPERT](torch.eye(weight.shape[1])).T
    assert 0 < (rounded - weight).norm() < error * weight.norm()
    before = model(ids).logits
    assert not torch.allclose(adapt(model)(ids).logits, before, atol=1e-3)
    assert model.backbone.layers[1].mixer.experts.lora_B["default"].weight.shape == (len(weight), 16 * 4)


@pytest.mark.parametrize("experts", [False, True])
def test_adapt_takes_stacked_experts_if_asked(experts):
    adapted = [name for name, _ in adapt(tiny_model("jamba"), experts).named_parameters() if ".lora_A." in name]
    assert any(".experts." in name for name in adapted) == experts
    assert any(".dt_proj." in name for name in adapted) and not any("lm_head" in name for name in adapted)


@pytest.fixture
def tiny_work(monkeypatch):
    monkeypatch.setitem(models.SHAPES, "tiny", {**TINY[MOE], **WIDE_NEMOTRON, "vocab_size": 2048})
    for name, value in {"TRAIN_TOKENS": 16, "FEW_TOKENS": 1, "MANY_TOKENS": 3}.items():
        monkeypatch.setattr(work, name, value)
    for name in ("synchronize", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    for name in ("max_memory_allocated", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda: work.GIB)


@pytest.mark.parametrize("format", ["", "@nvfp4", "@nf4"])
def test_train_reaches_the_adapters_alone_and_counts_their_gradients(format, tiny_work):
    if format == "@nf4":
        pytest.importorskip("bitsandbytes")
    model, reached = models.build(f"tiny{format}@lora", "cpu"), set()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert all(".lora_" in name and weight.dtype == torch.bfloat16 for name, weight in trained.items())
    for name, weight in trained.items():
        weight.register_hook(lambda grad, name=name: reached.add(name) if grad.abs().max() > 0 else None)
    figures = work.WORK["train"](model, False)
    assert any(".experts." in name for name in reached) and any(".layers.0." in name for name in reached)
    held = models.weight_bytes(model) + sum(weight.nbytes for weight in trained.values())
    assert (figures["peak_gib"], figures["activation_gib"]) == (1, 1 - held / work.GIB)


@pytest.mark.slow
def test_qlora_under_trainer_trains_the_stacks_with_checkpointing(tiny_work):
    model = models.build("tiny@nvfp4", "cpu")
    figures = work.WORK["train_qlora"](model, False)
    assert figures["last_loss"] < figures["first_loss"] and model.is_gradient_checkpointing
    assert model.backbone.layers[1].mixer.experts.lora_B["default"].weight.any()


@pytest.mark.slow
def test_lora_under_trainer_takes_only_what_peft_allows_on_the_peer(tiny_work, monkeypatch):
    monkeypatch.setattr(work, "TRAIN_TOKENS", 32)
    figures = work.WORK["train_lora"](model := models.build("tiny:1", "cpu"), False)
    assert [path for path, _ in model.named_modules() if path.endswith(".lora_A")] == [
        "backbone.layers.0.mixer.in_proj.lora_A"
    ]
    assert figures["last_loss"] < figures["first_loss"]


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4"])
def test_vllm_is_told_to_leave_out_what_we_leave_out(format, tmp_path):
    for_vllm.main(f"Jamba-Reasoning-3B:8@{format}", tmp_path)
    left = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", "model.layers.0.mamba.in_proj"} <= set(left)
    assert not any("feed_forward" in path or "self_attn" in path for path in left)


def test_vllm_gets_int4_groups_that_divide_the_published_widths(tmp_path):
    for_vllm.main("Nemotron-3-Nano-30B-A3B:2@int4", tmp_path)
    wide, narrow = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert (wide["targets"], wide["weights"]["group_size"], narrow["weights"]["group_size"]) == (["Linear"], 128, 64)
    paths = ("experts.0.gate_proj", "experts.0.up_proj", "experts.0.down_proj", "shared_experts.down_proj")
    pattern = narrow["targets"][0].removeprefix("re:")
    assert [bool(re.match(pattern, f"model.layers.1.mixer.{path}")) for path in paths] == [True, True, True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="The files lie in memory, which needs Linux.")
def test_a_random_checkpoint_loads_with_weights_of_the_usual_size(tiny_work):
    with loaded.random_checkpoint("tiny") as (folder, size):
        assert size == sum(tensor.nbytes for tensor in read(folder).values())
        verify(folder, headers_only=True)
    built = loaded.build("tiny@nvfp4", "cpu")
    assert loaded.decode(built, False)["packed_gib"] == size / work.GIB
    model = built.model
    assert model.dtype == torch.bfloat16 and model(random_ids(1, 5)).logits.isfinite().all()
    expert = dict(modules_of(model))[EXPERT]
    assert isinstance(expert, QuantisedLinear)
    assert expert.unpacked(torch.float32).weight.std().item() == pytest.approx(0.02, rel=0.3)


@pytest.mark.parametrize("name, experts, rows", [("nvfp4", None, 9), ("nf4", None, 5), ("fp8", 3, 5)])
def test_the_tile_sweep_times_only_what_is_right(name, experts, rows, monkeypatch, capsys):
    pytest.importorskip("bitsandbytes" if name == "nf4" else "triton")
    from benchmarks import tiles

    monkeypatch.setattr(tiles, "CANDIDATES", [(64, 64, 4, 2), (48, 64, 4, 2)])  # Triton needs powers of two
    monkeypatch.setattr(tiles, "SKINNY_CONFIGS", [tiles.SkinnyConfig(n, 2, 1, True) for n in (16, 48)])
    monkeypatch.setattr(tiles, "UNCACHED_WEIGHTS", 1)
    monkeypatch.setattr(tiles, "milliseconds", lambda run: 1e-6)
    with using("triton"), DEVICE:
        tiles.main([name], ["32x128"], [rows], experts)
        lines = capsys.readouterr().out.splitlines()[1:]
        assert len(lines) == 5 and all(("FAILED" in line) == ("=48" in line) for line in lines)
        assert float(lines[0].split()[0]) >= 4.1
        monkeypatch.setattr(tiles, "TOLERANCE", 0.0)
        tiles.main([name], ["32x128"], [rows], experts)
    assert "shipped FAILED: the relative error" in capsys.readouterr().out
