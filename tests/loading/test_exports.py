"""Quantised checkpoints as remote code, by hub id, in a process without the package."""

import sys

import pytest
import torch
from transformers import BitsAndBytesConfig

from hub_upload.export import export

from ..hub.helpers import put_in_cache, run
from ..tiny import tiny_model
from .checkpoints import QUANTISED, compressed, generated, gptq_plamo, load, stock_class
from .test_other_classes import IDS, trained_adapter

USER = """
import sys, torch
sys.modules["modeling"] = None
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

for name in sys.argv[1:]:
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)} if name == "bitsandbytes" else {}
    for source in (f"org/{name}", f"saved-{name}"):
        model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True, **options)
        assert type(model).__module__.startswith("transformers_modules")
        assert any(t.itemsize == 1 or t.dtype == torch.int32 for t in model.state_dict().values())
        if source.startswith("org/"):
            model.save_pretrained(f"saved-{name}")
        expected, options = torch.load(f"{name}.pt"), {}
        assert torch.equal(model.generate(expected[:, :9], max_new_tokens=5, eos_token_id=None), expected), source
    assert name != "k3_mxfp4" or "compressed_tensors" not in sys.modules
"""
# PEFT is imported only after the export's code, and by then several exports have been loaded.
ADAPTER_USER = """
assert "peft" not in sys.modules
model = AutoModelForCausalLM.from_pretrained("org/nemotron", trust_remote_code=True)
import dill, peft
from datasets.fingerprint import Hasher

for recurse in (False, True):
    assert dill.loads(dill.dumps(model.config, recurse=recurse)).to_dict() == model.config.to_dict()
assert Hasher.hash(model.config) == Hasher.hash(model.config)
ids, logits = torch.load("adapted.pt")
torch.testing.assert_close(peft.PeftModel.from_pretrained(model, "adapter")(ids).logits, logits, atol=2e-4, rtol=0)
"""


def to_quantise_on_load(folder):
    tiny_model("jamba").save_pretrained(folder)
    return load(folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu")


def check(writers, tmp_path, then=""):
    for name, write in writers.items():
        torch.save(generated(write(tmp_path / f"source-{name}"))[0][:1], tmp_path / f"{name}.pt")
        export(str(tmp_path / f"source-{name}"), tmp_path / name)
        put_in_cache(tmp_path / name, tmp_path / "hub", f"org/{name}")
    run(sys.executable, "-c", USER + then, *writers, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
@pytest.mark.once
def test_quantised_exports_and_another_classes_adapter(tmp_path):
    tiny_model("nemotron_h").save_pretrained(tmp_path / "source")
    export(str(tmp_path / "source"), tmp_path / "nemotron")
    put_in_cache(tmp_path / "nemotron", tmp_path / "hub", "org/nemotron")
    stock = stock_class("nemotron_h").from_pretrained(tmp_path / "source")
    logits = trained_adapter(stock, tmp_path / "adapter", target_modules=r"model\..*in_proj")
    torch.save((IDS, logits), tmp_path / "adapted.pt")
    others = {
        "bitsandbytes": to_quantise_on_load,
        "int4": lambda folder: compressed(folder, "plamo2", "pack-quantized"),
    }
    check(
        {**{name: QUANTISED[name] for name in ("k3_mxfp4", "nemotron_fp8", "nemotron_nvfp4")}, **others},
        tmp_path,
        ADAPTER_USER,
    )
    assert (tmp_path / "saved-nemotron_fp8" / "hf_quant_config.json").exists()


@pytest.mark.once
def test_a_gptq_export(tmp_path):
    pytest.importorskip("gptqmodel")
    check({"gptq": lambda folder: gptq_plamo(folder, "_proj")}, tmp_path)
