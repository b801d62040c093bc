"""Models spread over memory and disk, and the memory that loading and saving take."""

import json
import sys
from pathlib import Path

import pytest
import torch

from ..hub.helpers import run
from ..snippets import ROOT
from ..tiny import TINY, random_ids, tiny_model
from .checkpoints import assert_same, load, placed, read


@pytest.mark.parametrize("how", ["auto", "alternating"])
@pytest.mark.parametrize("name", TINY)
def test_cpu_and_disk(tmp_path, name, how):
    whole = tiny_model(name)
    whole.save_pretrained(tmp_path / "source")
    if how == "auto":
        options = {"device_map": "auto", "max_memory": {"cpu": int(0.8 * whole.get_memory_footprint())}}
    else:
        options = {"device_map": placed(whole, "disk", "cpu")}
    model = load(tmp_path / "source", offload_folder=tmp_path / "disk", **options)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert all(len({p.device for p in layer.parameters()}) == 1 for layer in model.base_model.blocks)
    assert_same(model, whole, 1e-5)
    ids = random_ids(2, 9)
    torch.testing.assert_close(model(ids, labels=ids, skip_logits=True).loss, whole(ids, labels=ids).loss)
    model.save_pretrained(tmp_path / "saved", max_shard_size="60KB")
    saved, source = read(tmp_path / "saved"), read(tmp_path / "source")
    if whole.config.tie_word_embeddings:  # transformers writes an offloaded tied head out as well
        assert torch.equal(saved.pop("lm_head.weight", whole.lm_head.weight), whole.lm_head.weight)
    torch.testing.assert_close(saved, source, atol=0, rtol=0)


MEASURE = """
import ctypes, gc, json, re, sys, torch
from pathlib import Path
from tests.loading.checkpoints import load
from tests.tiny import tiny_model

def resident(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def peaks(name, stored, **sizes):
    tiny_model(name, **sizes).to(stored).save_pretrained("source")
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    model = load("source", dtype=torch.bfloat16)
    loading = resident("VmHWM") - before
    model.save_pretrained("saved")
    return [peak / model.get_memory_footprint() for peak in (loading, resident("VmHWM") - before)]

peaks("jamba", torch.float32)  # imports and threads
print(json.dumps({
    "jamba": peaks("jamba", torch.bfloat16, intermediate_size=4096, num_experts=24),
    "nemotron_h": peaks("nemotron_h-moe", torch.bfloat16, moe_intermediate_size=8192, n_routed_experts=32),
    "kimi_linear from float32": peaks("kimi_linear", torch.float32, moe_intermediate_size=2048, num_experts=48),
    "plamo2": peaks("plamo2", torch.bfloat16, intermediate_size=32768),
    "phi4flash from float32": peaks("phi4flash", torch.float32, intermediate_size=2048, num_hidden_layers=32),
}))
"""


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's peak of resident memory")
def test_loading_and_saving_peak_near_the_weights(tmp_path):
    """With this threshold malloc returns tiny weights to the system, as it always does real ones."""
    output = run(sys.executable, "-c", MEASURE, cwd=tmp_path, PYTHONPATH=str(ROOT), MALLOC_MMAP_THRESHOLD_="65536")
    peaks = json.loads(output.splitlines()[-1])
    assert all(loading <= 1.2 and 0.9 < saving <= 1.2 for loading, saving in peaks.values()), peaks
