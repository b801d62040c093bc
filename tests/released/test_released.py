"""What users stored in each format still gives the logits that the code which wrote it computed."""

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
from ..loading.checkpoints import as_bytes, read, stock_class
from .write_archive import ADAPTERS, EXPORTS, TEXT
from .write_format_2 import COPIES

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
    for name in ("0.1.0.tar.xz", "format-2.tar.xz"):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def expected(released):
    return load_file(released / "expected.safetensors") | load_file(released / "format-2.safetensors")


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
    for stack_experts in {True, stacked}:
        model = AutoModelForCausalLM.from_pretrained(f"checkpoints/{base}", stack_experts=stack_experts)
        check(model := PeftModel.from_pretrained(model, f"adapters/{name}"), expected, name)
        assert any(".experts.0." in key for key in model.state_dict()) != stack_experts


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
def test_exporting_again_renews_the_code_and_keeps_the_older_card_as_the_users_text(released, tmp_path, name):
    old = shutil.copytree(released / "exports" / name, tmp_path / "old")
    with (old / "README.md").open("a") as card:
        card.write("\nMMLU 71.3\n")
    command("export", released / "checkpoints" / name.removesuffix("-thin"), tmp_path / "fresh")
    command("export", old, tmp_path / "again")
    fresh, again = contents(tmp_path / "fresh"), contents(tmp_path / "again")
    fresh_body, again_body = (files.pop("README.md").decode().split("---\n")[2] for files in (fresh, again))
    assert again_body == (old / "README.md").read_text().split("---\n")[2] + "\n" + fresh_body
    assert again.keys() == fresh.keys()
    for file, content in fresh.items():
        assert json.loads(again[file]) == json.loads(content) if file.endswith(".json") else again[file] == content


def test_an_export_that_points_at_a_code_repo_is_still_sound(released, capsys):
    command("verify", released / "exports" / "jamba-thin", "--headers-only")
    assert capsys.readouterr().out.endswith("\nok\n")


@pytest.mark.parametrize("name", [*COPIES, "fp8-on-load"])
def test_a_quantised_copy_opens_and_is_saved_and_exported_whole(released, expected, tmp_path, name):
    folder = released / "quantised" / name
    model = AutoModelForCausalLM.from_pretrained(folder)
    check(model, expected, name)
    model.save_pretrained(tmp_path / "saved")
    command("export", folder, tmp_path / "exported")
    for copy in (tmp_path / "saved", tmp_path / "exported"):
        check(type(model).from_pretrained(copy), expected, name)
        assert as_bytes(read(copy)) == as_bytes(read(folder))
        if name in ("nemotron-fp8", "fp8-on-load"):  # transformers would read the codes without their scales
            with pytest.raises(ValueError, match="scale_fmt"):
                stock_class("nemotron_h").from_pretrained(copy)


@pytest.mark.parametrize("name", ["heads/drafted", "heads/trained", "quantised/nemotron-fp8"])
def test_a_saved_head(released, expected, name):
    model, ids = AutoModelForCausalLM.from_pretrained(released / name, mtp_loss_coef=1.0), expected["ids"]
    torch.testing.assert_close(model.train()(ids, labels=ids).loss, expected[f"{name}.loss"])
    drafting = AutoModelForCausalLM.from_pretrained(released / name)
    assert torch.equal(
        drafting.generate(ids, max_new_tokens=4, use_mtp=True), model.eval().generate(ids, max_new_tokens=4)
    )


def test_a_state_dict_that_was_taken_after_drafting(released, expected):
    model = AutoModelForCausalLM.from_pretrained(released / "heads/drafted")
    model.load_state_dict(tensors := load_file(released / "heads/state_dict.safetensors"))
    assert torch.equal(
        model.drafting_head().layers[1].mixer.experts.up_proj, tensors["mtp.layers.1.mixer.experts.up_proj"]
    )
