"""The code in the docs."""

import os
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
# For a process that starts in another folder. It keeps the transformers that this one was given.
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def page(path):
    return (ROOT / path).read_text(encoding="utf-8")


def snippets(markdown, language):
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)


def run_python(code):
    """Runs it as a script in the working directory, since transformers reads a model class's file. Gives its names."""
    Path("snippet.py").write_text(code, encoding="utf-8")
    return runpy.run_path("snippet.py")
