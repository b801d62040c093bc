"""The YAML at the top of a model card, read and written again without changing a word."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from modeling.loading.files import CheckpointError, read_text

Metadata = dict[object, object]
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Scalar:
    """A number, date, truth value or null as it was spelt. Python would turn version 1.10 into 1.1."""

    tag: str
    text: str


class _Loader(yaml.SafeLoader):
    def construct_spelling(self, node: yaml.ScalarNode) -> Scalar | str:
        # PyYAML takes yes, no, on and off for truth values. To the hub they are words, and `no` is Norwegian.
        is_word = node.tag.endswith(":bool") and node.value.lower() not in ("true", "false")
        return node.value if is_word else Scalar(node.tag, node.value)


class _Dumper(yaml.SafeDumper):
    def represent_spelling(self, scalar: Scalar) -> yaml.ScalarNode:
        return self.represent_scalar(scalar.tag, scalar.text)


for _kind in ("bool", "float", "int", "null", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_spelling)
_Dumper.add_representer(Scalar, _Dumper.represent_spelling)


@dataclass(frozen=True)
class Card:
    header: str  # with its two lines of dashes
    metadata: Metadata
    body: str

    @classmethod
    def read(cls, path: Path) -> "Card":
        text = re.sub(r"\r\n?", "\n", read_text(path))
        header = _HEADER.match(text)
        try:
            metadata = yaml.load(header[1], _Loader) if header else None
        except yaml.YAMLError as error:
            raise CheckpointError(f"The metadata at the top of {path} is not valid YAML. Mend it: {error}") from None
        if header and isinstance(metadata, dict):
            return cls(header[0].strip() + "\n", metadata, text[header.end() :])
        return cls("", {}, text)

    def text(self, metadata: Metadata, body: str) -> str:
        """The card with these changes. Unchanged metadata keeps its comments and layout too."""
        if metadata == self.metadata:
            return self.header + body
        header = yaml.dump(metadata, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=sys.maxsize)
        return f"---\n{header}---\n{body}"


def tags_of(metadata: Metadata) -> list[object]:
    tags = metadata.get("tags")
    return tags if isinstance(tags, list) else [tags] if isinstance(tags, str) else []
