"""Each request of a batch may name its own adapter."""

import gc
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.functional import set_adapter
from torch import nn
from transformers import ContinuousBatchingConfig

from benchmarks.quantised import quantise
from modeling.layers.quantised_experts import QuantisedExperts
from modeling.runtime.batching.scheduler import Scheduler

from ..drafting.helpers import CONSTANT, LOOKUP, block_drafter, with_head
from ..loading.checkpoints import WIDE_NEMOTRON
from ..ops.compare import DEVICE
from ..tiny import tiny_model, using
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


def with_mixed_adapters(model, **last):
    """They differ in rank, scale and targets. The first is the active one, and only it and the next adapt experts."""
    inner = list(model.base_model.named_modules())
    names = sorted({path.rpartition(".")[2] for path, module in inner if isinstance(module, nn.Linear)} - {"kv_b_proj"})
    stacks = sorted({f"experts.{key}" for p, m in inner if p.endswith(".experts") for key, _ in m.named_parameters()})
    configs = {
        "every": {"r": 2, "lora_alpha": 1, "target_modules": names, "target_parameters": stacks or None},
        "wide": {"r": 20, "lora_alpha": 30, "target_modules": names[::2], "target_parameters": stacks or None},
        "other": {"r": 8, "use_rslora": True, "lora_alpha": 2, "target_modules": names[1::2], **last},
    }
    for name, keys in configs.items():
        model.add_adapter(LoraConfig(init_lora_weights=False, **keys), name)
    set_adapter(model, "every")
    return model.to(DEVICE).eval()


def assert_each_as_alone(model, names, prompts, outputs):
    for name, ids, output in zip(names, prompts, outputs.values(), strict=True):
        assert output.error is None
        set_adapter(model, [] if name == "__base__" else name or "every")
        assert_greedy(model, ids, output.generated_tokens, output.logprobs)
    set_adapter(model, "every")


@pytest.fixture
def together(monkeypatch):
    """The names of each pass's adapters. The interpreter is slow on padding too, so there are few chunks."""
    for module in ("online", "scheduler"):
        monkeypatch.setattr(f"modeling.runtime.batching.{module}.MAX_CHUNKS", 4)
    seen, schedule = [], Scheduler.schedule

    def spy(scheduler):
        output = schedule(scheduler)
        seen.append({scheduler.running[index].adapter for index in output.indices})
        return output

    monkeypatch.setattr(Scheduler, "schedule", spy)
    return seen


def run_mixed(model, names, prompts, tokens=2, **options):
    config = ContinuousBatchingConfig(
        return_logprobs=True, max_batch_tokens=16, max_requests_per_batch=len(names), use_async_batching=True
    )
    with using("triton"):
        return model.generate_batch(prompts, None, config, max_new_tokens=tokens, adapter=names, **options)


SLOW = pytest.mark.slow


@pytest.mark.once
@pytest.mark.parametrize(
    "name, changes",
    [
        ("jamba", {"num_hidden_layers": 2}),
        pytest.param("nemotron_h-moe", {"hybrid_override_pattern": "ME"}, marks=SLOW),
        pytest.param("kimi_k3", {}, marks=SLOW),
        pytest.param("plamo2", {"num_hidden_layers": 2, "full_attention_idx": [1]}, marks=SLOW),
        pytest.param("phi4flash", {}, marks=SLOW),
    ],
)
@torch.no_grad()
def test_different_adapters_share_passes(name, changes, together, passes):
    """All prompts begin alike, so a prefix that passed from one adapter to another would show."""
    model, names = with_mixed_adapters(tiny_model(name, **changes)), ["wide", "__base__", None, "other"]
    prompts = [prompt(9)[:length] for length in (4, 4, 4, 9)]
    outputs = run_mixed(model, names, prompts)
    assert set(names) in together and any(shape.adapters and shape.decodes and shape.prefills for shape in passes)
    assert len({round(output.logprobs[0], 4) for output in outputs.values()}) == len(names)
    assert_each_as_alone(model, names, prompts, outputs)


def small():
    return tiny_model("nemotron_h", hybrid_override_pattern="*-")


@pytest.mark.parametrize(
    "last", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}], ids=str
)
@torch.no_grad()
def test_an_adapter_that_the_kernels_cannot_express_takes_turns_with_the_rest(last, together, said):
    model, names = with_mixed_adapters(small(), **last), ["wide", "other", "every"]
    for key, weight in model.named_parameters():
        if "modules_to_save" in key:
            weight.mul_(1.5)
    outputs = run_mixed(model, names, [prompt(3)] * 3)
    assert together[:4] == [{"wide", "every"}, {"other"}] * 2 and said("'other' take turns") == 1
    assert_each_as_alone(model, names, [prompt(3)] * 3, outputs)


@pytest.mark.once
@torch.no_grad()
def test_graphs_serve_any_adapters_and_outlive_the_manager_but_not_the_factors(together, log):
    model, prompts = with_mixed_adapters(small()), [prompt(1), prompt(1, 1)]
    run_mixed(model, ["wide", "every"], prompts)
    captures, names = log.count("capture"), ["other", "wide"]
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            weight.mul_(2)
    outputs = run_mixed(model, names, prompts)
    assert log.count("capture") == captures > 0
    assert_each_as_alone(model, names, prompts, outputs)
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            weight.data = weight.data * -1
    assert_each_as_alone(model, names, prompts, run_mixed(model, names, prompts))


@SLOW
@pytest.mark.once
@pytest.mark.parametrize("active", ["every", []])
@torch.no_grad()
def test_the_warm_up_captures_the_graphs_of_mixed_traffic(active, together, log, monkeypatch):
    monkeypatch.setattr("modeling.runtime.batching.online.has_kernels", lambda device: True)
    model = with_mixed_adapters(tiny_model("nemotron_h", hybrid_override_pattern="*"))
    set_adapter(model, active)
    config = ContinuousBatchingConfig(max_batch_tokens=16, max_requests_per_batch=2, num_blocks=4)
    with using("triton"), model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        captures = log.count("capture")
        for names in (["wide", "other"], [None, None]):
            with manager.pause():
                for name in names:
                    manager.add_request(prompt(3), max_new_tokens=2, adapter=name)
            assert [manager.get_result(timeout=60).error for _ in names] == [None] * 2
    assert log.count("capture") == captures > 0


@pytest.mark.once
@torch.no_grad()
def test_passes_of_one_adapter_or_none_keep_the_projections_own_kernels(together, passes):
    model = with_mixed_adapters(small())
    for names in (["wide"], [None, "every"], ["__base__"] * 2):
        prompts = [prompt(1, seed) for seed in range(len(names))]
        assert_each_as_alone(model, names, prompts, run_mixed(model, names, prompts))
    assert passes and not any(shape.adapters for shape in passes)


@pytest.mark.once
def test_a_model_that_has_mixed_adapters_is_freed(together):
    with_mixed_adapters(small())  # PEFT's first use may log an exception, whose frames the captured log keeps
    model = with_mixed_adapters(small())
    run_mixed(model, ["wide", "other"], [prompt(1)] * 2, 1)
    held, model = [weakref.ref(weight) for weight in model.parameters()], None
    for _ in range(3):  # each cache lets go of the next one's key
        gc.collect()
    assert not any(weight() is not None for weight in held)


@pytest.mark.once
@pytest.mark.parametrize("name, form", [("jamba", "nvfp4"), pytest.param("nemotron_h-moe", "nf4", marks=SLOW)])
@torch.no_grad()
def test_adapters_share_passes_on_quantised_projections_and_experts(name, form, together):
    if form == "nf4":
        pytest.importorskip("bitsandbytes")
    sizes = {"num_hidden_layers": 1} if name == "jamba" else WIDE_NEMOTRON | {"hybrid_override_pattern": "ME"}
    model, names = tiny_model(name, **sizes).to(DEVICE), ["wide", "__base__", "every", "other"]
    quantise(model, form)
    assert any(type(module) is QuantisedExperts for module in model.modules())
    outputs = run_mixed(with_mixed_adapters(model), names, [prompt(3)] * 4, 1)
    assert set(names) in together and len({round(output.logprobs[0], 4) for output in outputs.values()}) == 4
    assert_each_as_alone(model, names, [prompt(3)] * 4, outputs)


@SLOW
@pytest.mark.once
@pytest.mark.parametrize("kind", ["lookup", "head", "blocks"])
@torch.no_grad()
def test_drafts_are_verified_under_each_requests_adapter(kind, together, passes):
    model = with_head() if kind == "head" else tiny_model("jamba", num_hidden_layers=2, num_experts=1).to(DEVICE)
    options = {
        "lookup": lambda: LOOKUP,
        "head": lambda: {"use_mtp": True, "num_assistant_tokens": 2, **CONSTANT},
        "blocks": lambda: {"assistant_model": block_drafter(model, "dflash"), "num_assistant_tokens": 2, **CONSTANT},
    }[kind]()
    model, names = with_mixed_adapters(model), ["wide", "__base__", "other"]
    prompts = [[5, 6] * length for length in (2, 2, 10)]
    outputs = run_mixed(model, names, prompts, 3, **options)
    assert any(shape.adapters and shape.width for shape in passes)
    assert kind != "lookup" or any(shape.adapters and shape.width and shape.prefills for shape in passes)
    assert_each_as_alone(model, names, prompts, outputs)


@pytest.mark.parametrize("kind", ["lookup", "head"])
@torch.no_grad()
def test_adapters_that_take_turns_draft_too(kind):
    model, names = with_mixed_adapters(with_head()), ["wide", "__base__", None, "other"]
    options = LOOKUP if kind == "lookup" else {"use_mtp": True, "num_assistant_tokens": 2, **CONSTANT}
    prompts = [[5, 6] * length for length in (2, 2, 10, 3)]
    outputs = model.generate_batch(prompts, None, CONFIG, max_new_tokens=10, adapter=names, **options)
    assert_each_as_alone(model, names, prompts, outputs)


@pytest.mark.parametrize(
    "targets", [{"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}, {"target_modules": ["router"]}]
)
@torch.no_grad()
def test_an_adapter_on_a_parameter_is_no_change_of_the_model(targets):
    """PEFT registers that parameter anew in each call."""
    model = get_peft_model(tiny_model("jamba"), LoraConfig(r=2, init_lora_weights=False, **targets)).to(DEVICE).eval()
    (output,) = model.generate_batch([prompt(4)], None, CONFIG, max_new_tokens=4).values()
    assert output.error is None
    assert_greedy(model, prompt(4), output.generated_tokens, output.logprobs)
