"""Publishes a verified export in one commit. The hub keeps every file that it has received, so a rerun resumes."""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from modeling.loading.files import INDEX, WEIGHTS, read_text

from .card import published
from .verify import verify

PAUSES = (2, 10, 30)  # seconds before each further attempt


def files_to_send(folder: Path, code_only: bool) -> list[str]:
    """Hidden files may hold secrets, so they stay, as do Python's and Trainer's leftovers."""
    names = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        private = any(part.startswith((".", "__pycache__", "checkpoint-")) for part in name.parts)
        pickled = path.suffix in (".bin", ".pt", ".pth")
        weights = path.suffix == ".safetensors" or path.name == INDEX
        if path.is_file() and not private and not pickled and not (code_only and weights):
            names.append(name.as_posix())
    return names


def status_of(error: BaseException | None) -> int | None:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code
    # hf_xet raises ConnectionError for a refusal too, and has the status only in its text.
    if isinstance(error, ConnectionError) and (found := re.search(r"HTTP status \w+ error \((\d{3})", str(error))):
        return int(found[1])
    return status_of(error.__cause__) if error else None


def may_pass(error: Exception, status: int | None) -> bool:
    if status:
        return status >= 500 or status in (408, 429)
    if isinstance(error, OfflineModeIsEnabled):  # a ConnectionError too
        return False
    return isinstance(error, (ConnectionError, TimeoutError)) or not isinstance(error, (ValueError, OSError))


def with_retries(attempt: Callable[[], str], pauses: tuple[int, ...]) -> str:
    try:
        return attempt()
    except Exception as error:  # lost connections have other types in each version of huggingface_hub
        status = status_of(error)
        if status in (401, 403):
            raise PermissionError(f"The hub refused: {error}\nRun `hf auth login` with a write token.") from error
        if not may_pass(error, status):
            raise OSError(f"The upload failed: {error}") from error
        if not pauses:
            raise OSError(f"The upload failed: {error}\nRun the same command again to resume it.") from error
        print(f"upload: {status or type(error).__name__}; trying again in {pauses[0]} s", file=sys.stderr)
    time.sleep(pauses[0])
    return with_retries(attempt, pauses[1:])


def upload(
    folder: Path,
    repo: str,
    *,
    private: bool = False,
    revision: str | None = None,
    pull_request: bool = False,
    dry_run: bool = False,
    code_only: bool = False,
    headers_only: bool = False,
    device: str = "cpu",
) -> None:
    validate_repo_id(repo)
    if not dry_run and not get_token():
        raise PermissionError("There is no hub token. Run `hf auth login`, or set HF_TOKEN.")
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Name an export's folder, or send a single file with `hf upload`.")
    if reason := verify(folder, code_only=code_only, headers_only=headers_only, device=device):
        raise ValueError(f"{folder} is not an export: {reason}. Run `hybridlm export` on it, and upload the result.")
    names = files_to_send(folder, code_only)
    if dry_run:
        for name in names:
            print(f"{(folder / name).stat().st_size:>15,}  {name}")
        print(f"upload: these {len(names)} files would go to {repo}; nothing was sent")
        return
    api = HfApi()

    def send() -> str:
        full_name = api.create_repo(repo, private=private or None, exist_ok=True).repo_id
        if private and not api.model_info(full_name).private:
            raise ValueError(f"{full_name} exists and is public. Make it private on the hub, or drop --private.")
        if revision and not revision.startswith("refs/pr/") and not pull_request:
            api.create_branch(full_name, branch=revision, exist_ok=True)
        operations: list[CommitOperationAdd | CommitOperationDelete] = []
        for name in names:
            content: Path | bytes = folder / name
            if name == "README.md":
                content = published(read_text(folder / name), full_name, revision).encode()
            operations.append(CommitOperationAdd(name, content))
        if INDEX in names and WEIGHTS not in names and WEIGHTS in api.list_repo_files(full_name, revision=revision):
            operations.append(CommitOperationDelete(WEIGHTS))  # transformers would load it in place of the new shards
        commit = api.create_commit(
            full_name, operations, commit_message="Upload with hybridlm", revision=revision, create_pr=pull_request
        )
        return commit.pr_url or commit.commit_url

    print(f"upload: {with_retries(send, PAUSES)}")
