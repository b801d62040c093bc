"""The families against transformers' own classes, their configs, their heads and their starting weights."""

import copy
import json
import re
import time
import timeit
import warnings

import dill
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from modeling.families import FAMILIES

from .loading.checkpoints import stock_class
from .tiny import TINY, random_ids, tiny_config, tiny_model, using


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("jamba", {"output_router_logits": True}),
        ("jamba", {"num_experts": 1, "num_experts_per_tok": 1, "mamba_proj_bias": True, "tie_word_embeddings": True}),
        ("nemotron_h", {"use_bias": True, "mlp_bias": True, "chunk_size": 16}),
        ("nemotron_h-moe", {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "chunk_size": 16}),
        ("kimi_linear", {}),
        ("kimi_linear", {"q_lora_rank": 16, "num_experts": 8, "num_expert_group": 4, "topk_group": 2}),
    ],
)
def test_equals_the_class_in_transformers_and_reads_what_it_saves(name, changes, tmp_path):
    model, ids = tiny_model(name, **changes), random_ids(2, 45)
    model.save_pretrained(tmp_path / "ours")
    native = stock_class(name).from_pretrained(tmp_path / "ours")
    assert type(native).__module__.startswith("transformers.")
    got, want = (m(ids, labels=ids, use_cache=False) for m in (model, native))
    close((got.logits, got.loss, got.get("aux_loss")), (want.logits, want.loss, want.get("aux_loss")))
    close(*(torch.autograd.grad(o.loss, m.get_input_embeddings().weight) for o, m in ((got, model), (want, native))))
    native.save_pretrained(tmp_path / "native")
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "native")(ids).logits, got.logits)


@pytest.mark.parametrize("name", TINY)
def test_the_plain_loops_and_eager_attention_agree(name):
    ids = random_ids(2, 21)
    with using("reference"):
        want = tiny_model(name).double()(ids).logits.float()
    model = tiny_model(name)
    close(model(ids).logits, want)
    model.set_attn_implementation("eager")
    assert model.config._attn_implementation == "eager"
    close(model(ids).logits, want)


@pytest.mark.parametrize("name", TINY)
def test_every_head_loads_from_a_causal_checkpoint(name, tmp_path):
    model, ids = tiny_model(name), random_ids(2, 12)
    model.save_pretrained(tmp_path)
    hidden = model.base_model(ids).last_hidden_state
    close(AutoModel.from_pretrained(tmp_path)(ids).last_hidden_state, hidden)

    tagger = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path, num_labels=3)
    out = tagger(ids, labels=ids % 3)
    close((out.logits, out.loss), (tagger.score(hidden), F.cross_entropy(tagger.score(hidden).mT, ids % 3)))

    judge = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    padded = torch.stack([F.pad(ids[0, :8], (4, 0)), F.pad(ids[1, :5], (0, 7))])
    want, labels = judge.score(hidden[[0, 1], [7, 4]]), torch.tensor([2, 0])
    out = judge(padded, attention_mask=padded != 0, labels=labels)
    close((out.logits, out.loss), (want, F.cross_entropy(want, labels)))
    close(judge(inputs_embeds=judge.get_input_embeddings()(padded), attention_mask=padded != 0).logits, want)


@pytest.mark.parametrize("name", TINY)
def test_every_class_has_its_inner_model_under_its_prefix(name):
    for auto in FAMILIES[TINY[name]["model_type"]].models:
        model = tiny_model(name, getattr(transformers, auto))
        assert getattr(model, model.base_model_prefix, model) is model.base_model, auto


@pytest.mark.parametrize("name", TINY)
def test_a_fresh_model_starts_from_the_published_recipe(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(name))
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    model.apply(model._init_weights)
    fresh = AutoModelForCausalLM.from_config(tiny_config(name))
    for weights in (model.state_dict(), fresh.state_dict()):
        for key, tensor in weights.items():
            assert tensor.isfinite().all(), key
            if key.endswith(("dt_bias", "dt_proj.bias")):
                assert 0.00099 < F.softplus(tensor).min() < F.softplus(tensor).max() < 0.101, key
            elif key.endswith("A_log") and "kimi" not in name:
                close(tensor.exp(), torch.arange(1.0, tensor.shape[-1] + 1).expand_as(tensor))
            elif key.endswith(("norm.weight", ".D")):
                assert (tensor == int(name != "plamo2" or key.endswith("D"))).all(), key
            elif key.endswith(("down_proj", "down_proj.weight", "fc2.weight")):
                assert 0.015 < tensor.std() < 0.025, key
    ids = random_ids(2, 30)
    assert abs(fresh(ids, labels=ids).loss.item() - torch.tensor(96.0).log()) < 0.2


@pytest.mark.parametrize("name, shape", [("kimi_linear", (2,)), ("kimi_linear", (16,)), ("kimi_k3", (1, 1, 2, 1))])
def test_a_log_keeps_whichever_published_shape_it_came_in(name, shape, tmp_path):
    model, ids, file = tiny_model(name), random_ids(1, 9), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    weights = load_file(file)
    for key in (key for key in weights if key.endswith("A_log")):
        weights[key] = F.pad(weights[key].flatten()[:2], (0, torch.Size(shape).numel() - 2)).view(shape)
    save_file(weights, file, {"format": "pt"})
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    close(loaded(ids).logits, model(ids).logits)
    loaded.save_pretrained(tmp_path / "again")
    close(load_file(tmp_path / "again" / file.name), weights)


def reloaded(keys, folder):
    (folder / "config.json").write_text(json.dumps(keys))
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    return AutoConfig.from_pretrained(folder), json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("limit", [[0.0, float("inf")], [0.0, 1e308], [0.0, {"__float__": "Infinity"}], None])
@pytest.mark.parametrize(
    "layout",
    [
        {"hybrid_override_pattern": "M-*-E", "num_hidden_layers": 5},
        {"layers_block_type": ["mamba", "mlp", "attention", "mlp", "moe"]},
        {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp", "moe"]},
    ],
)
def test_every_spelling_of_nemotron_h_is_read_and_kept(layout, limit, tmp_path):
    older = {"attention_head_dim": 24, "mamba_n_groups": 2, "mamba_d_conv": 3, "rms_norm_eps": 1e-3}
    keys = {"model_type": "nemotron_h", **layout, **older, "intermediate_size": [40, 56], "mamba_dt_limit": limit}
    config, saved = reloaded(keys, tmp_path)
    assert (config.pattern, config.num_hidden_layers, config.dt_limit) == ("M-*-E", 5, (0, float("inf")))
    assert (config.head_dim, config.n_groups, config.conv_kernel, config.layer_norm_epsilon) == (24, 2, 3, 1e-3)
    assert [config.mlp_width(layer) for layer in (1, 3)] == [40, 56]
    assert {**layout, **older}.items() <= saved.items() and "head_dim" not in saved
    assert len({"hybrid_override_pattern", "layers_block_type"} & set(saved)) == 1
    kinds = layout.get("layers_block_type", ["mamba", "mlp", "attention", "mlp", "moe"])
    assert (config.hybrid_override_pattern, config.layers_block_type) == ("M-*-E", kinds)


def test_either_spelling_of_nemotron_hs_layout_replaces_the_other():
    config = tiny_config("nemotron_h", mtp_hybrid_override_pattern="*E")
    config.layers_block_type = ["mamba", "mlp", "attention", "attention", "mlp"]
    assert config.hybrid_override_pattern == "M-**-" and "hybrid_override_pattern" not in config.to_dict()
    config.hybrid_override_pattern = "MM*M-"
    assert config.layers_block_type[1] == "mamba" and "layers_block_type" not in config.to_dict()
    assert config.mtp_layers_block_type == ["attention", "moe"]
    assert type(config)(layer_types=["linear_attention", "mlp"]).pattern == "M-"


@pytest.mark.parametrize(
    "name, changes, absent",
    [
        ("nemotron_h", {}, "expert|moe|rout|topk|n_group$"),
        ("nemotron_h-moe", {}, "bias_update|time_step_limit"),
        ("jamba", {"num_experts": 1}, "per_tok|expert_layer_period|aux"),
        ("kimi_linear", {}, "situ|attn_res|latent|routed_expert|logit_scale|output_gate|q_lora|nextn"),
        ("kimi_linear", {"first_k_dense_replace": 3}, "group|router|renormalize|freq"),
        ("kimi_linear", {"mlp_layer_types": ["dense", "sparse", "dense"]}, "moe_layer_freq"),
        ("plamo2", {"mamba_enabled": False}, "mamba_step|mamba_d_conv"),
    ],
)
def test_a_save_adds_no_key_of_a_part_that_the_model_lacks(name, changes, absent, tmp_path):
    keys = {**TINY[name], **changes}
    config, saved = reloaded(keys, tmp_path)
    assert keys.items() <= saved.items()
    assert not [key for key in saved.keys() - keys.keys() if re.search(absent, key)]
    assert not [key for key, value in saved.items() if value is None and not key.endswith("_token_id")]
    config.router_aux_loss_coef = 0.5
    assert json.loads(config.to_json_string())["router_aux_loss_coef"] == 0.5


@pytest.mark.parametrize("name", TINY)
def test_a_config_is_read_without_a_warning_and_can_be_walked_and_dilled(name, tmp_path, caplog):
    keys = copy.deepcopy(TINY[name])
    keys.get("text_config", keys).update(rope_scaling=None, rope_theta=10000.0, pruned_heads={})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        config, _ = reloaded(keys, tmp_path)
    assert not caplog.records
    assert all(hasattr(config, key) for key in dir(config))
    assert dill.loads(dill.dumps(config)).to_dict() == config.to_dict()
    config.quantization_config = {"quant_method": "gptq"}
    assert "quantization_config" in dir(config)


@pytest.mark.parametrize(
    "name, key, value",
    [
        ("plamo2", "rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("plamo2", "rope_parameters", {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000}),
        ("plamo2", "rope_parameters", {"full_attention": {"rope_theta": 5.0}}),
        ("plamo2", "partial_rotary_factor", 0.5),
        ("plamo2", "hidden_act", "gelu"),
        ("nemotron_h", "sliding_window", 8),
        ("nemotron_h", "mamba_proj_bias", True),
        ("nemotron_h", "layer_types", ["full_attention"] * 5),
        ("nemotron_h-moe", "n_shared_experts", 2),
        ("jamba", "sliding_window", 8),
        ("jamba", "head_dim", 16),
        ("jamba", "mamba_inner_layernorms", False),
        ("jamba", "layers_block_type", ["attention", "mamba", "mamba"]),
        ("jamba", "is_causal", False),
        ("jamba", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("kimi_linear", "dsa_config", {"dsa_layers": [2]}),
        ("kimi_linear", "attention_bias", True),
        ("kimi_linear", "num_key_value_heads", 2),
        ("kimi_linear", "layer_types", ["full_attention"] * 3),
        ("kimi_linear", "linear_attn_config", {**TINY["kimi_linear"]["linear_attn_config"], "allow_neg_eigval": True}),
        ("kimi_k3", "dsa_config", {"dsa_layers": [2]}),
        ("kimi_k3", "use_grouped_topk", False),
        ("phi4flash", "mamba_dt_rank", 16),
        ("phi4flash", "mamba_conv_bias", False),
        ("phi4flash", "lm_head_bias", True),
        ("phi4flash", "final_logit_softcapping", 30.0),
    ],
)
def test_a_key_that_would_change_the_model_is_refused(name, key, value):
    with pytest.raises(ValueError, match=f"`{key}"):
        tiny_config(name, **{key: value})
    config = tiny_config(name)
    setattr(config, key, value)  # as from_pretrained does with its keywords
    with pytest.raises(ValueError, match=f"`{key}"):
        AutoModel.from_config(config)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("kimi_linear", {"rope_scaling": {"type": "yarn", "factor": 4}, "rope_theta": 10000.0}),
        ("phi4flash", {"embd_pdrop": 0.1}),
        ("plamo2", {"sliding_window": 99}),
    ],
)
def test_a_key_that_the_publishers_code_ignores_too_is_mentioned(name, changes, caplog, said):
    tiny_config(name, **changes)
    assert said(f"`{next(iter(changes))}`") == len(caplog.records) == 1


def test_keys_that_agree_with_the_model_pass(tmp_path):
    marked = ["sliding_attention" if layer in (1, 3) else "full_attention" for layer in range(8)]
    assert tiny_config("phi4flash", layer_types=marked, mamba_dt_rank="auto").layer_types[0] == "linear_attention"
    assert tiny_config("jamba").layers_block_type == ["mamba", "attention", "mamba"]
    plain = {"rope_type": "default", "rope_theta": 500.0}
    keys = {**TINY["plamo2"], "rope_parameters": plain, "architectures": ["PlamoForCausalLM"]}
    config, saved = reloaded(keys, tmp_path)
    assert (config.rope_theta, saved["sliding_window"], saved["architectures"]) == (500, 6, ["Plamo2ForCausalLM"])
    assert AutoConfig.from_pretrained(tmp_path, sliding_window=9).window(1) == 10
    assert reloaded({**TINY["kimi_k3"], "eos_token_id": 7}, tmp_path)[0].eos_token_id == 7


@pytest.mark.parametrize("window", [7, [None, 7, None, None], [None, [None, 7, None, None], None, None]])
def test_phi4flash_takes_the_publishers_window_lists_and_choice_of_attention(window, tmp_path):
    keys = {**TINY["phi4flash"], "sliding_window": window, "_attn_implementation": "flash_attention_2"}
    config, saved = reloaded(keys, tmp_path)
    assert saved["sliding_window"] == 7
    assert AutoModelForCausalLM.from_config(config).config._attn_implementation == "sdpa"


def test_kimi_k3_saves_its_nested_config(tmp_path):
    config, saved = reloaded(TINY["kimi_k3"], tmp_path)
    assert config.attn_res_block_size == 2 and saved["vision_config"] == {"patch_size": 14}
    assert TINY["kimi_k3"]["text_config"].items() <= saved["text_config"].items()
    assert FAMILIES["kimi_k3"].config.from_dict(config.to_dict()).attn_res_block_size == 2


def test_plamo2_cuts_the_logits_of_a_rounded_head():
    model, ids = tiny_model("plamo2", vocab_size=100, tie_word_embeddings=False), random_ids(1, 9)
    out = model(ids, labels=ids)
    assert len(model.lm_head.weight) == 112 and out.logits.shape[-1] == 100
    close(model.train()(ids, labels=ids).loss, out.loss)


def test_plamo2_loads_again_after_its_vocabulary_was_resized(tmp_path):
    model, ids = tiny_model("plamo2", tie_word_embeddings=False), random_ids(1, 9)
    before = model(ids).logits
    model.resize_token_embeddings(99)
    model.save_pretrained(tmp_path)
    got = AutoModelForCausalLM.from_pretrained(tmp_path)(ids, logits_to_keep=None).logits
    assert got.shape == (1, 9, 99)
    close((got, got[..., :96]), (model(ids).logits, before))


def test_jamba_takes_the_publishers_switch_for_its_kernels(tmp_path):
    model, ids = tiny_model("jamba"), random_ids(1, 9)
    model.save_pretrained(tmp_path)
    close(AutoModelForCausalLM.from_pretrained(tmp_path, use_mamba_kernels=False)(ids).logits, model(ids).logits)


def test_experts_with_biases_run_in_float64():
    model, ids = tiny_model("nemotron_h-moe", mlp_bias=True), random_ids(1, 9)
    close(model(ids).logits, model.double()(ids).logits.float())


_KDA = TINY["kimi_linear"]["linear_attn_config"]


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("nemotron_h", {"hybrid_override_pattern": "M-X"}, "hybrid_override_pattern.*without 'X'"),
        ("nemotron_h", {"num_hidden_layers": 4}, "num_hidden_layers.*must be 5"),
        ("nemotron_h", {"n_groups": 3}, "n_groups.*divisor of `mamba_num_heads`"),
        ("nemotron_h", {"intermediate_size": [1, 2, 3]}, "intermediate_size.*2 MLP layers"),
        ("nemotron_h", {"time_step_limit": "none"}, "time_step_limit"),
        ("nemotron_h-moe", {"num_experts_per_tok": 5}, "num_experts_per_tok.*at most `n_routed_experts`"),
        ("jamba", {"num_hidden_layers": 10**9}, "num_hidden_layers.*1 to 1024"),
        ("jamba", {"attn_layer_period": 0}, "attn_layer_period"),
        ("jamba", {"attn_layer_offset": -1}, "attn_layer_offset"),
        ("jamba", {"hidden_size": "32"}, "hidden_size.*whole number"),
        ("jamba", {"num_key_value_heads": 3}, "num_key_value_heads.*divisor"),
        ("kimi_linear", {"linear_attn_config": {**_KDA, "kda_layers": [0, 2]}}, "kda_layers.*counted from 1"),
        ("kimi_linear", {"linear_attn_config": {**_KDA, "kda_layers": [1, 2, 3]}}, r"without \[2\]"),
        ("kimi_linear", {"num_hidden_layers": 4}, r"\[4\] are in neither"),
        ("kimi_k3", {"num_experts_per_token": 5}, "at most the 4 experts"),
        ("phi4flash", {"num_hidden_layers": 6}, "multiple of 4"),
        ("phi4flash", {"sliding_window": [3, 4]}, "sliding_window"),
        ("plamo2", {"full_attention_idx": [4]}, "full_attention_idx"),
        ("plamo2", {"n_expert": 4}, "n_expert"),
    ],
)
def test_a_bad_config_is_refused_at_once_by_its_key(name, changes, message):
    def refuse():
        with pytest.raises(ValueError, match=message):
            tiny_config(name, **changes)

    assert timeit.timeit(refuse, timer=time.thread_time, number=1) < 1  # timeit pauses the garbage collector


@pytest.mark.parametrize("name", TINY)
def test_a_flag_or_number_of_another_type_is_refused_by_its_key(name):
    config = tiny_config(name)
    bad = {bool: ["false", 2], float: ["0.1", -1.0, float("nan"), [0.1]]}
    cases = [(key, value) for key, kind, _ in config._declared() for value in bad.get(kind, ())]
    assert {"tie_word_embeddings", "initializer_range"} < {key for key, _ in cases}
    for key, value in [*cases, ("pad_token_id", True), ("bos_token_id", "1"), ("eos_token_id", [2, "3"])]:
        with pytest.raises(ValueError, match=f"`{key}` is"):
            tiny_config(name, **{key: value})
    assert tiny_config(name, use_cache=0, initializer_range=1, eos_token_id=[2, 3]).eos_token_id == [2, 3]
