"""Our import: what it puts where tools look, and `hybridlm` beside a user's own modeling.py."""

import importlib
import sys
import types

import pytest
import torch
import transformers

import hybridlm
import modeling
from modeling.families import FAMILIES

from ..hub.helpers import run
from ..loading.checkpoints import stock_class
from ..snippets import PYTHONPATH
from ..tiny import TINY, tiny_model


@pytest.mark.parametrize("name", TINY)
def test_the_architecture_of_every_save_names_our_class(name, tmp_path):
    for auto in FAMILIES[TINY[name]["model_type"]].models:
        model = tiny_model(name, getattr(transformers, auto))
        model.save_pretrained(tmp_path)
        (architecture,) = transformers.AutoConfig.from_pretrained(tmp_path).architectures
        assert getattr(transformers, architecture) is type(model)


@pytest.mark.parametrize("name", ["jamba", "nemotron_h", "kimi_linear"])
def test_transformers_own_classes_stay_in_their_modules(name):
    for part in ("Config", "Model", "ForCausalLM"):
        stock = stock_class(name, part)
        assert stock.__module__.startswith("transformers.models.")
        assert getattr(transformers, stock.__name__) is getattr(getattr(modeling, name), stock.__name__)


def test_hybridlm_is_another_name_for_the_same_modules():
    from hybridlm.jamba import JambaForCausalLM

    assert JambaForCausalLM is modeling.jamba.JambaForCausalLM and hybridlm.HybridCache is modeling.HybridCache
    assert hybridlm.plamo2 is modeling.plamo2 and modeling.plamo2.__spec__.name == "modeling.plamo2"
    with pytest.raises(ModuleNotFoundError, match="hybridlm.zebra"):
        importlib.import_module("hybridlm.zebra")


BESIDE = """
import importlib, pickle, pkgutil, sys
import transformers as imported_first
import hybridlm, modeling, torch, transformers
from hybridlm.jamba import JambaForCausalLM

assert modeling.MINE and not any(name.startswith("modeling.") for name in sys.modules)
assert imported_first.JambaForCausalLM is transformers.JambaForCausalLM is JambaForCausalLM
model = transformers.AutoModelForCausalLM.from_pretrained("saved")
out = model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, return_dict_in_generate=True)
assert type(model) is JambaForCausalLM and type(out.past_key_values) is hybridlm.HybridCache
assert type(pickle.loads(pickle.dumps(model))) is JambaForCausalLM
torch.save(model, "model.pt")
if importlib.util.find_spec("triton"):
    for module in pkgutil.walk_packages(hybridlm.ops.__path__, "hybridlm.ops."):
        if module.name.endswith("kernels"):
            importlib.import_module(module.name)
"""


@pytest.fixture
def users_folder(tmp_path):
    (tmp_path / "modeling.py").write_text("MINE = True\n")
    return {"cwd": tmp_path, "PYTHONPATH": PYTHONPATH}


@pytest.mark.once
def test_hybridlm_works_beside_a_users_modeling_file(users_folder, tmp_path):
    model = tiny_model("jamba")
    model.save_pretrained(tmp_path / "saved")
    run(sys.executable, "-c", BESIDE, **users_folder)
    assert type(torch.load(tmp_path / "model.pt", weights_only=False)) is type(model)


def test_a_users_module_that_was_imported_first_is_not_taken_for_ours(monkeypatch, tmp_path):
    assert hybridlm._modeling_is_ours()
    theirs = types.ModuleType("modeling")  # a folder without an __init__.py has no file
    monkeypatch.setitem(sys.modules, "modeling", theirs)
    assert not hybridlm._modeling_is_ours()
    theirs.__file__ = str(tmp_path / "modeling" / "__init__.py")
    assert not hybridlm._modeling_is_ours()


@pytest.mark.once
def test_the_commands_find_our_modeling_beside_a_users(users_folder):
    code = "import hub_upload, importlib.util; print(importlib.util.find_spec('modeling').origin)"
    assert run(sys.executable, "-c", code, **users_folder).strip() == modeling.__file__
