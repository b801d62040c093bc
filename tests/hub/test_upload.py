import hashlib
import shutil
import threading

import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet import abort_xet_session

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
def xet_hub(hub, tmp_path, monkeypatch):
    """With Xet on, as it is by default. hf_xet's own retries are off, so that each fault reaches us."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    settings = {
        "CACHE": tmp_path / "xet",
        "CLIENT_RETRY_MAX_ATTEMPTS": 0,
        "DATA_DEFAULT_CAS_ENDPOINT": hub.url,
        "TELEMETRY_ENABLED": "false",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"HF_XET_{name}", str(value))
    yield hub
    abort_xet_session()  # a session keeps the settings that it began with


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


def test_passing_faults_are_retried_with_xet(xet_hub, folder, capsys):
    xet_hub.faults = [("/xet-write-token", 503), ("/xorbs", "drop"), ("/shards", 429)]
    command(*arguments(folder))
    assert capsys.readouterr().err.count("trying again") == 3 and not xet_hub.blobs
    for path in folder.glob("*.safetensors"):
        assert xet_hub.branches["main"][path.name] == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([("/xet-write-token", 403)], "hf auth login"),
        ([("/xorbs", 413)], "failed.*413"),
        ([("/xorbs", 500)] * (len(upload.PAUSES) + 1), "again to resume"),
    ],
)
def test_with_xet_a_refusal_is_final_and_so_is_the_last_attempt(xet_hub, folder, faults, message):
    xet_hub.faults = list(faults)
    fails(message, *arguments(folder))
    assert not xet_hub.faults and not xet_hub.branches["main"]


def test_offline_mode_is_not_retried(hub, folder, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fails("HF_HUB_OFFLINE", *arguments(folder))
    assert "trying again" not in capsys.readouterr().err
