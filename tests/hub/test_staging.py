"""What an export may replace, and what it leaves when it fails or overlaps with another."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

from hub_upload import export

from .helpers import command, contents, fails, write_files

pytestmark = pytest.mark.once
MODEL = {"config.json": '{"model_type": "llama"}', "model.safetensors": "weights"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"thesis.txt": "years of work"}, "only a model folder"),
        ({"config.json": '{"port": 8080}', "notes.txt": ""}, "only a model folder"),
        ({"config.json": "// not JSON", "model.safetensors": ""}, "only a model folder"),
        ({"config.json": '{"model_type": "a forest of ours"}', "model.safetensors": ""}, "only a model folder"),
        ({"config.json": '{"model_type": "jamba"}', "train.py": ""}, "only a model folder"),
        ({"modeling_jamba.py": "", "train.py": ""}, "only a model folder"),
        ({**MODEL, ".git/HEAD": ""}, "Git clone"),
        ({**MODEL, "tools/clone/.git": "gitdir: elsewhere"}, "Git clone"),
        ({**MODEL, "checkpoint-500/config.json": "{}"}, "checkpoint-500.*other checkpoint"),
        ({**MODEL, "runs/lora/adapter_config.json": "{}"}, "lora.*other checkpoint"),
    ],
)
def test_force_spares_what_is_not_one_model(sources, tmp_path, files, message):
    write_files(tmp_path, files)
    fails(message, "export", sources["jamba"], tmp_path, "--force")
    assert contents(tmp_path) == {name: text.encode() for name, text in files.items()}


def test_force_replaces_a_model_and_only_force_does(sources, exports, tmp_path):
    write_files(tmp_path, MODEL)
    fails("with --force", "export", sources["jamba"], tmp_path)
    for name in ("jamba", "plamo2"):
        command("export", sources[name], tmp_path, "--force")
        assert contents(tmp_path) == contents(exports[name])


def test_force_spares_the_source(source, tmp_path):
    before = contents(source)
    (tmp_path / "alias").symlink_to(source)
    for destination in (source, tmp_path, tmp_path / "alias"):
        fails("replace the source", "export", source, destination, "--force")
    assert contents(source) == before


@pytest.mark.parametrize("options", [[], ["--code-only"]])
@pytest.mark.parametrize("by_way_of", [False, True])
@pytest.mark.parametrize("pattern", ["*.safetensors", "tokenizer.json", "LICENSE.txt"])
def test_force_spares_a_file_that_the_source_links_to(source, exports, tmp_path, pattern, by_way_of, options):
    out, link = shutil.copytree(exports["jamba"], tmp_path / "out"), min(source.glob(pattern))
    if by_way_of:  # the file is elsewhere, but the source reaches it through a link in the destination
        (out / link.name).unlink()
        (out / link.name).symlink_to(shutil.copy(link, tmp_path))
    link.unlink()
    link.symlink_to(Path("..", "out", link.name))
    fails(f"{link.name}, which the source needs", "export", source, out, "--force", *options)
    assert link.is_file()


def test_an_export_inside_its_source_can_be_written_again(source, exports):
    for _ in range(2):
        command("export", source, source / "export", "--force")
        assert contents(source / "export") == contents(exports["jamba"])


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_overlapping_exports_leave_one_of_them_whole(sources, exports, tmp_path, monkeypatch, options):
    write = export.write_weights

    def write_and_start_another(*arguments):
        write(*arguments)
        monkeypatch.undo()
        if not (tmp_path / "out").exists():
            command("export", sources["plamo2"], tmp_path / "out")

    monkeypatch.setattr(export, "write_weights", write_and_start_another)
    first = "export", sources["jamba"], tmp_path / "out", *options
    command(*first) if options else fails("exists", *first)
    assert contents(tmp_path / "out") == contents(exports["jamba" if options else "plamo2"])
    assert os.listdir(tmp_path) == ["out"]


def test_a_folder_that_a_killed_export_had_moved_aside_comes_back(sources, exports, tmp_path):
    work = tmp_path / ".out.partial-killed"
    shutil.copytree(exports["plamo2"], work / "old")
    (work / "new").mkdir()
    fails("with --force", "export", sources["jamba"], tmp_path / "out")
    assert contents(tmp_path / "out") == contents(exports["plamo2"]) and os.listdir(tmp_path) == ["out"]


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("fault", "message"), [(full_disk, "No space"), (lambda *_: signal.raise_signal(signal.SIGTERM), "interrupted")]
)
def test_a_failed_export_leaves_things_as_they_were(source, exports, tmp_path, monkeypatch, fault, message):
    shutil.copytree(exports["plamo2"], tmp_path / "old")
    before = contents(tmp_path)
    monkeypatch.setattr(export, "write_weights", fault)
    for name in ("old", "new"):
        fails(message, "export", source, tmp_path / name, "--force")
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_export_leaves_no_destination_and_the_next_tidies_up(source, exports, tmp_path):
    if not (child := os.fork()):
        try:
            export.write_weights = lambda *_: signal.raise_signal(signal.SIGKILL)
            command("export", source, tmp_path / "out")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    command("export", source, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(exports["jamba"])
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out"}
