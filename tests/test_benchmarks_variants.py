import json
import sys

import pytest
import torch

from benchmarks import models, variants, work

from .tiny import VARIANTS

pytestmark = pytest.mark.once


def test_a_step_reads_the_experts_that_each_layer_chooses():
    for name, experts in zip(variants.MODELS, (9 * (2 * 2048 + 1536 + 2 * 2304), 1280 * (4 + 8 + 10 + 8 + 8))):
        model = models.build(name, "meta")
        others = sum(weight.nbytes for key, weight in model.named_parameters() if ".experts." not in key)
        read = others - model.get_input_embeddings().weight.nbytes + experts * 2 * 1024 * 2
        assert models.active_bytes(model, models.config_keys(name)) == pytest.approx(read, abs=16)


def test_the_command_prints_its_figures_and_fails_without_graphs(monkeypatch, capsys):
    keys = {**VARIANTS["puzzle"], "model_type": "nemotron_h_omni", "img_context_token_id": 18, "vocab_size": 2048}
    monkeypatch.setitem(models.SHAPES, "tiny", keys)
    monkeypatch.setattr(work, "MANY_TOKENS", 16)
    monkeypatch.setattr(variants, "copy_bandwidth", lambda: 1e9)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "CPU")
    monkeypatch.setattr(sys, "argv", ["variants", "tiny:3"])
    with pytest.raises(SystemExit, match="^tiny:3 decodes without CUDA graphs.$"):
        variants.main("cpu")
    row = json.loads(capsys.readouterr().out)
    assert 0 < row["error"] < 0.02 and row["share"] == pytest.approx(row["read_bytes"] / row["step_ms"] / 1e6)
    assert "more than rounding" in variants.faults({**row, "error": 2 * row["torch_error"]})[-1]
