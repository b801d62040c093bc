"""Writes a checkpoint and the code that it needs as one remote-code repo."""

import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from huggingface_hub.utils import validate_repo_id
from tokenizers import Tokenizer
from tqdm.auto import tqdm
from transformers import GenerationConfig

from modeling.chat_formats import is_publishers, response_template, template_text
from modeling.loading.files import (
    GENERATION_CONFIG,
    INDEX,
    WEIGHTS,
    check_present,
    read_json,
    read_text,
)
from modeling.loading.quantised.settings import unmistakable
from modeling.tokenization import TOKENIZER_CONFIG, TOKENIZER_FILE

from . import card, documents
from .card_metadata import Metadata
from .checkpoint import (
    CONFIG,
    COPIED_FILES,
    FAMILY_NAMES,
    TEXT_FILES,
    Checkpoint,
    Settings,
    family_code,
    family_name,
    files_matching,
)
from .fetch import Fetched, fetched
from .flatten import code_licence
from .shards import write_shards
from .staging import check_destination, staged
from .weights import Weights
from .writing import write_json, write_text

# transformers' class that reads tokenizer.json as it stands, under the name that every version knows.
GENERIC_TOKENIZER = "PreTrainedTokenizerFast"


def hard_link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        raise OSError(
            f"{source} cannot be linked: {error.strerror}. Drop --link, or stay on its file system."
        ) from None


def write_weights(
    checkpoint: Checkpoint, files: list[Path], target: Path, place: Callable[[Path, Path], object]
) -> None:
    for file in files:
        new = target / file.relative_to(checkpoint.folder)
        new.parent.mkdir(parents=True, exist_ok=True)
        place(file.resolve(), new)
    if not (checkpoint.folder / WEIGHTS).exists():
        write_json(target / INDEX, {"metadata": {}, **read_json(checkpoint.folder / INDEX)})


def write_merged(weights: Weights, target: Path) -> None:
    write_shards(({name: weights[name]} for name in tqdm(weights.shapes, "merge", unit=" tensors")), target)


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
    source = checkpoint.tokenizer_folder
    for name, path in checkpoint.files(TEXT_FILES).items():
        if name == GENERATION_CONFIG and not read_text(path).strip():
            continue
        if name.endswith(".json"):
            read_json(path)
        write_text(target / name, read_text(path))
    if (target / TOKENIZER_FILE).exists():
        try:
            Tokenizer.from_file(str(target / TOKENIZER_FILE))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{source / TOKENIZER_FILE} is no tokenizer: {error}. Download it again.") from None
    for name, path in checkpoint.files(COPIED_FILES).items():
        check_present(path)
        shutil.copyfile(path, target / name)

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


def write_documents(source: Fetched, target: Path, replaced: Path, code_repo: str | None) -> None:
    """Copies the licences and writes the card. It comes last, since the card says what the folder holds."""
    folder, adapter = source.checkpoint.folder, source.checkpoint.adapter
    documents.copy_documents(folder, target)
    if adapter and adapter != folder:
        documents.copy_adapters_documents(adapter, target)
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
    if source.origin:
        metadata["base_model"] = source.origin
    documents.write_card(target, card.model_paragraphs(contents), metadata, source=folder, replaced=replaced)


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
    auto_architecture: bool | None = None,
    link: bool = False,
    base: str | None = None,
) -> None:
    if link and code_only:
        raise ValueError("--link is for the weights, which --code-only leaves out. Drop one of them.")
    if code_repo:
        validate_repo_id(code_repo)
    checkpoint, _, merge = found = fetched(source, destination, revision, code_only, force, base)
    if link and merge:
        raise ValueError(f"--link is for weights that stay as they are, but {source} holds an adapter. Drop it.")
    files, shapes = ([], {}) if code_only or merge else checkpoint.checked_weights()
    with staged(destination, force) as target:
        write_settings(checkpoint, target, code_repo, auto_architecture)
        if not code_repo:
            write_code(checkpoint.code(), target)
        if files:
            write_weights(checkpoint, files, target, hard_link if link else shutil.copyfile)
            guard_quantisation(target, shapes)
        if merge:
            write_merged(merge, target)
        write_documents(found, target, destination, code_repo)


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
