"""Writes a checkpoint and the code that it needs as one remote-code repo."""

import json
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from tokenizers import Tokenizer
from transformers import GenerationConfig

from modeling.chat_formats import is_publishers, response_template, template_text
from modeling.loading.files import (
    GENERATION_CONFIG,
    INDEX,
    WEIGHTS,
    CheckpointError,
    check_present,
    read_json,
    read_text,
    weight_files,
)
from modeling.loading.quantised.settings import unmistakable
from modeling.tokenization import TOKENIZER_CONFIG, TOKENIZER_FILE

from . import card, documents
from .card_metadata import Metadata
from .checkpoint import ADAPTER_CONFIG, CONFIG, FAMILY_NAMES, Checkpoint, Settings, family_code, family_name
from .flatten import code_licence
from .staging import check_destination, check_spared, staged

# Written again as UTF-8 without a byte-order mark, which is all that transformers reads.
TEXT_FILES = [
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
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
COPIED_FILES = ["tokenizer.model"]
# transformers' class that reads tokenizer.json as it stands, under the name that every version knows.
GENERIC_TOKENIZER = "PreTrainedTokenizerFast"


def files_matching(folder: Path, patterns: list[str]) -> list[str]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()]
    return sorted({path.relative_to(folder).as_posix() for path in paths})


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())


def write_json(path: Path, content: Settings) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def hard_link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        raise OSError(
            f"{source} cannot be linked: {error.strerror}. Drop --link, or stay on its file system."
        ) from None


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
    Checkpoint.read(folder)
    fetch([*documents.HUB_PATTERNS, f"*/{CONFIG}"], documents.NO_DOCUMENTS)  # a config marks another model's folder
    weights = [] if code_only else [WEIGHTS, *(path.relative_to(folder).as_posix() for path in weight_files(folder))]
    if fetch([CONFIG, *documents.linked_names(folder), *weights], ["*.py"]) != folder:
        raise OSError(f"{repo} changed during the download. Run the same command again.")
    return folder


def needed_files(source: Path) -> list[Path]:
    names = documents.document_names(source) + files_matching(source, TEXT_FILES)
    files = [source / name for name in names] + [path for path in source.iterdir() if path.is_file()]
    with suppress(CheckpointError):  # --code-only needs no sound index
        files += weight_files(source)
    return files


def write_weights(
    checkpoint: Checkpoint, files: list[Path], target: Path, place: Callable[[Path, Path], object]
) -> None:
    for file in files:
        new = target / file.relative_to(checkpoint.folder)
        new.parent.mkdir(parents=True, exist_ok=True)
        place(file.resolve(), new)
    if not (checkpoint.folder / WEIGHTS).exists():
        write_json(target / INDEX, {"metadata": {}, **read_json(checkpoint.folder / INDEX)})


def without_auto_maps(settings: Settings) -> Settings:
    """Drops every `auto_map`, in nested configs too, since they name the source's code, which is not exported."""
    kept = {key: value for key, value in settings.items() if key != "auto_map"}
    return {key: without_auto_maps(value) if isinstance(value, dict) else value for key, value in kept.items()}


def architectures(checkpoint: Checkpoint, auto_architecture: bool | None) -> Settings:
    """The change to the config's `architectures`. With None, it stays as the source has it."""
    if auto_architecture:
        return {"architectures": [checkpoint.auto_class]}
    if auto_architecture is False and checkpoint.auto_class in checkpoint.architectures:
        return {"architectures": [checkpoint.model_class.__name__]}
    return {}


def _write_end_tokens(checkpoint: Checkpoint, path: Path) -> None:
    """Other engines stop only at the tokens that the generation config names."""
    if not path.exists():
        write_text(path, GenerationConfig.from_model_config(checkpoint.config).to_json_string())
    settings = read_json(path)
    if (ends := checkpoint.config.end_tokens(settings.get("eos_token_id"))) != settings.get("eos_token_id"):
        write_json(path, {**settings, "eos_token_id": ends})


def guard_quantisation(target: Path, names: Collection[str]) -> None:
    settings = read_json(target / CONFIG)
    for level in (settings, *settings.values()):
        if isinstance(level, dict) and "quantization_config" in level:
            level["quantization_config"] = unmistakable(level["quantization_config"], names)
    write_json(target / CONFIG, settings)


def write_settings(
    checkpoint: Checkpoint, target: Path, code_repo: str | None, auto_architecture: bool | None = None
) -> None:
    """Writes the configs and the tokenizer."""
    source = checkpoint.folder
    for name in files_matching(source, TEXT_FILES):
        if name == GENERATION_CONFIG and not read_text(source / name).strip():
            continue
        if name.endswith(".json"):
            read_json(source / name)
        write_text(target / name, read_text(source / name))
    if (target / TOKENIZER_FILE).exists():
        try:
            Tokenizer.from_file(str(target / TOKENIZER_FILE))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{source / TOKENIZER_FILE} is no tokenizer: {error}. Download it again.") from None
    for name in files_matching(source, COPIED_FILES):
        check_present(source / name)
        shutil.copyfile(source / name, target / name)

    settings, tokenizer_settings = map(without_auto_maps, (checkpoint.settings, checkpoint.tokenizer_settings))
    settings.update(architectures(checkpoint, auto_architecture), auto_map=checkpoint.auto_map(code_repo))
    if cls := checkpoint.own_tokenizer:
        tokenizer_settings.update(tokenizer_class=cls.__name__, auto_map=checkpoint.tokenizer_auto_map(code_repo))
    elif checkpoint.tokenizer_class:
        tokenizer_settings.update(tokenizer_class=GENERIC_TOKENIZER)
    if checkpoint.tokenizer_class and settings.get("tokenizer_class"):
        settings["tokenizer_class"] = tokenizer_settings["tokenizer_class"]
    write_json(target / CONFIG, settings)
    if tokenizer_settings:
        write_json(target / TOKENIZER_CONFIG, tokenizer_settings)
    if checkpoint.auto_class == "AutoModelForCausalLM":
        _write_end_tokens(checkpoint, target / GENERATION_CONFIG)
    if cls:
        try:
            tokenizer = cls.from_pretrained(target)
        except ValueError as error:
            raise ValueError(str(error).replace(str(target), str(source))) from error
        if tokenizer.is_fast:  # so that transformers splits text rightly even without trust_remote_code
            tokenizer.backend_tokenizer.save(str(target / TOKENIZER_FILE))
    _write_response_template(target, tokenizer_settings, template_text(tokenizer) if cls else "")


def _write_response_template(target: Path, settings: Settings, own_template: str) -> None:
    """It lets `tokenizer.parse_response` and TRL read the model's reasoning and calls without hybridlm."""
    texts = [read_text(target / name) for name in files_matching(target, ["chat_template.jinja", "*/*.jinja"])]
    given, eos = settings.get("chat_template") or "", settings.get("eos_token")
    texts = texts or ([entry["template"] for entry in given] if isinstance(given, list) else [str(given)])
    eos = eos.get("content") if isinstance(eos, dict) else eos
    parsing: object = response_template(own_template or "\n".join(texts), eos if isinstance(eos, str) else None)
    parsing = settings.get("response_template") if is_publishers(settings.get("response_template")) else parsing
    if settings.pop("response_template", None) or parsing:  # it comes last, so that a second export has the same bytes
        write_json(target / TOKENIZER_CONFIG, {**settings, **({"response_template": parsing} if parsing else {})})


def write_card(source: Path, target: Path, replaced: Path, origin: str | None, code_repo: str | None) -> None:
    written, files = Checkpoint.read(target), {path.name for path in target.iterdir()}
    contents = card.Contents(
        family=family_name(written.model_type),
        auto_class=written.auto_class,
        code_repo=code_repo,
        auto_architecture=written.auto_class in written.architectures,
        weights=WEIGHTS in files or INDEX in files,
        tokenizer=any(name.startswith("tokenizer") for name in files),
        chat="chat_template.jinja" in files or bool(written.tokenizer_settings.get("chat_template")),
        source_card=card.SOURCE_CARD in files,
    )
    metadata: Metadata = {"pipeline_tag": card.TASKS[contents.auto_class], "tags": ["hybridlm", contents.family]}
    if origin:
        metadata["base_model"] = origin
    documents.write_card(target, card.model_paragraphs(contents), metadata, source=source, replaced=replaced)


def write_code(code: dict[str, str], target: Path) -> None:
    for name, text in {**code, card.CODE_LICENCE: code_licence()}.items():
        write_text(target / name, text)


def fetched(source: str, destination: Path, revision: str | None, code_only: bool, force: bool) -> Checkpoint:
    """The checkpoint in a folder or on the hub, once it is known that writing `destination` loses nothing."""
    local = Path(source).exists()
    if local and revision:
        raise ValueError(f"--revision is for a hub id, but {source} is a folder.")
    if local:
        check_spared(Path(source), [], destination)
    check_destination(destination, force)
    checkpoint = Checkpoint.read(Path(source) if local else download(source, revision, code_only))
    check_spared(checkpoint.folder, needed_files(checkpoint.folder), destination)
    return checkpoint


def hub_id(source: str) -> str | None:
    return None if Path(source).exists() else source


def export(
    source: str,
    destination: Path,
    *,
    revision: str | None = None,
    code_only: bool = False,
    code_repo: str | None = None,
    force: bool = False,
    auto_architecture: bool | None = None,
    link: bool = False,
) -> None:
    if link and code_only:
        raise ValueError("--link is for the weights, which --code-only leaves out. Drop one of them.")
    if code_repo:
        validate_repo_id(code_repo)
    origin, checkpoint = hub_id(source), fetched(source, destination, revision, code_only, force)
    files, shapes = ([], {}) if code_only else checkpoint.checked_weights()
    with staged(destination, force) as target:
        write_settings(checkpoint, target, code_repo, auto_architecture)
        documents.copy_documents(checkpoint.folder, target)
        if not code_repo:
            write_code(checkpoint.code(), target)
        if files:
            write_weights(checkpoint, files, target, hard_link if link else shutil.copyfile)
            guard_quantisation(target, shapes)
        write_card(checkpoint.folder, target, destination, origin, code_repo)


def export_all(parent: Path, force: bool = False) -> list[Path]:
    """One code repo for each family."""
    destinations = {name: parent / name for name in FAMILY_NAMES}
    for destination in destinations.values():
        check_destination(destination, force)
    for name, destination in destinations.items():
        with staged(destination, force) as target:
            write_code(family_code(name), target)
            metadata: Metadata = {"license": "apache-2.0", "tags": ["hybridlm", name]}
            documents.write_card(target, card.code_paragraphs(name), metadata, source=None, replaced=destination)
    return list(destinations.values())
