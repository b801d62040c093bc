"""Each request of a batch may name its own adapter."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import ContinuousBatchingConfig

from ..ops.compare import DEVICE
from ..tiny import tiny_model
from .test_batching import assert_greedy, prompt

CONFIG = ContinuousBatchingConfig(return_logprobs=True, max_batch_tokens=16, use_async_batching=True)


def with_two_adapters(name, **second):
    first = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_model(name), first, adapter_name="first")
    model.add_adapter("second", LoraConfig(**{"r": 3, "init_lora_weights": False, **second}))
    return model.to(DEVICE).eval()


@pytest.mark.parametrize(
    "name, second",
    [
        ("jamba", {"target_modules": ["x_proj"], "modules_to_save": ["lm_head"]}),
        ("kimi_linear", {"target_modules": ["kv_b_proj", "embed_tokens"], "use_dora": True}),
    ],
)
@torch.no_grad()
def test_each_request_equals_the_model_with_its_adapter_alone(name, second):
    """All share one prompt, so a prefix that passed from one adapter to another would show."""
    model, ids = with_two_adapters(name, **second), prompt(20)
    for key, weight in model.named_parameters():
        if "modules_to_save" in key:
            weight.mul_(1.5)
    names = ["second", None, "__base__", "first", "second"]
    outputs = model.generate_batch([ids] * 5, None, CONFIG, max_new_tokens=3, eos_token_id=-1, adapter=names)
    assert model.active_adapters == ["first"]
    assert len({round(output.logprobs[0], 4) for output in outputs.values()}) == 3
    for adapter, output in zip(names, outputs.values()):
        model.base_model.disable_adapter_layers() if adapter == "__base__" else model.base_model.enable_adapter_layers()
        model.set_adapter(adapter if adapter in model.peft_config else "first")
        assert_greedy(model, ids, output.generated_tokens, output.logprobs)


@pytest.mark.once
def test_an_adapter_that_cannot_be_applied_fails_its_request_alone():
    model, ids = with_two_adapters("jamba", target_modules=["x_proj"]), prompt(4)

    def errors(*names, **options):
        outputs = model.generate_batch([ids] * len(names), max_new_tokens=2, adapter=names, **options)
        return [output.error for output in outputs.values()]

    unknown, wrong, fine = errors("third", 3, "first")
    assert "'third'" in unknown and "'second'" in unknown and "name of one adapter" in wrong and fine is None
    with pytest.raises(ValueError, match="1 names for 2 prompts"):
        model.generate_batch([ids, ids], adapter=["first"])
    manager = model.init_continuous_batching()
    manager.add_request(ids, max_new_tokens=2, adapter="second")
    model.delete_adapter("second")
    manager.start()
    assert "'second'" in manager.get_result(timeout=30).error
    manager.stop()
    model.merge_adapter()
    merged, fine = errors("__base__", None)
    assert "unmerge_adapter" in merged and fine is None
