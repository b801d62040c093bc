"""The `hybridlm` command: it exports, quantises, verifies, uploads and serves checkpoints."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _OwnModeling:
    """The commands mean the `modeling` beside this package, even in a folder that has a modeling.py of its own."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(Path(__file__).resolve().parents[1])]) if name == "modeling" else None


sys.meta_path.insert(0, _OwnModeling())
