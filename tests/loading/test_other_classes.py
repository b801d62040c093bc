"""Checkpoints and adapters that transformers' own classes and the publishers' code wrote."""

import copy
import re
import warnings

import pytest
import torch
import transformers
from peft import (
    IA3Config,
    LoraConfig,
    PeftModel,
    VeraConfig,
    get_peft_model,
    inject_adapter_in_model,
    load_peft_weights,
    set_peft_model_state_dict,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForTokenClassification

from hub_upload.verify import verify

from ..tiny import random_ids, tiny_model
from .checkpoints import load, placed, read, stock_class, write

IDS = random_ids(2, 9)
STOCK = ["jamba", "nemotron_h-moe", "kimi_linear"]
ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in (*STOCK, "kimi_k3")}
    for name, folder in made.items():
        tiny_model(name).save_pretrained(folder)
    return made


@torch.no_grad()
def assert_logits(model, expected):
    torch.testing.assert_close(model.eval()(IDS).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("hub_names", [True, False])
@pytest.mark.parametrize("name", STOCK)
def test_a_stock_save_loads_by_every_route_and_is_saved_under_the_hubs_names(name, hub_names, folders, tmp_path):
    stock, saved = stock_class(name).from_pretrained(folders[name]), tmp_path / "saved"
    stock.save_pretrained(saved, save_original_format=hub_names, max_shard_size="60KB")
    expected, tensors = tiny_model(name)(IDS).logits, read(folders[name])
    verify(saved, headers_only=True)
    for stack_experts in (True, False):
        model, info = load(saved, stack_experts=stack_experts, output_loading_info=True)
        assert not any(info.values())
        model.save_pretrained(tmp_path / "again")
        torch.testing.assert_close(read(tmp_path / "again"), tensors, atol=0, rtol=0)
        model.apply(model._init_weights).load_state_dict({key: t + 1 for key, t in read(saved).items()})
        torch.testing.assert_close(
            model.state_dict(), {k: t + 1 for k, t in load(saved, stack_experts=stack_experts).state_dict().items()}
        )
    assert_logits(load(saved, device_map=placed(tiny_model(name), "cpu", "disk"), offload_folder=tmp_path), expected)
    inner = tiny_model(name).base_model.state_dict()
    torch.testing.assert_close(AutoModel.from_pretrained(saved).state_dict(), inner)
    stock.base_model.save_pretrained(tmp_path / "inner", save_original_format=hub_names)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path / "inner").state_dict(), inner)


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_models_config_and_pickled_weights_load(name, folders, tmp_path):
    stock, expected = stock_class(name).from_pretrained(folders[name]), tiny_model(name)(IDS).logits
    torch.save(stock.state_dict(), tmp_path / "pytorch_model.bin")
    stock.config.save_pretrained(tmp_path)
    ours = getattr(transformers, type(stock).__name__)
    assert_logits(ours.from_pretrained(tmp_path, config=stock.config), expected)
    with pytest.raises(TypeError, match="config_class.from_dict"):
        ours(stock.config)


@pytest.mark.parametrize("spelling", ["backbone.embedding.weight", "model.embedding.weight"])
def test_nemotrons_embedding_in_the_singular(spelling, tmp_path):
    model = tiny_model("nemotron_h")
    model.save_pretrained(tmp_path)
    write(tmp_path, {spelling if "embeddings" in key else key: t for key, t in read(tmp_path).items()})
    assert_logits(load(tmp_path), model(IDS).logits)


def test_a_token_classifiers_head_under_its_older_name(tmp_path):
    model = tiny_model("phi4flash", AutoModelForTokenClassification)
    model.save_pretrained(tmp_path)
    write(tmp_path, {key.replace("score.", "classifier."): t for key, t in read(tmp_path).items()})
    assert_logits(AutoModelForTokenClassification.from_pretrained(tmp_path), model(IDS).logits)


@torch.no_grad()
def trained_adapter(model, folder, kind=LoraConfig, **options):
    """Saves an adapter of which every tensor matters, and returns its logits."""
    model = get_peft_model(model, kind(**options))
    for name, weight in model.named_parameters():
        dead = "dt_proj" in name and "Jamba" in type(model.base_model.model).__name__  # the stock class bypasses it
        if weight.requires_grad and not dead:
            weight.add_(0.05 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return model.eval()(IDS).logits


def by_load_adapter(base, adapter, **options):
    model = load(base, **options)
    assert not model.load_adapter(adapter).missing_keys
    return model


def as_a_second_adapter(base, adapter, **options):
    model = get_peft_model(load(base, **options), LoraConfig(target_modules=["v_proj"]))
    model.load_adapter(adapter, "second")
    model.set_adapter("second")
    return model


def by_state_dict(base, adapter, **options):
    model = inject_adapter_in_model(LoraConfig.from_pretrained(adapter), load(base, **options))
    set_peft_model_state_dict(model, load_peft_weights(adapter, "cpu"))
    return model


ROUTES = {
    "PeftModel": lambda base, adapter, **options: PeftModel.from_pretrained(load(base, **options), adapter),
    "load_adapter": by_load_adapter,
    "from_pretrained": lambda base, adapter, **options: load(adapter, **options),
    "second": as_a_second_adapter,
    "state dict": by_state_dict,
}
MAIN_ROUTES = ["PeftModel", "load_adapter"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
STOCK_ADAPTERS = [
    ("jamba", {"target_modules": "all-linear", "lora_dropout": 0.1}, ROUTES),
    ("nemotron_h-moe", {"target_modules": "all-linear", "exclude_modules": ["out_proj"]}, ROUTES),
    ("kimi_linear", {"target_modules": "all-linear", "target_parameters": EXPERTS}, ROUTES),
    (
        "nemotron_h-moe",
        {
            "target_modules": r"model\.layers\.[02]\.mixer\.(in|q)_proj",
            "alpha_pattern": {"model.layers.2.mixer.q_proj": 40},
            "modules_to_save": ["model.embeddings", "lm_head", "norm_f"],
            "use_dora": True,
        },
        MAIN_ROUTES,
    ),
    (
        "nemotron_h-moe",
        {"target_modules": ["q_proj"], "trainable_token_indices": {"model.embeddings": IDS[0].tolist()}},
        MAIN_ROUTES,
    ),
    (
        "nemotron_h-moe",
        {"kind": IA3Config, "target_modules": r"model\..*up_proj", "feedforward_modules": r"model\..*1.*"},
        MAIN_ROUTES,
    ),
    (
        "kimi_linear",
        {
            "target_modules": ["forget_gate.f_b_proj", "mlp.shared_experts.up_proj"],
            "layers_to_transform": [2],
            "rank_pattern": {"forget_gate.f_b_proj": 3},
            "modules_to_save": ["mlp.gate", "conv1d"],
        },
        MAIN_ROUTES,
    ),
    ("nemotron_h-moe", {"kind": VeraConfig, "r": 4, "target_modules": ["up_proj"]}, ["PeftModel"]),
    ("kimi_linear", {"target_modules": r".*mlp\..*_proj"}, MAIN_ROUTES),
]


@pytest.mark.parametrize("name, options, routes", STOCK_ADAPTERS)
def test_a_stock_adapter_applies_in_full(name, options, routes, folders, tmp_path):
    expected = trained_adapter(stock_class(name).from_pretrained(folders[name]), tmp_path, **copy.deepcopy(options))
    assert (expected - tiny_model(name)(IDS).logits).abs().max() > 0.01
    for route in routes:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "(?s).*(missing|unexpected) adapter keys")
            model = ROUTES[route](folders[name], tmp_path)
        assert type(model.get_decoder()).__module__.startswith("modeling."), route
        assert_logits(model, expected)


def test_an_expression_adapts_no_more_than_was_trained(folders, tmp_path):
    """In transformers' spelling it would match the shared experts too."""
    options = {"target_modules": r".*mlp\..*_proj", "init_lora_weights": False}
    expected = trained_adapter(load(folders["kimi_linear"]), tmp_path, **options)
    assert not any("shared" in key for key in load_file(tmp_path / ADAPTER))
    assert_logits(PeftModel.from_pretrained(load(folders["kimi_linear"]), tmp_path), expected)


def test_a_pattern_that_would_apply_in_part_is_refused(folders, tmp_path):
    stock = stock_class("kimi_linear").from_pretrained(folders["kimi_linear"])
    trained_adapter(stock, tmp_path, target_modules=["up_proj"], alpha_pattern={"mlp.*": 3})
    with pytest.raises(ValueError, match="alpha_pattern.*block_sparse_moe.shared_experts.up_proj"):
        PeftModel.from_pretrained(load(folders["kimi_linear"]), tmp_path)


def test_an_adapter_under_jambas_first_names_with_its_routers(folders, tmp_path):
    targets = ["router", "up_proj"]
    expected = trained_adapter(load(folders["jamba"], stack_experts=False), tmp_path, target_modules=targets)
    tensors = load_file(tmp_path / ADAPTER)
    older = {
        re.sub("feed_forward", "moe.experts.0" if ".1.feed" in key else "moe", key): t for key, t in tensors.items()
    }
    save_file(older, tmp_path / ADAPTER)
    model = PeftModel.from_pretrained(load(folders["jamba"], stack_experts=False), tmp_path)
    assert_logits(model, expected)
    assert_logits(model.merge_and_unload(), expected)


@pytest.mark.parametrize("name", [*STOCK, "kimi_k3"])
def test_an_adapter_for_separate_experts_applies_to_both_forms(name, folders, tmp_path):
    targets = ["q_proj", "w1", "w2"] if "kimi" in name else ["up_proj", "down_proj"]
    expected = trained_adapter(load(folders[name], stack_experts=False), tmp_path, target_modules=targets)
    for route in ROUTES if name == "jamba" else MAIN_ROUTES:
        if route == "state dict":  # the adapter is injected before its tensors are known
            with pytest.raises(ValueError, match=r"experts\.0.*stack_experts=False"):
                ROUTES[route](folders[name], tmp_path)
        else:
            assert_logits(ROUTES[route](folders[name], tmp_path), expected)
        assert_logits(ROUTES[route](folders[name], tmp_path, stack_experts=False), expected)


@pytest.mark.filterwarnings("ignore:target_parameters")
def test_an_adapter_for_stacked_experts_names_the_way_out(folders, tmp_path):
    trained_adapter(
        load(folders["jamba"]), tmp_path, target_modules=["q_proj"], target_parameters=["experts.down_proj"]
    )
    with pytest.raises(ValueError, match="for stacked experts"):
        by_load_adapter(folders["jamba"], tmp_path, stack_experts=False)


def test_a_tensor_without_a_place_stops_every_route_and_leaves_the_model_usable(folders, tmp_path):
    base = folders["jamba"]
    trained_adapter(load(base), tmp_path, target_modules=["q_proj"])
    stray = {"base_model.model.model.layers.7.self_attn.q_proj.lora_A.weight": torch.ones(8, 32)}
    save_file(load_file(tmp_path / ADAPTER) | stray, tmp_path / ADAPTER)
    for route in ROUTES.values():
        with pytest.raises(ValueError, match=r"no place for the adapter's model\.layers\.7"):
            route(base, tmp_path)
    model = load(base)
    with pytest.raises(ValueError, match="no place"):
        model.load_adapter(tmp_path)
    assert_logits(model, tiny_model("jamba")(IDS).logits)


def test_an_adapter_of_another_method_for_separate_experts_separates_them(folders, tmp_path):
    options = {"kind": IA3Config, "target_modules": ["up_proj"], "feedforward_modules": []}
    expected = trained_adapter(load(folders["jamba"], stack_experts=False), tmp_path, **options)
    assert_logits(by_load_adapter(folders["jamba"], tmp_path), expected)


def test_an_adapter_for_offloaded_layers_is_refused(folders, tmp_path):
    trained_adapter(load(folders["jamba"]), tmp_path, target_modules=["in_proj"])
    with pytest.raises(ValueError, match="in_proj.* would be lost"):
        load(tmp_path, device_map=placed(tiny_model("jamba"), "cpu", "disk"), offload_folder=tmp_path / "disk")


def test_targets_that_only_separate_experts_have_are_mentioned(said):
    get_peft_model(tiny_model("kimi_linear"), LoraConfig(target_modules=["q_proj", "w1"]))
    assert said("names w1, but the experts are stacked")


def test_peft_treats_other_models_as_before(folders):
    with pytest.raises(ValueError, match="incompatible with Mamba"):
        stock = stock_class("nemotron_h").from_pretrained(folders["nemotron_h-moe"])
        get_peft_model(stock, LoraConfig(target_modules=["out_proj"]))
