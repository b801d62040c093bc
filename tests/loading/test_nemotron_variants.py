"""Puzzle, whose layers have their own sizes, and the text models of the multimodal Nemotrons."""

import copy
import json

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from trl import SFTConfig, SFTTrainer

from modeling.layers.router import Router
from modeling.nemotron_h.modeling_nemotron_h import NemotronHLayer

from ..hub.helpers import edit_json
from ..ops.compare import DEVICE
from ..tiny import VARIANTS, close, random_ids, tiny_config, tiny_model, using
from ..tuning.conftest import fresh_accelerate  # noqa: F401
from ..tuning.helpers import QUIET, logged, tokenizer
from .checkpoints import as_bytes, load, read, with_unused, write

IDS = random_ids(2, 9)
BLOCKS = VARIANTS["puzzle"]["block_configs"]


def with_block(index, **changes):
    return [{**block, **changes} if place == index else block for place, block in enumerate(BLOCKS)]


@torch.no_grad()
def test_each_layer_is_that_of_a_plain_model_with_its_values():
    blocks = with_block(0, mamba_num_heads=2, ssm_state_size=8, n_groups=None)
    blocks += [{"block_type": "mlp", "intermediate_size": 40}, {"block_type": "attention", "num_key_value_heads": 1}]
    blocks += [{"block_type": "mamba"}, {**BLOCKS[1], "moe_latent_size": 8, "routed_scaling_factor": 1.0}]
    model = tiny_model("puzzle", block_configs=blocks)
    twin, keys = copy.deepcopy(model), {"moe_shared_expert_intermediate_size": 32, "ssm_state_size": 24}
    for index, (block, letter) in enumerate(zip(blocks, model.config.pattern)):
        own = {key: value for key, value in block.items() if key != "block_type" and value is not None}
        config = tiny_config("nemotron_h-moe", **keys | own, attn_implementation="sdpa")
        twin.model.layers[index] = NemotronHLayer(config, index, letter)
    twin.load_state_dict(model.state_dict())
    close(model(IDS).logits, twin.eval()(IDS, use_cache=False).logits)
    assert [module.routing.top_k for module in model.modules() if isinstance(module, Router)] == [3, 2, 3]
    assert torch.equal(model.generate(IDS, max_new_tokens=4), twin.generate(IDS, max_new_tokens=4, use_cache=False))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"block_configs": with_block(1, num_experts_per_tok=None)}, r"block_configs\[1\].num_experts_per_tok"),
        ({"block_configs": with_block(3, num_experts_per_tok=5)}, r"at most `n_routed_experts`.*block_configs\[3\]"),
        ({"block_configs": with_block(0, hidden_size=64)}, r"block_configs\[0\].hidden_size"),
        ({"block_configs": with_block(2, window_length=8)}, r"block_configs\[2\].window_length"),
        ({"block_configs": with_block(2, block_type="rwkv")}, "`block_type` in each entry"),
        ({"block_configs": "M"}, "`block_configs`"),
        ({"layers_block_type": ["mamba", "moe", "moe", "attention"]}, "an entry for each layer"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"mtp_block_configs": None, "mtp_loss_coef": 1.0}, "mtp_block_configs.n_routed_experts"),
    ],
)
@pytest.mark.parametrize("name", ["puzzle", "bolt"])
def test_a_block_that_describes_no_layer_is_refused(name, changes, words):
    with pytest.raises(ValueError, match=words):
        tiny_model(name, **changes)


def test_only_a_nemotron_is_taken_for_the_text_model_and_an_empty_layout_is_no_head():
    with pytest.raises(ValueError, match="llm_config.model_type"):
        tiny_config("nano_vl", model_type="llama")
    assert tiny_config("bolt", mtp_block_configs=[], mtp_layers_block_type=[]).head_pattern == ""


@pytest.mark.parametrize("name", VARIANTS)
def test_it_generates_batches_and_drafts_as_an_uncached_forward(name, tmp_path):
    with_unused(name, tmp_path)
    model, report = load(tmp_path, output_loading_info=True)
    model.generation_config.eos_token_id = None
    want = model.generate(IDS, max_new_tokens=5, use_cache=False)
    for drafts in ({}, {"prompt_lookup_num_tokens": 2} if name == "nano_vl" else {"use_mtp": True}):
        assert torch.equal(model.generate(IDS, max_new_tokens=5, **drafts), want)
        outputs = model.generate_batch(IDS.tolist(), max_new_tokens=5, warmup=False, **drafts).values()
        assert [output.generated_tokens for output in outputs] == want[:, 9:].tolist()
    assert not any(report.values()) and model.model is model.base_model is getattr(model, model.base_model_prefix)


@pytest.mark.once
def test_the_kernels_take_layers_of_different_sizes(passes):
    model, ids = (
        tiny_model("puzzle", ssm_state_size=96, mamba_num_heads=2, mtp_loss_coef=0.5).to(DEVICE),
        IDS[:1].to(DEVICE),
    )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    def results():
        steps = [model.eval().generate(ids, **options, use_mtp=drafts).logits for drafts in (False, True)]
        return steps, torch.autograd.grad(model.train()(ids, labels=ids).loss, list(model.parameters()))

    with using("torch"):
        want = results()
    with using("triton"):
        close(results(), want)
    assert passes


@pytest.mark.parametrize("name", ["puzzle", "bolt"])
@pytest.mark.parametrize("stored", ["model.", "backbone.", "language_model.model.", "language_model.backbone."])
def test_either_prefix_loads_with_or_without_the_wrappers(name, stored, tmp_path):
    model = with_unused(name, tmp_path)
    wrapper, canonical = stored.removesuffix("model.").removesuffix("backbone."), read(tmp_path)

    def respelled(key):
        key = key.replace(f"{model.base_model_prefix}.", stored, 1)
        return wrapper + key.removeprefix("language_model.") if "lm_head" in key or "mtp." in key else key

    write(tmp_path, tensors := {respelled(key): tensor for key, tensor in canonical.items()})
    for options in ({}, {"mtp_loss_coef": 0.1}):
        loaded, report = load(tmp_path, output_loading_info=True, **options)
        close(loaded(IDS).logits, model(IDS).logits)
        close(loaded.drafting_head().state_dict(), model.mtp.state_dict())
        assert not any(report.values())
    loaded.save_pretrained(tmp_path / "saved")
    as_published = bool(wrapper) == (name == "bolt")
    assert as_bytes(read(tmp_path / "saved")) == as_bytes(tensors if as_published else canonical)
    close(AutoModel.from_pretrained(tmp_path)(IDS)[0], model.base_model(IDS)[0])


@pytest.mark.parametrize("key", ["llm_config", "text_config"])
def test_a_wrappers_config_is_saved_as_it_was_read(key, tmp_path):
    text = {**VARIANTS["puzzle"], "num_local_experts": 512, "architectures": ["NemotronHPuzzleForCausalLM"]}
    outer = {"model_type": "nemotron_h_omni", "eos_token_id": 11, "sound_config": {"model_type": "parakeet"}}
    outer["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    (tmp_path / "config.json").write_text(json.dumps({**outer, key: {**text, "eos_token_id": 2}}))
    config = AutoConfig.from_pretrained(tmp_path)
    saved = json.loads(type(config).from_dict(config.to_dict()).to_json_string())
    assert outer.items() <= saved.items() and text.items() <= saved[key].items() and saved[key]["eos_token_id"] == 2
    assert not {"n_routed_experts", "num_experts_per_tok", "quantization_config"} & saved[key].keys()
    config.eos_token_id = 5
    saved = json.loads(config.to_json_string())
    assert saved["eos_token_id"] == saved[key]["eos_token_id"] == 5


@pytest.mark.parametrize(("named", "ends"), [(None, [2, 11]), (11, [11, 2]), ([7], [7, 2, 11])])
def test_a_wrapper_stops_at_the_end_tokens_of_every_level(named, ends, tmp_path):
    with_unused("bolt", tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=named)
    assert load(tmp_path).generation_config.eos_token_id == ends
    assert AutoModelForCausalLM.from_config(tiny_config("bolt")).generation_config.eos_token_id == [2, 11]


@pytest.mark.parametrize(
    ("name", "token", "words"),
    [
        ("bolt", 96, "an image .`img_context_token_id`"),
        ("nano_omni", 97, "audio .`sound_context_token_id`"),
        ("kimi_k3", 50, "an image .`media_placeholder_token_id`"),
    ],
)
def test_a_placeholder_in_the_input_is_refused_by_name(name, token, words):
    changes = {"media_placeholder_token_id": 50} if name == "kimi_k3" else {}
    model, ids = tiny_model(name, **changes), torch.tensor([[5, token, 6]])
    classifier = tiny_model(name, AutoModelForSequenceClassification, **changes)
    calls = [model, model.base_model, classifier, model.generate, lambda ids: model.generate(input_ids=ids)]
    for call in calls:
        with pytest.raises(ValueError, match=f"token {token}, the placeholder for {words}"):
            call(ids)
    bad, good = model.generate_batch([ids[0].tolist(), [5, 6]], max_new_tokens=2, warmup=False).values()
    assert f"token {token}, the placeholder" in bad.error and len(good.generated_tokens) == 2
    with pytest.raises(ValueError, match="sound_clips is not supported"):
        model(ids[:, :1], sound_clips=torch.ones(1, 8))
    for use_cache in (True, False):  # one that the model itself writes ends no call
        text = model.generate(ids[:, :1], max_new_tokens=3, sequence_bias=[[[token], 1e3]], use_cache=use_cache)
        assert text[0, 1:].tolist() == [token] * 3


@torch.no_grad()
def test_layers_with_different_numbers_of_experts_are_balanced_apart():
    model = tiny_model("puzzle", output_router_logits=True)
    output, losses = model(IDS), []
    for logits, router in zip(output.router_logits, (m for m in model.modules() if isinstance(m, Router))):
        scores, chosen = router.choose(logits)
        load = chosen.flatten().bincount(minlength=scores.shape[1]) / len(scores)
        losses.append(len(load) * (load * (scores / scores.sum(1, keepdim=True)).mean(0)).sum())
    assert [logits.shape[1] for logits in output.router_logits] == [6, 4]
    close(output.aux_loss, sum(losses) / 2)


@pytest.mark.once
@pytest.mark.parametrize("name", ["puzzle", "bolt", "nano_omni"])
def test_trl_trains_it_by_name_and_saves_it_whole(name, tmp_path):
    with_unused(name, tmp_path)
    tokenizer().save_pretrained(tmp_path)
    settings = SFTConfig(tmp_path / "run", **QUIET, max_steps=3, bf16=False, learning_rate=1e-2)
    trainer = SFTTrainer(str(tmp_path), settings, train_dataset=Dataset.from_list([{"text": "w1 w2 w3 w4"}] * 2))
    trainer.train()
    trainer.save_model(tmp_path / "tuned")
    assert logged(trainer)[-1] < logged(trainer)[0] - 0.5 and read(tmp_path / "tuned").keys() == read(tmp_path).keys()
