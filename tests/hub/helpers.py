import json
import os
import shutil
import subprocess

import pytest

from hub_upload.cli import main


def command(*arguments):
    main([str(argument) for argument in arguments])


def fails(message, *arguments):
    with pytest.raises(SystemExit, match=message) as raised:
        command(*arguments)
    return str(raised.value)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run(*arguments, cwd, **environment):
    """Runs a fresh process that has no hub, and its own caches under `cwd`."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(cwd / "home"), "HF_HUB_CACHE": str(cwd / "hub")}
    env = {**os.environ, **offline, "OMP_NUM_THREADS": "1", **environment}
    done = subprocess.run(list(map(str, arguments)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def put_in_cache(folder, cache, repo):
    """Lays a folder out as the hub cache does: a snapshot of symbolic links to blobs."""
    home, commit = cache / f"models--{repo.replace('/', '--')}", "a" * 40
    blobs, snapshot = shutil.copytree(folder, home / "blobs"), home / "snapshots" / commit
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(commit)
    return snapshot


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
