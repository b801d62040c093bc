import shutil
import threading

import pytest
from huggingface_hub import constants

from hub_upload import upload
from hub_upload.card import published

from .helpers import command, contents, fails
from .stand_in import TOKEN, Hub


@pytest.fixture
def hub(monkeypatch):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def folder(exports, tmp_path):
    return shutil.copytree(exports["jamba"], tmp_path / "repo")


def arguments(folder, *options):
    return "upload", folder, "me/model", "--headers-only", *options


def test_the_hub_gets_the_export_and_nothing_private(hub, folder):
    want = contents(folder)
    want["README.md"] = published(want["README.md"].decode(), "me/model", None).encode()
    (folder / ".env").write_text("a secret")
    (folder / "training_args.bin").write_text("a pickle")
    command(*arguments(folder, "--private"))
    assert hub.private and hub.branches["main"] == want
    assert b'repo = "me/model"' in want["README.md"]


def test_branches_pull_requests_and_code_alone(hub, folder, capsys):
    command(*arguments(folder, "--revision", "next"))
    assert b"revision='next'" in hub.branches["next"]["README.md"]
    command(*arguments(folder, "--pull-request", "--code-only"))
    assert "/discussions/1" in capsys.readouterr().out
    assert set(hub.branches["refs/pr/1"]) == {name for name in contents(folder) if "safetensors" not in name}
    assert not hub.branches["main"] and not hub.private


def test_an_old_single_file_does_not_hide_new_shards(hub, folder):
    hub.branches["main"] = {"model.safetensors": b"old", "notes.txt": b"kept"}
    command(*arguments(folder))
    assert set(hub.branches["main"]) == {*contents(folder), "notes.txt"}


def test_passing_faults_are_retried(hub, folder):
    hub.faults = [("/create", 503), ("/blob", 500), ("/commit", "drop"), ("/commit", 429)]
    command(*arguments(folder))
    assert not hub.faults and set(hub.branches["main"]) == set(contents(folder))


def test_a_failed_upload_commits_nothing_and_resumes(hub, folder):
    hub.faults = [("/commit", 500)] * (len(upload.PAUSES) + 1)
    fails("again to resume", *arguments(folder))
    assert not hub.branches["main"]
    command(*arguments(folder))
    assert set(hub.branches["main"]) == set(contents(folder))
    assert hub.requests.count("/blob") == len(list(folder.glob("*.safetensors"))) > 1


def test_a_wrong_token_is_not_retried_or_printed(hub, folder, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_wrongAndSecret")
    message = fails("hf auth login", *arguments(folder))
    assert "<token>" in message and "wrongAndSecret" not in message + "".join(capsys.readouterr())
    assert hub.requests.count("/api/repos/create") == 1


def test_private_weights_never_go_to_a_public_repo(hub, folder):
    hub.private = False
    fails("is public", *arguments(folder, "--private"))
    assert not hub.blobs


def test_dry_runs_and_bad_folders_send_nothing(hub, folder, sources, capsys):
    command(*arguments(folder, "--dry-run"))
    assert "modeling_jamba.py" in capsys.readouterr().out
    fails("is not an export", *arguments(sources["jamba"]))
    next(folder.glob("*.safetensors")).write_bytes(b"cut")
    fails("cut short", *arguments(folder))
    assert not hub.requests
