"""The rules for imports that docs/architecture.md states."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

pytestmark = pytest.mark.once
ROOT = Path(__file__).parents[1]
ORDER = ["core", "parallel", "loading", "runtime", "layers", "state", "ops"]


def imported(path):
    """Yields the modules that a file may import, inside functions too."""
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            parts = (*path.parts[: -node.level], *filter(None, (node.module or "").split(".")))
            yield from (parts, *((*parts, alias.name) for alias in node.names))


@pytest.fixture(scope="module")
def imports():
    folders = ("modeling", "hub_upload", "benchmarks")
    paths = [path.relative_to(ROOT) for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return {path.with_suffix("").parts: set(imported(path)) for path in paths}


def test_no_files_import_each_other_in_a_circle(imports):
    assert imports.keys() <= set(TopologicalSorter(imports).static_order())


def test_imports_point_down_the_layers(imports):
    ranks = {("modeling", name): rank for rank, name in enumerate(ORDER)}
    pairs = [(source, target) for source in imports if source[:2] in ranks for target in imports[source]]
    assert pairs and not [pair for pair in pairs if ranks.get(pair[1][:2], len(ORDER)) < ranks[pair[0][:2]]]
