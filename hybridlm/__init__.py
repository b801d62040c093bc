"""Importing this package makes transformers load five hybrid families with our models.

The code is in the `modeling` folder beside this one. Where `import modeling` finds that folder, `hybridlm.x` is another
name for `modeling.x`. Where it finds a module of the user's, that is left alone, and the code runs as `hybridlm.x`.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

__all__ = ["BlockDrafter", "HybridCache"]

_CODE = Path(__file__).resolve().parent.with_name("modeling")


def _modeling_is_ours() -> bool:
    if "modeling" in sys.modules:
        file = getattr(sys.modules["modeling"], "__file__", None)
    else:
        file = getattr(importlib.util.find_spec("modeling"), "origin", None)
    return file is not None and Path(file).resolve().parent == _CODE


class _Aliases:
    """Imports `hybridlm.x` as the very module `modeling.x`, so that each class exists once."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != __name__ or not rest or importlib.util.find_spec(f"modeling.{rest}") is None:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The default module will do, since `exec_module` replaces it."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"modeling.{module.__name__.partition('.')[2]}")


if _modeling_is_ours():
    importlib.import_module("modeling")
    sys.meta_path.insert(0, _Aliases())
else:
    __path__ = [str(_CODE)]
    importlib.import_module(".registration", __name__).register()

BlockDrafter = importlib.import_module(".core.block_drafter", __name__).BlockDrafter
HybridCache = importlib.import_module(".core.cache", __name__).HybridCache
for _family in importlib.import_module(".families", __name__).FAMILIES.values():
    importlib.import_module(f".{_family.config.__module__.split('.')[1]}", __name__)  # `hybridlm.jamba` and the like
