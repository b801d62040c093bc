"""Writes text files as UTF-8, with the same bytes on every system."""

import json
from pathlib import Path

from .checkpoint import Settings


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())


def write_json(path: Path, content: Settings) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")
