"""A failure here names what a new release of a library has taken away. The table is in private_names.py."""

import importlib
import inspect
import operator
import re
import sys

import pytest
from accelerate import cpu_offload
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import modeling

from ..snippets import ROOT
from .private_names import NAMES, OVERRIDES

ROWS = [(file, row) for file, rows in NAMES.items() for row in rows]


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    import bitsandbytes

    folder, sizes = tmp_path_factory.mktemp("llama"), {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).save_pretrained(folder)
    return {
        "llama": LlamaForCausalLM.from_pretrained(folder),
        "offloaded": cpu_offload(nn.Linear(2, 2), "cpu"),
        "four_bit": bitsandbytes.nn.Linear4bit(2, 2),
    }


def parse(row):
    owner, path, parameters = re.fullmatch(r"([\w.]+):([\w.]+)(?:\((.*)\))?", row).groups()
    return owner, path, parameters.split(", ") if parameters else []


def find(row, instances):
    """The parameters that the row lists, and those that the library has."""
    owner, path, wanted = parse(row)
    member = operator.attrgetter(path)(instances[owner] if owner in instances else importlib.import_module(owner))
    return wanted, list(inspect.signature(member).parameters) if wanted else []


@pytest.mark.parametrize("file, row", ROWS)
def test_the_name_is_still_there(file, row, instances):
    wanted, present = find(row, instances)
    assert set(wanted) <= set(present), f"modeling/{file} passes these"


@pytest.mark.parametrize("row", OVERRIDES)
def test_the_method_that_we_override_is_still_there(row, instances):
    wanted, present = find(row, instances)
    assert present[: len(wanted)] == wanted


@pytest.mark.once
@pytest.mark.parametrize("file", NAMES)
def test_the_table_has_every_private_name_of_the_file(file):
    source = (ROOT / "modeling" / file).read_text(encoding="utf-8")
    used = set(re.findall(r'(?:[."]|import |, )(_[a-z]\w*)', source)) - set(re.findall(r"(?m)^def (\w+)", source))
    assert not used - set(re.findall(r"\w+", " ".join(NAMES[file] + OVERRIDES)))


@pytest.mark.once
def test_the_table_has_every_private_method_that_we_override():
    listed, unlisted = {parse(row)[1].rpartition(".")[2] for row in OVERRIDES}, set()
    for name, module in list(sys.modules.items()):
        classes = inspect.getmembers(module, inspect.isclass) if name.startswith(f"{modeling.__name__}.") else []
        for cls in (cls for _, cls in classes if cls.__module__ == name):
            theirs = [base for base in cls.__mro__ if not base.__module__.startswith(modeling.__name__)]
            for method in (key for key, member in vars(cls).items() if inspect.isroutine(member)):
                if re.match("_[a-z]", method) and method not in listed and any(hasattr(b, method) for b in theirs):
                    unlisted.add(f"{cls.__name__}.{method}")
    assert not unlisted
