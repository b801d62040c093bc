"""Runs a patch as soon as a library is imported, so that we need not import it ourselves."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Watcher:
    def __init__(self, package: str, patch: Callable[[], None]) -> None:
        self.package, self.patch, self.searching = package, patch, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.package or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self.patch()

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def once_imported(package: str, patch: Callable[[], None]) -> None:
    if sys.modules.get(package) is not None:
        patch()
    else:
        sys.meta_path.insert(0, _Watcher(package, patch))
