import functools
import json
import math
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification

from hub_upload import doctor, trial, verify
from modeling.loading.names import checkpoint_shapes
from modeling.ops import backends

from ..tiny import tiny_model
from .helpers import command, fails


@pytest.fixture
def in_process(monkeypatch):
    """Runs the trial here, which saves starting Python and lets a test break the model."""

    def run(arguments, **options):
        return verify.subprocess.CompletedProcess(arguments, 0, json.dumps(trial.trial(*map(str, arguments[2:]))))

    monkeypatch.setattr(verify.subprocess, "run", run)


def test_a_publishers_folder_runs_on_our_code_in_a_clean_process(sources, capsys):
    command("verify", sources["plamo2"])
    out = capsys.readouterr().out
    assert "generated '<|plamo:bos|>The capital of France is" in out and "run `hybridlm export`" in out


def test_a_cache_that_forgets_is_caught(exports, in_process, monkeypatch, capsys):
    command("verify", exports["jamba"])
    assert capsys.readouterr().out.endswith("\nok\n")
    cls = type(tiny_model("jamba"))
    prepare = cls.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def forgetful(self, input_ids, **options):
        return {**prepare(self, input_ids, **options), "input_ids": input_ids[:, -1:], "attention_mask": None}

    monkeypatch.setattr(cls, "prepare_inputs_for_generation", forgetful)
    fails("cached and uncached logits differ", "verify", exports["jamba"])


def test_nan_weights_are_caught_in_a_classifier(tmp_path, in_process):
    tiny_model("jamba", AutoModelForTokenClassification).save_pretrained(tmp_path)
    command("verify", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["score.weight"][0, 0] = math.nan
    save_file(tensors, tmp_path / "model.safetensors")
    fails("NaN", "verify", tmp_path)


def test_changed_or_missing_code_is_caught(exports, tmp_path):
    folder = shutil.copytree(exports["jamba"], tmp_path / "repo")
    (folder / "ops_scan.py").write_text("raise SystemExit")
    fails("ops_scan.py is missing, or is not what", "verify", folder)


def test_a_checkpoint_of_100_gb_takes_seconds(tmp_path, monkeypatch, capsys):
    """Jamba's published sizes, in a sparse file."""
    config = AutoConfig.for_model("jamba")
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        shapes = checkpoint_shapes(AutoModelForCausalLM.from_config(config))
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    monkeypatch.setattr(verify, "free_memory", lambda: 16 * 10**9)
    start = time.process_time()
    command("verify", tmp_path)
    assert end > 100e9 and time.process_time() - start < 5
    assert "only 16.0 GB of memory is free" in capsys.readouterr().out
    (tmp_path / "model.safetensors").unlink()


def test_doctor_lists_every_operation_and_the_remedy(monkeypatch, capsys):
    monkeypatch.delenv("HYBRIDLM_BACKEND", raising=False)
    for module in (backends, doctor):
        monkeypatch.setattr(module, "has_kernels", lambda device: True)
        monkeypatch.setattr(module, "obstacle", lambda package: None if package is backends.TRITON else "absent")
    command("doctor")
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)
    assert rows["torch"] == torch.__version__ and rows.keys() >= backends.PREFERENCE.keys()
    assert rows["scan"] == "triton" and rows["attention"].endswith(backends.PACKAGES["attention"].install)
