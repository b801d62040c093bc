"""A failure here names what a new release of a library has taken away. The table is in private_names.py."""

import importlib
import inspect
import operator
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from accelerate import cpu_offload
from torch import nn
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import modeling

from ..snippets import ROOT
from .private_names import IN_SOME_VERSIONS, NAMES, OPERATORS, OPTIONS, OVERRIDES

ROWS = [(file, row) for file, rows in NAMES.items() for row in rows]


def kernel(x):
    pass


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    import bitsandbytes
    import triton
    from peft import LoraConfig, inject_adapter_in_model

    folder, sizes = tmp_path_factory.mktemp("llama"), {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).save_pretrained(folder)
    llama, ids = LlamaForCausalLM.from_pretrained(folder), torch.ones(1, 3, dtype=torch.long)
    llama.loss_function = nn.functional.cross_entropy
    with mock.patch.object(LlamaForCausalLM, "_sample", autospec=True) as sample:
        llama.generate(ids, attention_mask=ids, past_key_values=(cache := DynamicCache()), max_new_tokens=1)
    llama.gradient_checkpointing_enable()
    stacked = nn.Sequential(nn.Module())
    stacked[0].stack = nn.Parameter(torch.zeros(2, 2, 2))
    return {
        "llama": llama,
        "sampling": SimpleNamespace(**sample.call_args.kwargs),
        "callers_cache": cache,
        "lora": inject_adapter_in_model(LoraConfig(target_modules=["0"]), nn.Sequential(nn.Linear(2, 2)))[0],
        "stack_lora": inject_adapter_in_model(LoraConfig(target_modules=[], target_parameters=["0.stack"]), stacked)[0],
        "compiled": torch.compile(lambda x: x, backend="eager"),
        "autotuner": triton.autotune([triton.Config({})], key=[])(triton.jit(kernel)),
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
@pytest.mark.parametrize("name", OPERATORS)
def test_the_operator_takes_our_arguments(name):
    by_position, by_name = map(str.split, OPERATORS[name])
    present = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
    assert present[: len(by_position)] == by_position and set(by_name) <= set(present)


def test_generate_keeps_a_mask_of_ones_or_notes_its_length(instances):
    mask = getattr(call := instances["sampling"], "attention_mask", None)
    assert (call.generation_config._mask_length if mask is None else mask.shape[1]) == 3


@pytest.mark.once
def test_the_table_has_every_private_name_in_compat():
    unlisted = {}
    for path in (ROOT / "modeling" / "compat").glob("*.py"):
        source, rows = path.read_text(encoding="utf-8"), NAMES.get(f"compat/{path.name}", [])
        used = set(re.findall(r'(?:[."]|import |, )(_(?!hybridlm)[a-z]\w*)', source))
        used -= set(re.findall(r"(?m)^def (\w+)", source))
        listed = re.findall(r"\w+", " ".join([*rows, *OVERRIDES, *OPERATORS, *IN_SOME_VERSIONS, *OPTIONS]))
        unlisted.update(dict.fromkeys(used - set(listed), path.name))
    assert not unlisted


@pytest.mark.once
def test_the_table_has_every_private_method_that_we_override():
    listed, unlisted = {parse(row)[1].rpartition(".")[2] for row in OVERRIDES}, set()
    for name, module in sys.modules.copy().items():
        classes = inspect.getmembers(module, inspect.isclass) if name.startswith(f"{modeling.__name__}.") else []
        for cls in (cls for _, cls in classes if cls.__module__ == name):
            theirs = [base for base in cls.__mro__ if not base.__module__.startswith(modeling.__name__)]
            for method in (key for key, member in vars(cls).items() if inspect.isroutine(member)):
                if re.match("_[a-z]", method) and method not in listed and any(hasattr(b, method) for b in theirs):
                    unlisted.add(f"{cls.__name__}.{method}")
    assert not unlisted
