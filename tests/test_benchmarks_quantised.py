import weakref

import pytest
import torch

from benchmarks import models
from benchmarks.quantised import adapt, quantise, write_nvfp4
from hub_upload.verify import verify
from modeling.layers.quantised import QuantisedLinear

from .loading.checkpoints import WIDE_NEMOTRON, load, read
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
    rounded = model.get_submodule(EXPERT)(torch.eye(weight.shape[1])).T
    assert 0 < (rounded - weight).norm() < error * weight.norm()
    before = model(ids).logits
    assert not torch.allclose(adapt(model)(ids).logits, before, atol=1e-3)
    assert model.get_submodule(EXPERT).lora_B["default"].weight.shape == (len(weight), 16)


@pytest.mark.parametrize("experts", [False, True])
def test_adapt_takes_stacked_experts_if_asked(experts):
    adapted = [name for name, _ in adapt(tiny_model("jamba"), experts).named_parameters() if ".lora_A." in name]
    assert any(".experts." in name for name in adapted) == experts
    assert any(".dt_proj." in name for name in adapted) and not any("lm_head" in name for name in adapted)


def test_a_random_checkpoint_loads_with_weights_of_the_usual_size(tmp_path, monkeypatch):
    monkeypatch.setitem(models.SHAPES, "tiny", {**TINY[MOE], **WIDE_NEMOTRON})
    assert write_nvfp4("tiny", tmp_path) == sum(tensor.nbytes for tensor in read(tmp_path).values())
    verify(tmp_path, headers_only=True)
    model = load(tmp_path)
    assert model.dtype == torch.bfloat16 and model(random_ids(1, 5)).logits.isfinite().all()
    expert = model.get_submodule(EXPERT)
    assert isinstance(expert, QuantisedLinear)
    assert expert.unpacked(torch.float32).weight.std().item() == pytest.approx(0.02, rel=0.3)
    with pytest.raises(FileExistsError, match="not empty"):
        write_nvfp4("tiny", tmp_path)


@pytest.mark.parametrize("name, experts", [("nvfp4", None), ("nf4", None), ("fp8", 3)])
def test_the_tile_sweep_times_only_what_is_right(name, experts, monkeypatch, capsys):
    pytest.importorskip("bitsandbytes" if name == "nf4" else "triton")
    from benchmarks import tiles

    monkeypatch.setattr(tiles, "CANDIDATES", [(64, 64, 4, 2), (48, 64, 4, 2)])  # Triton needs powers of two
    monkeypatch.setattr(tiles, "UNCACHED_WEIGHTS", 1)
    monkeypatch.setattr(tiles, "milliseconds", lambda run: 1e-6)
    with using("triton"), DEVICE:
        tiles.main([name], ["32x128"], [5], experts)
        lines = capsys.readouterr().out.splitlines()[1:]
        assert len(lines) == (3 if experts else 5) and all(("FAILED" in line) == ("=48" in line) for line in lines)
        assert float(lines[0].split()[0]) >= 4.1
        monkeypatch.setattr(tiles, "TOLERANCE", 0.0)
        tiles.main([name], ["32x128"], [5], experts)
    assert "shipped FAILED: the relative error" in capsys.readouterr().out
