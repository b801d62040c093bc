"""Writes a checkpoint and the code that it needs as one remote-code repo."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from tokenizers import Tokenizer
from transformers import GenerationConfig

from modeling.families import FAMILIES
from modeling.loading.files import INDEX, WEIGHTS, check_present, read_json, read_text, weight_files

from . import card
from .checkpoint import CONFIG, TOKENIZER_CONFIG, Checkpoint, family_code, family_name
from .flatten import code_licence
from .staging import check_destination, staged

GENERATION_CONFIG = "generation_config.json"
# Written again as UTF-8 without a byte-order mark, which is all that transformers reads.
TEXT_FILES = [
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    "tokenizer.json",
    "tokenizer.jsonl",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "*quant*_config.json",
]
COPIED_FILES = ["tokenizer.model", "*[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "COPYING*", "*POLICY*"]


def files_matching(folder: Path, patterns: list[str]) -> list[str]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()]
    return sorted({path.relative_to(folder).as_posix() for path in paths if path.suffix != ".py"})


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)


def download(repo: str, revision: str | None, code_only: bool) -> Path:
    """The small files first, so that a wrong model is refused before its weights are fetched. Never its code."""
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise FileNotFoundError(f"{repo} is neither a folder nor a hub id (ORG/NAME).") from None
    patterns = [CONFIG, INDEX, "adapter_config.json", "README.md", card.SOURCE_CARD, *TEXT_FILES, *COPIED_FILES]

    def fetch(*weights: str) -> Path:
        wanted = [*patterns, *weights]
        try:
            return Path(snapshot_download(repo, revision=revision, allow_patterns=wanted, ignore_patterns="*.py"))
        except OSError as error:
            raise OSError(f"{repo} is not a folder, and the hub did not deliver it: {error}") from error

    folder = fetch()
    Checkpoint.read(folder)
    if code_only:
        return folder
    return fetch(WEIGHTS, *(path.relative_to(folder).as_posix() for path in weight_files(folder)))


def write_weights(checkpoint: Checkpoint, files: list[Path], target: Path, place: Callable[[Path, Path], None]) -> None:
    for file in files:
        new = target / file.relative_to(checkpoint.folder)
        new.parent.mkdir(parents=True, exist_ok=True)
        place(file.resolve(), new)
    if not (checkpoint.folder / WEIGHTS).exists():
        write_json(target / INDEX, {"metadata": {}, **read_json(checkpoint.folder / INDEX)})


def without_auto_maps(settings: dict[str, Any]) -> dict[str, Any]:
    """An `auto_map`, a nested config's too, names the source's code, which is not exported."""
    kept = {key: value for key, value in settings.items() if key != "auto_map"}
    return {key: without_auto_maps(value) if isinstance(value, dict) else value for key, value in kept.items()}


def write_settings(checkpoint: Checkpoint, target: Path, code_repo: str | None) -> None:
    """The configs, the tokenizer and the licences."""
    source = checkpoint.folder
    for name in files_matching(source, TEXT_FILES):
        if name.endswith(".json"):
            read_json(source / name)
        write_text(target / name, read_text(source / name))
    if (target / "tokenizer.json").exists():
        try:
            Tokenizer.from_file(str(target / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{source / 'tokenizer.json'} is no tokenizer: {error}. Download it again.") from None
    for name in files_matching(source, COPIED_FILES):
        check_present(source / name)
        shutil.copyfile(source / name, target / name)

    write_json(target / CONFIG, {**without_auto_maps(checkpoint.settings), "auto_map": checkpoint.auto_map(code_repo)})
    if checkpoint.auto_class == "AutoModelForCausalLM" and not (target / GENERATION_CONFIG).exists():
        write_text(target / GENERATION_CONFIG, GenerationConfig.from_model_config(checkpoint.config).to_json_string())

    tokenizer_settings = without_auto_maps(checkpoint.tokenizer_settings)
    if cls := checkpoint.own_tokenizer:
        tokenizer_settings.update(tokenizer_class=cls.__name__, auto_map=checkpoint.tokenizer_auto_map(code_repo))
    if tokenizer_settings:
        write_json(target / TOKENIZER_CONFIG, tokenizer_settings)
    if cls:
        try:
            tokenizer = cls.from_pretrained(target)
        except ValueError as error:
            raise ValueError(str(error).replace(str(target), str(source))) from error
        if tokenizer.is_fast:  # so that transformers splits text rightly even without trust_remote_code
            tokenizer.backend_tokenizer.save(str(target / "tokenizer.json"))


def write_card(checkpoint: Checkpoint, target: Path, origin: str | None, code_repo: str | None) -> None:
    metadata: dict[str, Any] = {"base_model": origin} if origin else {}
    for path in (checkpoint.folder / card.SOURCE_CARD, checkpoint.folder / "README.md"):
        if path.exists():
            text = read_text(path)
            metadata = {**card.kept_metadata(text, str(path)), **({"base_model": origin} if origin else {})}
            if card.SIGNATURE not in text:
                write_text(target / card.SOURCE_CARD, text)
    files = {path.name for path in target.iterdir()}
    chat = "chat_template.jinja" in files or bool(checkpoint.tokenizer_settings.get("chat_template"))
    family = family_name(checkpoint.model_type)
    write_text(target / "README.md", card.model_card(family, checkpoint.auto_class, metadata, files, chat, code_repo))


def write_code(code: dict[str, str], target: Path) -> None:
    for name, text in {**code, card.CODE_LICENCE: code_licence()}.items():
        write_text(target / name, text)


def export(
    source: str,
    destination: Path,
    *,
    revision: str | None = None,
    code_only: bool = False,
    code_repo: str | None = None,
    force: bool = False,
) -> None:
    if code_repo:
        validate_repo_id(code_repo)
    local = Path(source).exists()
    if local and revision:
        raise ValueError(f"--revision is for a hub id, but {source} is a folder.")
    if local and Path(source).resolve().is_relative_to(destination.resolve()):
        raise ValueError(f"Writing {destination} would replace the source. Name a new folder.")
    check_destination(destination, force)
    checkpoint = Checkpoint.read(Path(source) if local else download(source, revision, code_only))
    files = [] if code_only else checkpoint.checked_weights()[0]
    with staged(destination, force) as target:
        write_settings(checkpoint, target, code_repo)
        if not code_repo:
            write_code(checkpoint.code(), target)
        if files:
            write_weights(checkpoint, files, target, link_or_copy)
        write_card(checkpoint, target, None if local else source, code_repo)


def export_all(parent: Path, force: bool = False) -> list[Path]:
    """One code repo for each family."""
    destinations = {name: parent / name for name in map(family_name, FAMILIES)}
    for destination in destinations.values():
        check_destination(destination, force)
    for name, destination in destinations.items():
        with staged(destination, force) as target:
            write_code(family_code(name), target)
            write_text(target / "README.md", card.code_card(name))
    return list(destinations.values())
