"""Turns the nested `modeling` package into the flat files that transformers loads as remote code."""

import importlib.metadata
import re
from collections.abc import Iterable
from importlib.util import resolve_name
from pathlib import Path

import modeling

ROOT = Path(modeling.__file__).parent.parent
RELATIVE_IMPORT = re.compile(r"^([ \t]*from )(\.[\w.]*)(?= import\b)", re.MULTILINE)


def flat_name(module: str) -> str:
    """`modeling.core.model` is `core_model`. A file named after its folder, as `modeling_jamba` is, keeps its name."""
    parts = module.split(".")[1:]
    return parts[-1] if parts[-1].endswith(f"_{parts[0]}") else "_".join(parts)


def reference(cls: type, code_repo: str | None = None) -> str:
    """How an `auto_map` names a class, in its own repo or in another."""
    name = f"{flat_name(cls.__module__)}.{cls.__name__}"
    return f"{code_repo}--{name}" if code_repo else name


def flatten(classes: Iterable[type]) -> dict[str, str]:
    """The text of every file that the classes need, lazily imported ones included, by flat file name."""
    files: dict[str, str] = {}
    modules = list(dict.fromkeys(cls.__module__ for cls in classes))
    for module in modules:  # grows as imports are found
        text = ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
        pieces = RELATIVE_IMPORT.split(text)  # text, "from ", target, text, ...
        for position in range(2, len(pieces), 3):
            needed = resolve_name(pieces[position], module.rpartition(".")[0])
            pieces[position] = f".{flat_name(needed)}"
            if needed not in modules:
                modules.append(needed)
        name = f"{flat_name(module)}.py"
        if name in files:
            raise RuntimeError(f"Two modules flatten to {name}. Rename {module}.")
        files[name] = "".join(pieces)
    return files


def code_licence() -> str:
    """The licence of the flat files, from the checkout or else from the installed distribution."""
    if (ROOT / "setup.py").is_file():
        return (ROOT / "LICENSE").read_text(encoding="utf-8")
    installed = importlib.metadata.files("hybridlm") or []
    return next(file for file in installed if file.name == "LICENSE").read_text(encoding="utf-8")
