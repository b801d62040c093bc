import functools
import json
import math
import re
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

from hub_upload import doctor, trial, verify
from hub_upload.passages import PASSAGES
from modeling.loading.names import checkpoint_shapes
from modeling.ops import backends
from modeling.ops.simd.bytes import path as instructions
from modeling.ops.simd.compiler import target

from ..tiny import tiny_model
from .helpers import command, edit_json, fails
from .vocabularies import write_tokenizer_json


@pytest.fixture
def in_process(monkeypatch):
    """Runs the trial here, which saves starting Python and lets a test break the model."""

    def run(arguments, **options):
        return verify.subprocess.CompletedProcess(arguments, 0, json.dumps(trial.trial(json.loads(arguments[2]))))

    monkeypatch.setattr(verify.subprocess, "run", run)


def difference(name, printed):
    pattern = rf"compare: transformers.models.{name}.modeling_{name}.\w+ForCausalLM differs from ours by (\S+),"
    return float(re.search(pattern, printed)[1])


def test_a_publishers_folder_runs_on_our_code_in_a_clean_process(sources, capsys):
    """Kimi is compared here, since in this process its module may already have found fla, which needs a GPU."""
    command("verify", sources["kimi_linear"], "--compare")
    out = capsys.readouterr().out
    assert "generated 'The capital of France is" in out and "run `hybridlm export`" in out
    assert difference("kimi_linear", out) < 1e-4


@pytest.mark.parametrize("name", ["phi4flash", "kimi_k3", "plamo2"])
def test_the_losses_are_the_models_own(exports, in_process, capsys, name):
    command("verify", exports[name], "--compare")
    out = capsys.readouterr().out
    model, tokenizer = (auto.from_pretrained(exports[name]) for auto in (AutoModelForCausalLM, AutoTokenizer))
    for language, text in PASSAGES.items():
        ids = tokenizer(text, return_tensors="pt").input_ids
        loss, guessing = re.search(rf"loss: (\S+) a token on the {language} passage; guessing gives (.+)", out).groups()
        assert float(loss) == pytest.approx(model(ids, labels=ids).loss.item(), abs=0.006)
        assert guessing == f"{math.log(2048):.2f}, so this model does no better"
    assert "compare: skipped, since transformers has no" in out
    assert name != "plamo2" or "generated '<|plamo:bos|>The capital of France is" in out


def test_a_model_that_has_learnt_something_beats_guessing(tmp_path, in_process, capsys):
    model = tiny_model("nemotron_h", vocab_size=2048)
    with torch.no_grad():  # every hidden state leans one way, and that way lie the tokenizer's 300 ids
        model.get_input_embeddings().weight[:, 0] = 1000
        model.get_output_embeddings().weight.zero_()[:300, 0] = 5
    model.save_pretrained(tmp_path)
    command("verify", tmp_path)
    assert "loss: skipped for English" in capsys.readouterr().out
    write_tokenizer_json(tmp_path, "PreTrainedTokenizerFast")
    command("verify", tmp_path)
    assert f"{math.log(300):.2f} a token on the Japanese passage; guessing gives 7.62\n" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["jamba", "nemotron_h"])
def test_compare_agrees_with_transformers_own_class(tmp_path, in_process, capsys, name):
    tiny_model(name).save_pretrained(tmp_path)
    command("verify", tmp_path, "--compare")
    assert difference(name, capsys.readouterr().out) < 1e-4


def test_compare_catches_a_difference_and_is_never_skipped_in_silence(exports, in_process, monkeypatch):
    from transformers.models.jamba import modeling_jamba

    arguments = "verify", exports["jamba"], "--compare"
    monkeypatch.setattr(modeling_jamba.JambaMLP, "forward", lambda self, hidden: hidden)
    fails("JambaForCausalLM differs from ours.*The limit is", *arguments)
    monkeypatch.delattr(modeling_jamba.JambaMLP, "forward")
    fails("runs with our code, but not with.*NotImplementedError", *arguments)
    fails("--compare runs the model", *arguments, "--headers-only")
    monkeypatch.setattr(verify, "free_memory", lambda: 1)
    fails("--compare runs the model, but only", *arguments)


def test_an_export_with_other_ids_than_its_file_is_caught(exports, sources, tmp_path, capsys):
    command("verify", sources["phi4flash"], "--headers-only")  # exporting mends the class that it declares
    assert "the ids are those of tokenizer.json" in capsys.readouterr().out
    phi, kimi = (shutil.copytree(exports[name], tmp_path / name) for name in ("phi4flash", "kimi_linear"))
    edit_json(phi / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    fails("GPT2Tokenizer.*other token ids than tokenizer.json", "verify", phi, "--code-only")
    write_tokenizer_json(phi, "GPT2Tokenizer")  # it splits as that class does, so no probe shows a difference
    fails("GPT2Tokenizer.*has its own rules", "verify", phi, "--code-only")
    shutil.copy(phi / "tokenizer.json", kimi)
    fails("tokenizer.json gives other token ids than .*tiktoken.model", "verify", kimi, "--code-only")


def test_other_ids_in_the_clean_process_are_caught(exports, in_process, monkeypatch):
    other = AutoTokenizer.from_pretrained(exports["jamba"])
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: other)
    fails("Without hybridlm, AutoTokenizer gives other token ids", "verify", exports["plamo2"])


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
    (folder / "modeling_jamba.py").write_text("raise SystemExit")
    fails("modeling_jamba.py is missing, or is not what", "verify", folder)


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


@pytest.mark.parametrize(
    ("installed", "advised"),
    [({"triton", "fla-core"}, set()), ({"triton"}, {"fla-core"}), ({"fla-core", "flash-attn"}, {"triton"})],
)
def test_doctor_advises_only_what_the_default_path_uses(monkeypatch, capsys, installed, advised):
    monkeypatch.delenv("HYBRIDLM_BACKEND", raising=False)
    for module in (backends, doctor):
        monkeypatch.setattr(module, "has_kernels", lambda device: True)
        monkeypatch.setattr(
            module, "fallback_reason", lambda package: None if package.distribution in installed else "absent"
        )
    command("doctor")
    out = capsys.readouterr().out
    rows = dict(line.split(maxsplit=1) for line in out.splitlines() if line)
    assert rows["torch"] == torch.__version__ and rows.keys() >= backends.PREFERENCE.keys()
    assert set(re.findall(r"pip install '([\w-]+)", out)) == {*advised, "numba"} and rows["attention"] == "torch"
    assert ("To train Kimi" in rows["kda"]) == ("fla-core" in advised)


@pytest.mark.numba
def test_doctor_names_the_cpus_instructions(capsys):
    command("doctor")
    assert f"Inference on the CPU: numba with {instructions(target())}." in capsys.readouterr().out
