"""What people wrote: the card, the files that it shows, and the licences. They pass into every new export."""

import itertools
import re
import shutil
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from modeling.loading.files import check_present, read_text

from . import card
from .card_metadata import Card, Metadata, tags_of
from .checkpoint import FAMILY_NAMES, holds_model

README = "README.md"
# The names of documents, and of folders of them, in lower case.
_NAMES = (
    *("readme*", "*licenc*", "*licens*", "*ライセンス*", "*規約*"),
    *("*notice*", "copying*", "copyright*", "*use*agreement*"),
    *("*_policy", "*-policy", "*policy.*", "*terms?of*", "terms", "terms.*", "legal", "legal.*", "eula*", "*_eula*"),
    *("patents", "patents.*", "authors", "authors.*"),
)
HUB_PATTERNS = ["*" + "".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in name) + "*" for name in _NAMES]
NO_DOCUMENTS = ["*.py", "*.pyc", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.jsonl", "*.csv", "*.parquet"]
_LINK = re.compile(r"[\w%./-]+\.(?:md|txt|pdf|html|rst|png|jpe?g|gif|svg|webp)\b", re.IGNORECASE)


def _is_card(name: str) -> bool:
    return name.lower() in (README.lower(), card.SOURCE_CARD.lower())


def linked_names(folder: Path) -> set[str]:
    """The pages and pictures that a folder's cards name."""
    cards = [read_text(path) for path in folder.iterdir() if _is_card(path.name)]
    return {unquote(link).removeprefix("./") for text in cards for link in _LINK.findall(text)}


def _is_document(name: str, linked: set[str]) -> bool:
    parts = name.lower().split("/")
    written_afresh = _is_card(name) or name == card.CODE_LICENCE
    private = any(part.startswith(".") for part in parts)
    if written_afresh or private or any(fnmatchcase(parts[-1], pattern) for pattern in NO_DOCUMENTS):
        return False
    return name in linked or any(fnmatchcase(part, pattern) for part in parts[:2] for pattern in _NAMES)


def document_names(folder: Path) -> list[str]:
    """The folder's documents. A subfolder that holds a model is another checkpoint or export, and is skipped."""
    linked, paths = linked_names(folder), []
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            paths.append(entry)
        elif not entry.name.startswith(".") and not holds_model(entry):
            paths += sorted(path for path in entry.rglob("*") if not path.is_dir())
    return [name for path in paths if _is_document(name := path.relative_to(folder).as_posix(), linked)]


def is_export(folder: Path) -> bool:
    readme = folder / README
    signed = readme.is_file() and card.SIGNATURE.encode() in readme.read_bytes()
    return signed or (folder / card.CODE_LICENCE).exists() or (folder / card.SOURCE_CARD).exists()


def _readme(folder: Path) -> Path | None:
    return min((path for path in folder.iterdir() if path.name.lower() == README.lower()), default=None)


def _origin_checksum(metadata: Metadata) -> str:
    return card.checksum(str(metadata.get("base_model")).encode())


def _copy(path: Path, wanted: Path) -> Path:
    """Copies a file, under a numbered name if another has the wanted one."""
    check_present(path)
    others = (wanted.with_name(f"{wanted.stem}.earlier-{number}{wanted.suffix}") for number in itertools.count(1))
    for place in itertools.chain([wanted], others):
        if not place.exists() or (place.is_file() and place.read_bytes() == path.read_bytes()):
            break
    place.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(path, place)


def _source_metadata(export: Path) -> Metadata:
    return Card.read(export / card.SOURCE_CARD).metadata if (export / card.SOURCE_CARD).exists() else {}


def _merged(first: Metadata, second: Metadata) -> Metadata:
    tags = tags_of(first) + [tag for tag in tags_of(second) if tag not in tags_of(first)]
    return {**first, **second, **({"tags": tags} if tags else {})}


@dataclass(frozen=True)
class Edits:
    """What a user has changed in an export's card."""

    card: Card
    lines: set[str]
    metadata: Metadata

    @classmethod
    def read(cls, export: Path | None) -> "Edits | None":
        if export is None or not is_export(export) or not (path := _readme(export)) or not path.stat().st_size:
            return None
        edited, before = Card.read(path), {**_source_metadata(export), "library_name": "transformers"}
        metadata = {key: value for key, value in edited.metadata.items() if key != "tags" and before.get(key) != value}
        if metadata.get("pipeline_tag") in card.TASKS.values():
            del metadata["pipeline_tag"]
        if _origin_checksum(metadata) in card.recorded_checksums(edited.body):
            del metadata["base_model"]
        written = [*tags_of(before), "hybridlm", *FAMILY_NAMES]
        if tags := [tag for tag in tags_of(edited.metadata) if tag not in written]:
            metadata["tags"] = tags
        comments = set(re.findall(r"\s#.*", edited.header))
        return cls(edited, card.users_lines(edited.body) | comments, metadata)

    def within(self, other: "Edits | None") -> bool:
        lines, metadata = (other.lines, other.metadata) if other else (set(), {})
        return self.lines <= lines and all(metadata.get(key) == value for key, value in self.metadata.items())


def copy_documents(source: Path, target: Path) -> None:
    """Copies all but the card of an export, which `write_card` brings up to date."""
    for name in document_names(source):
        _copy(source / name, target / name)
    original = source / card.SOURCE_CARD if is_export(source) else _readme(source)
    if original and original.exists():
        Card.read(original)  # an error then names the user's file
        (target / card.SOURCE_CARD).write_bytes(read_text(original).encode())


def copy_adapters_documents(adapter: Path, target: Path) -> None:
    """The base's documents keep their names, and the adapter's card is README.adapter.md."""
    for name in document_names(adapter):
        _copy(adapter / name, target / name)
    if readme := _readme(adapter):
        _copy(readme, target / "README.adapter.md")


def _keep_added_documents(replaced: Path, target: Path, from_a_source: set[str]) -> None:
    for name in document_names(replaced):
        if card.checksum((replaced / name).read_bytes()) not in from_a_source:
            print(f"kept {replaced / name} as {_copy(replaced / name, target / name).relative_to(target)}")


def write_card(target: Path, paragraphs: list[str], metadata: Metadata, *, source: Path | None, replaced: Path) -> None:
    """`replaced` is the folder that `target` will replace. If it is an export, what the user added to it is kept."""
    in_source, in_replaced = Edits.read(source), Edits.read(replaced)
    checksums = {card.checksum((target / name).read_bytes()) for name in (document_names(source) if source else ())}
    if in_source:
        base, metadata = in_source.card, in_source.card.metadata
        checksums |= {_origin_checksum(metadata)} & card.recorded_checksums(base.body)
    else:
        checksums |= {_origin_checksum(metadata)} if "base_model" in metadata else set()
        base = Card("", {}, "")
        metadata = _merged(_source_metadata(target), {"library_name": "transformers", **metadata})

    if in_replaced:
        _keep_added_documents(replaced, target, checksums | card.recorded_checksums(in_replaced.card.body))
    if in_replaced and not in_replaced.within(in_source):
        if in_source is None or in_source.within(in_replaced):
            base, metadata = in_replaced.card, _merged(metadata, in_replaced.metadata)
            if tags := tags_of(metadata):  # in the user's order
                order = tags_of(base.metadata) + tags
                metadata["tags"] = sorted(tags, key=order.index)
            print(f"kept what was added to {replaced / README}")
        else:
            place = _copy(replaced / README, target / "README.earlier.md")
            print(f"kept {replaced / README} as {place.name}, since the source's card has other changes")

    is_users_own = bool(base.body) and card.SIGNATURE not in base.body
    body = base.body if is_users_own else card.with_block(base.body, paragraphs, checksums)
    (target / README).write_bytes(base.text(metadata, body).encode())
