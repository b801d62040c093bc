import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

from tests.ops.compare import DEVICE
from tests.tiny import random_ids, tiny_model, using

from .helpers import DOCS, assert_same, batch, each_family, each_model, gradients, trained, trainer

# The interpreter's time grows with Mamba-1's channels.
NARROW = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "mamba_expand": 1}


def base(name, narrow=False):
    return tiny_model(name, **NARROW if narrow and name in ("phi4flash", "jamba") else {})


def adapted(name, narrow=False, **options):
    """With the documented targets, and adapters that start away from zero."""
    row = re.search(rf"^\| `{name.removesuffix('-moe')}` \|(.*)\|(.*)\|$", DOCS, re.MULTILINE)
    modules, parameters = (cell.strip(" `").split() for cell in row.groups())
    targets = {"target_modules": modules, "target_parameters": parameters * (name != "nemotron_h")}
    torch.manual_seed(0)
    return get_peft_model(
        base(name, narrow), LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **targets | options)
    )


def trainable(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


@each_model
def test_the_documented_targets_reach_every_projection_and_merge(name, tmp_path):
    model, ids = adapted(name).eval(), random_ids(2, 11)
    assert trainable(model) == trainable(adapted(name, target_modules="all-linear"))
    with torch.no_grad():
        expected = model(ids).logits
        cache = model(ids[:, :-1], use_cache=True).past_key_values
        assert_same(model(ids[:, -1:], cache=cache).logits, expected[:, -1:])
    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(base(name), tmp_path / "adapter")
    assert_same(loaded(ids).logits, expected)

    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged, before = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), tiny_model(name).state_dict()
    assert_same(merged(ids).logits, expected)
    projections = {f"{path}.weight" for path, m in merged.named_modules() if type(m) is nn.Linear and "layers" in path}
    changed = {key for key, weight in merged.state_dict().items() if not torch.equal(weight, before[key])}
    assert changed == projections | {key for key in before if ".experts." in key}


@pytest.mark.once
@each_model
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_every_adapter_gets_the_references_gradient(name, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    model, ids = adapted(name, narrow=True).train().to(DEVICE), random_ids(1, 4).to(DEVICE)
    with using("reference"):
        expected = gradients(model, model(ids, labels=ids).loss)
    assert all(gradient.any() for gradient in expected.values())
    with using(backend):
        assert_same(gradients(model, model(ids, labels=ids).loss), expected, 1e-4)


@each_family
def test_adapters_resume_under_checkpointing(name, tmp_path):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    unbroken = trained(adapted(name), tmp_path, save_strategy="steps", save_steps=1)
    resumed = trainer(adapted(name), tmp_path, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same(resumed.model.state_dict(), unbroken)


@each_model
def test_a_hooked_projection_is_called_as_a_module(name):
    model, called = tiny_model(name), set()
    linears = {module for module in model.modules() if isinstance(module, nn.Linear)}
    for linear in linears:
        linear.register_forward_hook(lambda module, *_: called.add(module))
    model.train()(**batch())
    assert called == linears
    with torch.no_grad():
        cache = model.eval()(random_ids(1, 3)).past_key_values
        called.clear()
        model(random_ids(1, 1), cache=cache)
    assert called == linears
