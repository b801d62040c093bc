"""One adapter fits quantised and full experts, whether it is stacked or has tensors for each expert."""

import copy
import gc
import json
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Trainer, TrainingArguments

from benchmarks.quantised import quantise
from modeling.compat.torch_ops import OperatorMode
from modeling.layers.experts import ExpertList, Experts
from modeling.layers.quantised_experts import QuantisedExperts
from modeling.runtime.resolved import resolve_model

from ..hub.helpers import command
from ..loading import checkpoints
from ..loading.checkpoints import as_bytes, load, read
from ..tiny import random_ids, tiny_model

IDS = random_ids(2, 9)
UNGATED, GATED = ["experts.up_proj", "experts.down_proj"], ["experts.gate_up_proj", "experts.down_proj"]
once = pytest.mark.once


@pytest.fixture(scope="module", params=["nvfp4", pytest.param("fp8", marks=once), "nf4"])
def case(request, tmp_path_factory):
    """A quantised checkpoint, and a full one of the weights that it stands for. The last two have gates."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "nvfp4":
        (folder / "quantised").mkdir()
        checkpoints.nemotron_nvfp4(folder / "quantised")
    else:
        settings = FineGrainedFP8Config()
        if request.param == "nf4":
            pytest.importorskip("bitsandbytes")
            settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        tiny_model("jamba").save_pretrained(folder / "source")
        load(folder / "source", quantization_config=settings, device_map="cpu").save_pretrained(folder / "quantised")
    load(folder / "quantised", device_map="cpu").dequantize().save_pretrained(folder / "full")
    return SimpleNamespace(
        name=request.param,
        folder=folder,
        quantised=lambda **options: load(folder / "quantised", device_map="cpu", **options),
        full=lambda **options: load(folder / "full", **options),
        targets=UNGATED if request.param == "nvfp4" else GATED,
    )


def forms(model):
    return {type(module) for module in model.modules()} & {Experts, ExpertList, QuantisedExperts}


def adapted(model, folder=None, **options):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **options)).eval()
    if folder:
        model.save_pretrained(folder)
    return model


@torch.no_grad()
def assert_logits(model, other, atol=2e-4):
    torch.testing.assert_close(model(IDS).logits, other(IDS).logits, atol=atol, rtol=0)


def test_they_are_two_tensors_a_layer_and_save_as_separate_ones_do(case, tmp_path):
    model, separate = case.quantised(), case.quantised(stack_experts=False)
    assert forms(model) == {QuantisedExperts} and forms(separate) == {ExpertList}
    assert {name.partition(".experts.")[2] for name, _ in model.named_parameters() if ".experts." in name} == {
        target.removeprefix("experts.") for target in case.targets
    }
    assert model.num_parameters() == separate.num_parameters()
    assert_logits(model, separate, 1e-6)
    torch.save(model, tmp_path / "model.pt")
    for twin in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert_logits(twin, model, 0)
    model.save_pretrained(tmp_path / "stacked")
    separate.save_pretrained(tmp_path / "separate")
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("stacked", "separate")]
    assert files[0] == files[1] and as_bytes(read(tmp_path / "stacked")) == as_bytes(read(case.folder / "quantised"))


@once
def test_a_state_dict_shares_their_memory_and_loads_into_it(case):
    model = case.quantised()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if ".experts.1.down_proj.weight" in name}
    name = next(name for name in tensors if name.endswith(".weight"))
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors.values())
    kept, before = tensors[name].clone(), model(IDS).logits
    tensors[name].view(torch.uint8).zero_()
    assert not torch.equal(model(IDS).logits, before)
    stray = name.replace("experts.1", "experts.99")
    report = model.load_state_dict({name: kept, stray: kept}, strict=False)
    assert torch.equal(model(IDS).logits, before)
    assert report.unexpected_keys == [stray] and name.replace("experts.1", "experts.2") in report.missing_keys
    with pytest.raises(RuntimeError, match="size mismatch for 1.down_proj.weight"):
        model.load_state_dict({name: kept[:1]}, strict=False)


def test_a_stacked_adapter_trains_as_on_the_full_weights_and_fits_both(case, tmp_path):
    models = [
        adapted(base(), target_modules="all-linear", target_parameters=case.targets)
        for base in (case.full, case.quantised)
    ]
    gradients = []
    for model in models:
        model.train()(IDS, labels=IDS).loss.backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    full, model = (model.eval() for model in models)
    assert forms(model) == {QuantisedExperts}
    assert torch.equal(*(each.generate(IDS, max_new_tokens=3) for each in (model, full)))
    with model.disable_adapter():
        assert_logits(model, case.full())
    model.save_pretrained(tmp_path / "adapter")
    for base in (case.quantised(), case.full(), case.quantised().dequantize()):
        assert_logits(again := PeftModel.from_pretrained(base, tmp_path / "adapter"), model)
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    command("export", tmp_path / "adapter", tmp_path / "exported", "--base", case.folder / "full")
    assert read(tmp_path / "merged").keys() == read(case.folder / "full").keys()
    for name in ("merged", "exported", "adapter"):
        assert_logits(load(tmp_path / name, device_map="cpu"), model)


@once
@pytest.mark.parametrize("dequantise", [False, True])
def test_merging_into_the_quantised_model(case, dequantise, tmp_path):
    model, expected = (
        adapted(base(), target_modules=[], target_parameters=case.targets) for base in (case.quantised, case.full)
    )
    if dequantise:
        model.dequantize()
        assert_logits(model, expected)
    model.merge_and_unload().save_pretrained(tmp_path)
    merged = load(tmp_path, device_map="cpu")
    if case.name == "nf4" and not dequantise:  # it is rounded again
        assert forms(merged) == {QuantisedExperts}
        want, base = expected.merge_and_unload().state_dict(), case.full().state_dict()
        merged.dequantize().save_pretrained(tmp_path / "full")
        for name, got in load(tmp_path / "full").state_dict().items():
            assert ".experts." not in name or (got - want[name]).norm() < 0.7 * (base[name] - want[name]).norm()
    else:
        assert forms(merged) == {Experts}
        assert_logits(merged, expected)


EVERY = {"target_modules": ["gate_proj", "up_proj", "down_proj"]}


@pytest.mark.parametrize(
    ("options", "stacks"),
    [
        ({**EVERY, "lora_dropout": 0.1}, True),
        pytest.param({"target_modules": "all-linear", "use_rslora": True}, True, marks=once),
        pytest.param({"target_modules": r".*experts\.\d+\.up_proj"}, True, marks=once),
        pytest.param({"target_modules": r".*experts\.1\.up_proj"}, False, marks=once),
        pytest.param({**EVERY, "rank_pattern": {"1.down_proj": 3}}, False, marks=once),
        pytest.param({**EVERY, "lora_bias": True}, False, marks=once),
    ],
)
def test_an_adapter_with_tensors_for_each_expert_opens_on_both(case, options, stacks, tmp_path):
    trained = adapted(case.quantised(), tmp_path, **options)
    assert forms(trained) == {ExpertList}
    for base, form in ((case.quantised, QuantisedExperts), (case.full, Experts)):
        model = PeftModel.from_pretrained(base(), tmp_path)
        assert forms(model) == {form if stacks else ExpertList}
        assert_logits(model, trained)
    model.save_pretrained(tmp_path / "again")
    assert_logits(PeftModel.from_pretrained(case.quantised(), tmp_path / "again"), trained)
    assert_logits(load(tmp_path, device_map="cpu"), trained)


@once
def test_one_that_goes_on_training_keeps_its_parameters(case, tmp_path, said):
    trained = adapted(case.quantised(), tmp_path, **EVERY)
    assert said(f"much faster with target_parameters={case.targets}")
    again = PeftModel.from_pretrained(case.quantised(), tmp_path, is_trainable=True)
    torch.testing.assert_close(*({n: w for n, w in m.named_parameters() if w.requires_grad} for m in (again, trained)))


@once
def test_idle_targets_in_a_stored_config_change_nothing(case, tmp_path):
    """Of these two, one names stacks that its model lacked, and one names projections that its stacks lacked."""
    each = adapted(case.quantised(), tmp_path / "each", **EVERY)
    file = tmp_path / "each/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_parameters": case.targets}))
    for stack_experts in (True, False):
        assert_logits(PeftModel.from_pretrained(case.quantised(stack_experts=stack_experts), file.parent), each)
    none = adapted(case.full(), tmp_path / "none", **EVERY)
    assert_logits(model := PeftModel.from_pretrained(case.quantised(), tmp_path / "none"), none)
    assert forms(model) == {QuantisedExperts}


@once
def test_several_adapters_share_the_stacks(case, tmp_path):
    first = adapted(case.quantised(), tmp_path / "first", target_modules=[], target_parameters=case.targets)
    second = adapted(case.quantised(), tmp_path / "second", target_modules=["down_proj"])
    both = [PeftModel.from_pretrained(base(), tmp_path / "first") for base in (case.quantised, case.full)]
    for model in both:
        model.load_adapter(tmp_path / "second", "second")
        assert_logits(model, first)
        model.set_adapter("second")
        assert_logits(model, second)
        model.base_model.set_adapter(["default", "second"])
    assert_logits(*both)
    adapted(case.quantised(), tmp_path / "third", target_modules=r".*experts\.1\.up_proj")
    with pytest.raises(ValueError, match="another adapter.*stack_experts=False"):
        both[0].load_adapter(tmp_path / "third", "third")


@once
def test_trainer_resumes_with_checkpointing_where_it_stopped(case, tmp_path):
    def train(folder, resume=None):
        base = prepare_model_for_kbit_training(case.quantised())
        model = adapted(base, target_modules=["q_proj"], target_parameters=case.targets)
        options = TrainingArguments(
            folder, max_steps=2, save_steps=1, per_device_train_batch_size=1, gradient_checkpointing=True, use_cpu=True,
            learning_rate=1e-2, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        start = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}
        Trainer(model, options, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train(resume)
        assert not any(torch.equal(model.get_parameter(name), weight) for name, weight in start.items())
        return {name: model.get_parameter(name) for name in start}

    torch.testing.assert_close(
        train(tmp_path / "whole"), train(tmp_path / "rest", str(tmp_path / "whole/checkpoint-1"))
    )


@once
def test_experts_that_cannot_be_stacked_refuse_a_stacked_adapter(case):
    with pytest.raises(ValueError, match="are separate modules. Load the model without stack_experts=False"):
        adapted(case.quantised(stack_experts=False), target_modules=["q_proj"], target_parameters=case.targets)


@once
@pytest.mark.parametrize("stacks", [[], UNGATED])
def test_adapters_take_the_dtype_that_the_model_was_cast_to(stacks):
    model = quantise(tiny_model("nemotron_h-moe"), "fp8").to(torch.bfloat16)
    config = LoraConfig(target_modules="all-linear", target_parameters=stacks)
    model = get_peft_model(model, config, autocast_adapter_dtype=False)
    assert {weight.dtype for name, weight in model.named_parameters() if "lora_" in name} == {torch.bfloat16}


@once
def test_stacks_that_no_kernel_reads_get_no_graph():
    for inner, graphable in ((16, True), (18, False)):  # FP8's codes are read four at a time
        model = quantise(tiny_model("nemotron_h-moe", moe_intermediate_size=inner), "fp8")
        assert forms(model) == {QuantisedExperts}
        assert resolve_model(model.base_model).own_limits().no_graphs != graphable


@once
@torch.no_grad()
def test_moved_stacks_drop_the_graphs_and_are_read_at_their_new_place(case):
    model = case.quantised()
    before, resolved = model.generate(IDS, max_new_tokens=4), resolve_model(model.base_model)
    for experts in (module for module in model.modules() if isinstance(module, QuantisedExperts)):
        old, experts.down_proj.data = experts.down_proj.data, experts.down_proj.data.clone()
        old.zero_()
    assert resolve_model(model.base_model) is not resolved
    assert torch.equal(model.generate(IDS, max_new_tokens=4), before)


@once
def test_stacks_are_resolved_without_a_torch_operation_and_keep_no_moved_memory(case):
    experts = next(module for module in case.quantised().modules() if isinstance(module, QuantisedExperts))
    experts.stacks()
    with OperatorMode(lambda operator, _: pytest.fail(operator.name)):
        assert experts.stacks()
    old, experts.down_proj.data = StorageWeakRef(experts.down_proj.untyped_storage()), experts.down_proj.data.clone()
    gc.collect()
    assert old.expired()


@once
@pytest.mark.parametrize("narrow", [False, True])
def test_the_stacks_round_their_inputs_as_the_separate_experts_do(case, narrow):
    model = case.quantised(fp8_activations=narrow)
    experts = next(module for module in model.modules() if isinstance(module, QuantisedExperts))
    for stacks in (experts.stacks(), experts.separate().stacks()):
        assert {stack.rounds for stack in stacks} == {narrow and case.name == "fp8"}
