"""Checkpoints, adapters and exports as version 0.1.0 wrote them give the logits that it computed."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..hub.helpers import command, contents, fails, run
from .write_archive import ADAPTERS, EXPORTS, TEXT

CHECKPOINTS = ["phi4flash", "jamba", "nemotron_h", "nemotron_h-moe", "kimi_linear", "kimi_k3", "plamo2"]
REMOTE_USER = """
import sys
sys.modules.update(dict.fromkeys(["hybridlm", "modeling"]))
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

file, text, *folders = sys.argv[1:]
expected = load_file(file)
for folder in folders:
    name = folder.rpartition("/")[2]
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    torch.testing.assert_close(model(expected["ids"]).logits[..., :96], expected[name], atol=1e-3, rtol=0)
    ids = AutoTokenizer.from_pretrained(folder, trust_remote_code=True).encode(text)
    assert ids == expected[f"{name}.text"].tolist(), folder
    print(type(model).__module__.split(".")[0])
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def expected(released):
    return load_file(released / "expected.safetensors")


@torch.no_grad()
def check(model, expected, name):
    torch.testing.assert_close(model.eval()(expected["ids"]).logits[..., :96], expected[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint(released, expected, name):
    check(AutoModelForCausalLM.from_pretrained(released / "checkpoints" / name), expected, name)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter(released, expected, monkeypatch, name):
    base, stacked, _ = ADAPTERS[name]
    assert (expected[name] - expected[base]).abs().max() > 0.1
    monkeypatch.chdir(released)  # the adapter names its base by a relative path
    model = AutoModelForCausalLM.from_pretrained(f"checkpoints/{base}", stack_experts=stacked)
    check(PeftModel.from_pretrained(model, f"adapters/{name}"), expected, name)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_by_our_import(released, expected, name):
    folder = released / "exports" / name
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    assert not any(type(loaded).__module__.startswith("transformers_modules") for loaded in (model, tokenizer))
    check(model, expected, name)
    assert tokenizer.encode(TEXT) == expected[f"{name}.text"].tolist()


def test_an_export_as_remote_code_and_exported_again(released, tmp_path):
    for name in EXPORTS:
        fails("Export the folder again", "verify", released / "exports" / name, "--headers-only")
        command("export", released / "exports" / name, tmp_path / name)
        command("verify", tmp_path / name, "--headers-only")
    folders = [parent / name for parent in (released / "exports", tmp_path) for name in EXPORTS]
    printed = run(sys.executable, "-c", REMOTE_USER, released / "expected.safetensors", TEXT, *folders, cwd=tmp_path)
    assert printed.split() == ["transformers_modules"] * len(folders)


@pytest.mark.parametrize("name", [*EXPORTS, "jamba-thin"])
def test_exporting_again_renews_the_code_and_the_card_and_keeps_the_users_words(released, tmp_path, name):
    old = shutil.copytree(released / "exports" / name, tmp_path / "old")
    with (old / "README.md").open("a") as card:
        card.write("\nMMLU 71.3\n")
    command("export", released / "checkpoints" / name.removesuffix("-thin"), tmp_path / "fresh")
    command("export", old, tmp_path / "again")
    fresh, again = contents(tmp_path / "fresh"), contents(tmp_path / "again")
    fresh_body, again_body = (files.pop("README.md").split(b"---\n")[2] for files in (fresh, again))
    assert again_body == fresh_body + b"\nMMLU 71.3\n" and again.keys() == fresh.keys()
    for file, content in fresh.items():
        assert json.loads(again[file]) == json.loads(content) if file.endswith(".json") else again[file] == content


def test_an_export_that_points_at_a_code_repo_is_still_sound(released, capsys):
    command("verify", released / "exports" / "jamba-thin", "--headers-only")
    assert capsys.readouterr().out.endswith("\nok\n")
