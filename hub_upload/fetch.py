"""Finds what a command's source names: a checkpoint or an adapter with its base, in a folder or on the hub."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from modeling.loading.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_of_adapter, is_adapter
from modeling.loading.files import INDEX, WEIGHTS, CheckpointError, weight_files

from . import documents
from .checkpoint import CONFIG, COPIED_FILES, TEXT_FILES, Checkpoint, files_matching
from .merge import Merge, mergeable_config
from .staging import check_destination, check_spared


class Fetched(NamedTuple):
    """origin: the hub id of the checkpoint or the base, if it came from there. merge: an adapter's merged weights."""

    checkpoint: Checkpoint
    origin: str | None
    merge: Merge | None = None


def download(repo: str, revision: str | None, code_only: bool) -> Path:
    """Fetches small files first, so that a wrong model is refused before its weights come. It fetches no code."""
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise FileNotFoundError(f"{repo} is neither a folder nor a hub id (ORG/NAME).") from None

    def fetch(wanted: list[str], unwanted: list[str]) -> Path:
        try:
            return Path(snapshot_download(repo, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted))
        except OSError as error:
            raise OSError(f"{repo} is not a folder, and the hub did not deliver it: {error}") from error

    folder = fetch([CONFIG, INDEX, ADAPTER_CONFIG, *TEXT_FILES, *COPIED_FILES], ["*.py"])
    if (folder / ADAPTER_CONFIG).exists() and not (folder / CONFIG).exists():
        mergeable_config(folder)
    else:
        Checkpoint.read(folder)
    fetch([*documents.HUB_PATTERNS, f"*/{CONFIG}"], documents.NO_DOCUMENTS)  # a config marks another model's folder
    shards = (path.relative_to(folder).as_posix() for path in ([] if code_only else weight_files(folder)))
    weights = [] if code_only else [WEIGHTS, ADAPTER_WEIGHTS, *shards]
    if fetch([CONFIG, *documents.linked_names(folder), *weights], ["*.py"]) != folder:
        raise OSError(f"{repo} changed during the download. Run the same command again.")
    return folder


def needed_files(source: Path) -> list[Path]:
    names = documents.document_names(source) + files_matching(source, TEXT_FILES)
    files = [source / name for name in names] + [path for path in source.iterdir() if path.is_file()]
    with suppress(CheckpointError):  # --code-only needs no sound index
        files += weight_files(source)
    return files


def _found(name: str, revision: str | None, code_only: bool, destination: Path | None) -> Path:
    folder = Path(name) if Path(name).exists() else download(name, revision, code_only)
    if destination is not None and folder.is_dir():
        check_spared(folder, needed_files(folder), destination)
    return folder


def _hub_id(name: str) -> str | None:
    return None if Path(name).exists() else name


def with_base(adapter: Path, base: str | None, destination: Path | None = None) -> Fetched:
    """Merges into `base`, or else into the model that the adapter's config names."""
    mergeable_config(adapter)  # before the base is downloaded
    with base_of_adapter(adapter, base) as (name, revision):
        folder = _found(name, revision, False, destination)
    merge = Merge(Checkpoint.read(folder), adapter)
    return Fetched(merge.checkpoint, _hub_id(name), merge)


def is_to_merge(folder: Path, base: str | None, code_only: bool) -> bool:
    merges = is_adapter(folder, base)
    if merges and code_only:
        raise ValueError(f"{folder} holds an adapter, whose weights --code-only would leave out. Drop it.")
    if not merges and (folder / ADAPTER_CONFIG).exists():
        print(f"{folder} holds a model and an adapter. The adapter is left out; `--base {folder}` merges it.")
    return merges


def fetched(
    source: str, destination: Path, revision: str | None, code_only: bool, force: bool, base: str | None
) -> Fetched:
    """The source, once it is known that writing `destination` loses nothing."""
    if Path(source).exists():
        if revision:
            raise ValueError(f"--revision is for a hub id, but {source} is a folder.")
        check_spared(Path(source), [], destination)
    check_destination(destination, force)
    folder = _found(source, revision, code_only, destination)
    if is_to_merge(folder, base, code_only):
        return with_base(folder, base, destination)
    return Fetched(Checkpoint.read(folder), _hub_id(source))
