import errno
import json
import os
import shutil

import pytest
import yaml
from huggingface_hub import constants
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TokenizersBackend

from ..tiny import tiny_model
from .conftest import SOURCE_CARD, STALE_FILES
from .helpers import command, contents, edit_json, fails, put_in_cache

FAMILY_NAMES = {"phi4flash", "jamba", "nemotron_h", "kimi_linear", "plamo2"}


def test_an_export_holds_its_family_and_the_sources_files(sources, exports):
    for name, folder in exports.items():
        before, after = contents(sources[name]), contents(folder)
        assert not after.keys() & set(STALE_FILES)
        assert len({family for family in FAMILY_NAMES for file in after if family in file}) == 1
        for file in before.keys() - {*STALE_FILES, "README.md"}:
            assert file.endswith(".json") and file in after or after[file] == before[file]
        assert not any(path.samefile(sources[name] / path.name) for path in folder.glob("*.safetensors"))
        assert len(json.loads(after["config.json"])["auto_map"]) == 5 and b"_old." not in after["config.json"]
        assert after["README.source.md"].decode() == SOURCE_CARD and b"Apache" in after["LICENSE.hybridlm"]
        assert yaml.safe_load(after["README.md"].split(b"---")[1])["license_name"] == "own-terms"


def test_the_weights_are_linked_only_on_request(source, tmp_path, monkeypatch):
    command("export", source, tmp_path / "linked", "--link")
    assert all(path.samefile(tmp_path / "linked" / path.name) for path in source.glob("*.safetensors"))
    fails("Drop one of them", "export", source, tmp_path / "none", "--link", "--code-only")

    def across_file_systems(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(os, "link", across_file_systems)
    fails("cross-device link. Drop --link", "export", source, tmp_path / "none", "--link")
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("text", ["{}", "", '{"top_p": 0.9}'])
def test_the_exported_generation_config_names_the_end_token(source, tmp_path, text):
    (source / "generation_config.json").write_text(text)
    command("export", source, tmp_path / "out")
    settings = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    assert settings["eos_token_id"] == 2 and ("top_p" in text) == (settings.get("top_p") == 0.9)


@pytest.mark.parametrize("name", ["jamba", "kimi_k3", "plamo2"])
def test_exporting_again_gives_the_same_bytes(sources, exports, tmp_path, name):
    for origin in (sources[name], exports[name]):
        command("export", origin, tmp_path / "again", "--force")
        assert contents(tmp_path / "again") == contents(exports[name])


def test_auto_tokenizer_takes_ours_and_never_the_publishers_code(sources, exports, tmp_path):
    text = "中文の camelCase'S  1234"
    for name in ("plamo2", "kimi_linear", "kimi_k3"):
        tokenizer = AutoTokenizer.from_pretrained(sources[name], trust_remote_code=True)
        tokenizer.save_pretrained(tmp_path / name)
        shutil.copy(sources[name] / "config.json", tmp_path / name)
        again = AutoTokenizer.from_pretrained(tmp_path / name)
        assert type(again) is type(tokenizer) and type(again).__module__.startswith("modeling.")
        assert again.encode(text) == tokenizer.encode(text)
    assert TokenizersBackend.from_pretrained(exports["kimi_k3"]).encode(text) == tokenizer.encode(text)


def test_a_hub_id_and_the_hub_caches_links(source, exports, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    snapshot = put_in_cache(source, tmp_path / "hub", "org/model")
    command("export", snapshot, tmp_path / "by path")
    command("export", "org/model", tmp_path / "by id")
    want, by_id = contents(exports["jamba"]), contents(tmp_path / "by id")
    assert contents(tmp_path / "by path") == want
    assert by_id["README.md"].count(b"base_model: org/model\n") == 1
    command("export", tmp_path / "by id", tmp_path / "again")
    assert contents(tmp_path / "again") == by_id
    command("export", source, tmp_path / "again", "--force")  # the earlier source is not this one's base
    assert contents(tmp_path / "again") == want
    assert {**by_id, "README.md": want["README.md"]} == want
    assert not any(path.is_symlink() for path in (tmp_path / "by id").iterdir())
    fails("org/absent is not a folder", "export", "org/absent", tmp_path / "absent")
    fails("neither a folder nor a hub id", "export", tmp_path / "no such", tmp_path / "absent")


def test_files_as_windows_saves_them(source, exports, tmp_path):
    for path in source.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    command("export", source, tmp_path / "out")
    for path in (tmp_path / "out").glob("*.json"):
        assert json.loads(path.read_text("utf-8")) == json.loads((exports["jamba"] / path.name).read_bytes())


def test_code_only_needs_no_weights(source, tmp_path):
    for path in source.glob("*.safetensors*"):
        path.unlink()
    fails("--code-only", "export", source, tmp_path / "out")
    (source / "pytorch_model.bin").write_text("never read")
    fails("Load its .bin files", "export", source, tmp_path / "out")
    command("export", source, tmp_path / "out", "--code-only")
    assert "modeling_jamba.py" in contents(tmp_path / "out") and not any((tmp_path / "out").glob("*safetensors*"))


def test_all_writes_five_code_repos(exports, tmp_path):
    command("export", "--all", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == FAMILY_NAMES
    code = {name: data for name, data in contents(exports["kimi_k3"]).items() if name.endswith(".py")}
    assert code.items() <= contents(tmp_path / "kimi_linear").items()


def test_outside_text_stays_text(source, exports, tmp_path):
    hostile = 'x\n---\n```python\nimport os\n```\n"); <script>'
    edit_json(source / "config.json", architectures=[hostile], _name_or_path=hostile)
    (source / "README.md").write_text(f"---\n{yaml.safe_dump({'license': hostile})}---\n")
    folder = tmp_path / "a\"b'`c"
    command("export", source, folder)
    _, header, body = f"\n{(folder / 'README.md').read_text()}".split("\n---\n")
    assert yaml.safe_load(header)["license"] == hostile
    assert body == (exports["jamba"] / "README.md").read_text().split("\n---\n")[1]
    assert all(path.read_bytes() == (exports["jamba"] / path.name).read_bytes() for path in folder.glob("*.py"))
    fails("Repo id", "export", source, tmp_path / "out", "--code-repo", hostile)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "llama"}', "model_type 'llama'. Ours are"),
        ('{"model_type": "jamba", "num_hidden_layers": 100000000}', "config.json.*num_hidden_layers"),
        ('{"model_type": "jamba",\n}', "config.json is not valid JSON.*line 2"),
        ("[]", "config.json must hold one JSON object"),
    ],
)
def test_a_bad_config_is_named(source, tmp_path, text, message):
    (source / "config.json").write_text(text)
    fails(message, "export", source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_bad_tokenizer_is_named(source, tmp_path):
    edit_json(source / "tokenizer.json", model={"type": "BPE", "vocab": {"a": "n/a"}, "merges": []})
    fails("tokenizer.json is no tokenizer", "export", source, tmp_path / "out")


def test_auto_architecture_lasts_until_it_is_undone(source, exports, tmp_path, capsys):
    command("export", source, tmp_path / "auto", "--auto-architecture")
    auto = contents(tmp_path / "auto")
    assert json.loads(auto["config.json"])["architectures"] == ["AutoModelForCausalLM"]
    assert b"names an Auto class" in auto["README.md"] and b"export --auto-architecture" not in auto["README.md"]
    command("export", tmp_path / "auto", tmp_path / "again")
    assert contents(tmp_path / "again") == auto
    command("export", tmp_path / "auto", tmp_path / "plain", "--no-auto-architecture")
    assert contents(tmp_path / "plain") == contents(exports["jamba"])
    fails("^2$", "export", "--all", tmp_path / "code", "--auto-architecture")
    assert "no `architectures`" in capsys.readouterr().err


def test_auto_architecture_names_a_classifiers_own_auto_class(tmp_path):
    tiny_model("plamo2", AutoModelForSequenceClassification).save_pretrained(tmp_path / "source")
    command("export", tmp_path / "source", tmp_path / "out", "--auto-architecture")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["architectures"] == ["AutoModelForSequenceClassification"]
    command("verify", tmp_path / "out", "--headers-only")
