import errno
import json
import os
import shutil
import signal

import pytest
import yaml
from huggingface_hub import constants
from transformers import AutoTokenizer, TokenizersBackend

from hub_upload import export

from .conftest import SOURCE_CARD, STALE_FILES
from .helpers import command, contents, edit_json, fails, put_in_cache

FAMILY_NAMES = {"phi4flash", "jamba", "nemotron_h", "kimi_linear", "plamo2"}


@pytest.fixture
def source(sources, tmp_path):
    return shutil.copytree(sources["jamba"], tmp_path / "source")


def test_an_export_holds_its_family_and_the_sources_files(sources, exports):
    for name, folder in exports.items():
        before, after = contents(sources[name]), contents(folder)
        assert not after.keys() & set(STALE_FILES)
        assert len({family for family in FAMILY_NAMES for file in after if family in file}) == 1
        for file in before.keys() - {*STALE_FILES, "README.md"}:
            assert file.endswith(".json") and file in after or after[file] == before[file]
        assert all(path.samefile(sources[name] / path.name) for path in folder.glob("*.safetensors"))
        assert len(json.loads(after["config.json"])["auto_map"]) == 5 and b"_old." not in after["config.json"]
        assert after["README.source.md"].decode() == SOURCE_CARD and b"Apache" in after["LICENSE.hybridlm"]
        assert yaml.safe_load(after["README.md"].split(b"---")[1])["license_name"] == "own-terms"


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


def test_nothing_is_overwritten_by_accident(source, tmp_path):
    other, before = tmp_path / "other", contents(source)
    other.mkdir()
    (other / "thesis.txt").write_text("years of work")
    fails("even --force", "export", source, other, "--force")
    (other / "config.json").write_text("{}")
    fails("with --force", "export", source, other)
    for destination in (source, tmp_path):
        fails("replace the source", "export", source, destination, "--force")
    (other / ".git").mkdir()
    fails("Git clone", "export", source, other, "--force")
    assert contents(source) == before and set(contents(other)) == {"thesis.txt", "config.json"}


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("fault", "message"), [(full_disk, "No space"), (lambda *_: signal.raise_signal(signal.SIGTERM), "interrupted")]
)
def test_a_failed_export_leaves_things_as_they_were(source, exports, tmp_path, monkeypatch, fault, message):
    shutil.copytree(exports["plamo2"], tmp_path / "old")
    before = contents(tmp_path)
    monkeypatch.setattr(export, "link_or_copy", fault)
    for name in ("old", "new"):
        fails(message, "export", source, tmp_path / name, "--force")
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_export_leaves_no_destination_and_the_next_tidies_up(source, exports, tmp_path, monkeypatch):
    if not (child := os.fork()):
        try:
            export.link_or_copy = lambda *_: signal.raise_signal(signal.SIGKILL)
            command("export", source, tmp_path / "out")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(os, "link", full_disk)  # any failure to link, as across file systems, means copying
    command("export", source, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(exports["jamba"])
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out"}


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
