"""Block drafters: their maths, their files, and what they refuse."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig

from modeling import BlockDrafter
from modeling.loading.files import CheckpointError

from ..loading.checkpoints import edit_config, nvfp4, quantise, read, write
from ..ops.compare import DEVICE
from ..tiny import TINY, close, random_ids, tiny_model, using
from .helpers import BLOCKS, CONSTANT, block_drafter, overhear, padded_prompt

# For each layer its window and whether it is causal, then whether the anchor's row gives a draft.
LAYOUTS = {
    "dspark": ([(6, True)] * 2, False),
    "dflash": ([(math.inf, False)] * 2, False),
    "other": ([(3, True), (math.inf, False)], True),
}


@pytest.fixture(scope="module")
def model():
    return tiny_model("nemotron_h-moe").to(DEVICE)


@torch.no_grad()
def plain_logits(model, tensors, kind, text, count):
    """The drafts' logits for one text, from a checkpoint's tensors and the outputs of the model's layers."""
    blocks, states, (layers, from_anchor) = model.get_decoder().blocks, [], LAYOUTS[kind]

    def keep(layer, inputs, output):
        states.append((output[0] if isinstance(output, tuple) else output)[0].float())

    with blocks[0].register_forward_hook(keep), blocks[-1].register_forward_hook(keep), using("torch"):
        model(text[None, :-1], use_cache=False)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], 1e-6)

    def linear(x, name):
        return F.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    turns, magnitude = 500 ** -(torch.arange(8, device=DEVICE) / 8), 1
    if kind == "dflash":  # pairs 0 to 3 make from 32 turns down to one in the original 64 positions
        stretched, magnitude = (torch.arange(8, device=DEVICE) / 3).clamp(max=1), 1 + 0.1 * math.log(16)
        turns = turns * (1 - stretched) + turns / 16 * stretched

    def rotated(x, name, positions):
        x = torch.complex(*norm(x.unflatten(1, (-1, 16)), name).chunk(2, -1))
        x = x * magnitude * (1j * positions[:, None, None] * turns).exp()
        return torch.cat([x.real, x.imag], -1)

    context = norm(linear(torch.cat(states, -1), "fc"), "hidden_norm")
    ids = torch.cat([text[-1:], text.new_full((count - from_anchor,), 90)])
    x = tensors.get("embed_tokens.weight", model.get_input_embeddings().weight)[ids]
    every = torch.arange(len(context) + len(x), device=DEVICE)
    own = every[len(context) :]
    for index, (window, causal) in enumerate(layers):
        at, normed = f"layers.{index}.self_attn.", norm(x, f"layers.{index}.input_layernorm")
        q, both = rotated(linear(normed, at + "q_proj"), at + "q_norm", own), torch.cat([context, normed])
        k, v = rotated(linear(both, at + "k_proj"), at + "k_norm", every), linear(both, at + "v_proj").view(-1, 2, 16)
        scores = torch.einsum("thd,shd->hts", q, k.repeat_interleave(2, 1)) / 4
        scores[:, (own[:, None] - every >= window) | ((every > own[:, None]) & causal)] = -math.inf
        sinks = tensors.get(at + "attention_sink_bias", scores.new_full((4,), -math.inf))
        weights = torch.cat([scores, sinks[:, None, None].expand(4, len(x), 1)], -1).softmax(-1)[..., :-1]
        x = x + linear(torch.einsum("hts,shd->thd", weights, v.repeat_interleave(2, 1)).flatten(1), at + "o_proj")
        at, normed = f"layers.{index}.mlp.", norm(x, f"layers.{index}.post_attention_layernorm")
        x = x + linear(F.silu(linear(normed, at + "gate_proj")) * linear(normed, at + "up_proj"), at + "down_proj")
    x, previous = norm(x, "norm")[-count:], text[-1]
    logits = x.new_full((count, 96), -math.inf)
    for row, own in zip(logits, linear(x, "lm_head") if kind == "other" else model.logits(x)):
        if kind == "other":
            own[own < own.topk(9).values[-1]] = -math.inf
        if kind != "dflash":
            own = own + linear(tensors["markov_head.markov_w1.weight"][previous], "markov_head.markov_w2")
        row[:: 1 + (kind == "other")] = own
        previous = row.argmax()
    return logits


def published(model, kind, folder, **changes):
    """Writes a drafter with only the keys that its publisher would, and returns its tensors."""
    block_drafter(model, kind).save_pretrained(folder)
    keys = {**BLOCKS[kind], "hidden_size": 32, "vocab_size": 96, "eagle_aux_hidden_state_layer_ids": [1, 4], **changes}
    (folder / "config.json").write_text(json.dumps(keys))
    return {name: tensor.to(DEVICE) for name, tensor in read(folder).items()}


@pytest.mark.parametrize("kind", BLOCKS)
def test_the_logits_are_those_of_the_plain_maths_and_a_save_keeps_them(model, kind, tmp_path):
    tensors, ids = published(model, kind, tmp_path / "source"), random_ids(2, 70).to(DEVICE)
    drafter = BlockDrafter.from_pretrained(tmp_path / "source").to(DEVICE)
    for count in (1, 7):
        want = torch.stack([plain_logits(model, tensors, kind, text, count) for text in ids])
        close(drafter.propose(model, ids, count), want)
    assert drafter.config.most_drafts == 7 and drafter.propose(model, ids[:, :1], 2).shape == (2, 2, 96)
    drafter.save_pretrained(tmp_path / "saved")
    close(BlockDrafter.from_pretrained(tmp_path / "saved").to(DEVICE).propose(model, ids, 7), want)
    assert json.loads((tmp_path / "saved/config.json").read_text())["architectures"] == BLOCKS[kind]["architectures"]


@pytest.mark.parametrize("name", TINY)
def test_generate_in_every_family(name, monkeypatch, rounds):
    """Every draft is that of the plain maths, also after some were accepted and where a prompt is padded."""
    model, prompt, kind = tiny_model(name).to(DEVICE), padded_prompt(2, 9), [*BLOCKS][len(name) % 3]
    want, drafter = model.generate(**prompt, max_new_tokens=9), block_drafter(model, kind)
    texts = [row[real].tolist() for row, real in zip(want, F.pad(prompt["attention_mask"], (0, 9), value=1).bool())]
    heard = overhear(monkeypatch, lambda request: texts[request.index])
    options = {"assistant_model": drafter, "num_assistant_tokens": 3, "prefill_chunk_size": 5, **CONSTANT}
    assert model.generate(**prompt, max_new_tokens=9, **options).equal(want)
    assert len({count for _, accepted in rounds for count in accepted}) > 1
    for text, drafts in heard:
        text = torch.tensor(text, device=DEVICE)
        assert drafts == plain_logits(model, drafter.state_dict(), kind, text, 3).argmax(-1).tolist()


@torch.no_grad()
def test_generate_with_a_kept_cache_embeddings_scores_and_a_hook(model, rounds, said):
    prompt, drafts = {**padded_prompt(2, 9), "max_new_tokens": 4}, {"assistant_model": block_drafter(model), **CONSTANT}
    want = model.generate(**prompt)
    cache = model(want[:, :6], prompt["attention_mask"][:, :6], use_cache=True).past_key_values
    assert model.generate(**prompt, past_key_values=cache, speculation_type="dflash", **drafts).equal(want)
    embeddings = {**prompt, "input_ids": None, "inputs_embeds": model.get_input_embeddings()(want[:, :9])}
    assert model.generate(**embeddings, **drafts).equal(want[:, 9:])
    assert model.generate(**prompt, output_scores=True, return_dict_in_generate=True, **drafts).sequences.equal(want)
    with model.get_decoder().blocks[-1].register_forward_hook(lambda module, inputs, output: -output):
        assert model.generate(**prompt, **drafts).tolist() == model.generate(**prompt).tolist() != want.tolist()
    assert len(rounds) >= 10 and {drafted for drafted, _ in rounds} == {7}
    one = {"input_ids": want[:1, :9], "max_new_tokens": 4, "return_dict_in_generate": True}
    assert model.generate(**one, output_hidden_states=True, **drafts).sequences.equal(want[:1])
    assert said("decodes without drafts") == 1


def test_nvfp4_is_read_and_stays_packed(model, tmp_path):
    def format_of(module):
        return (module.endswith(("fc", "markov_w2")) or ".mlp." in module) and nvfp4

    settings, ids = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, random_ids(2, 9).to(DEVICE)
    plain = quantise(block_drafter(model).cpu(), tmp_path, format_of, settings)
    drafter = BlockDrafter.from_pretrained(tmp_path).to(DEVICE)
    assert {drafter.fc.weight.dtype, drafter.markov_head.markov_w2.weight.dtype} == {torch.uint8}
    close(drafter.propose(model, ids, 3), plain.to(DEVICE).propose(model, ids, 3))
    halved = BlockDrafter.from_pretrained(tmp_path, dtype=torch.bfloat16).to(DEVICE)  # beside a model in float32
    options = {"input_ids": ids, "max_new_tokens": 4}
    assert model.generate(**options, assistant_model=halved, **CONSTANT).equal(model.generate(**options))


def test_the_tensors_say_whose_embedding_and_head_serve(model, tmp_path, said):
    tensors, ids = published(model, "dspark", tmp_path, has_lm_head=None), random_ids(1, 9).to(DEVICE)
    del tensors["embed_tokens.weight"]
    write(tmp_path, {**tensors, "confidence_head.proj.weight": torch.ones(1, 48), "t2d": torch.ones(96) > 0})
    drafter = BlockDrafter.from_pretrained(tmp_path).to(DEVICE)
    close(drafter.propose(model, ids, 3)[0], plain_logits(model, tensors, "dspark", ids[0], 3))
    assert said("`confidence_head` is not used") == 1
    edit_config(tmp_path, has_embed_tokens=True)
    with pytest.raises(CheckpointError, match="embed_tokens.weight"):
        BlockDrafter.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["markov_head.gate_proj.weight", "lm_head.weight", "layers.0.self_attn.conv.weight"])
def test_a_tensor_without_a_place_is_refused(model, name, tmp_path):
    write(tmp_path, {**published(model, "dspark", tmp_path), name: torch.ones(96, 32)})
    with pytest.raises(CheckpointError, match=name):
        BlockDrafter.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "key, value",
    [
        ("architectures", ["K3DSparkModel"]),
        ("architectures", ["DFlash2DraftModel"]),
        ("markov_head_type", "gated"),
        ("dspark_fixup_head_type", "rnn"),
        ("kv_lora_rank", 512),
        ("transformer_layer_config", {"hidden_size": 32}),
        ("dflash_config", {"conv_kernel_size": 2}),
        ("dflash_config", []),
        ("rope_parameters", {"rope_type": "llama3", "factor": 8.0}),
        ("rope_scaling", {"type": "yarn"}),
        ("rope_theta", -1),
        ("dspark_markov_rank", 8),
        ("dflash_query_causal", False),
        ("pard_token", 3),
        ("sample_from_anchor", True),
        ("target_layer_ids", [1, 4]),
        ("num_aux_layers", 3),
        ("layer_types", ["linear_attention"] * 2),
        ("block_size", 1),
        ("has_lm_head", "false"),
        ("draft_vocab_size", 48),
        ("num_key_value_heads", 3),
    ],
)
def test_a_config_is_refused_by_its_key(key, value):
    keys = {**BLOCKS["dspark"], "hidden_size": 32, "vocab_size": 96, "eagle_aux_hidden_state_layer_ids": [1, 4]}
    with pytest.raises(ValueError, match=f"`{key}"):
        BlockDrafter.config_class(**{**keys, key: value})


@pytest.mark.parametrize(
    "key, value", [("factor", torch.inf), ("attention_factor", torch.nan), ("beta_fast", "32"), ("truncate", "false")]
)
def test_a_setting_of_yarn_is_refused_by_its_key(key, value):
    keys = {**BLOCKS["dflash"], "hidden_size": 32, "vocab_size": 96, "target_layer_ids": [0]}
    with pytest.raises(ValueError, match=f"`{key}`"):
        BlockDrafter.config_class(**{**keys, "rope_parameters": {**keys["rope_parameters"], key: value}})


@pytest.mark.parametrize(
    "key, value", [("hidden_size", 48), ("vocab_size", 128), ("target_layer_ids", [0, 4]), ("num_target_layers", 5)]
)
def test_a_drafter_of_another_model_is_refused_by_its_key(model, key, value):
    drafter, ids = block_drafter(model, **{key: value}), random_ids(1, 3).to(DEVICE)
    for call in (
        lambda: drafter.propose(model, ids, 2),
        lambda: model.generate(ids, assistant_model=drafter),
        lambda: model.generate_batch(ids.tolist(), assistant_model=drafter),
    ):
        with pytest.raises(ValueError, match=f"drafter's `{key}` is"):
            call()


def test_other_misuse_is_refused(model, tmp_path):
    drafter, ids = block_drafter(model), random_ids(1, 3).to(DEVICE)
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2}
    llama = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_hidden_layers=1))
    model.save_pretrained(tmp_path)
    for call, message in (
        (lambda: drafter.propose(model, ids, 16), "`count` is 16"),
        (lambda: drafter.propose(model, ids[0], 2), "`input_ids` must be"),
        (lambda: drafter.propose(llama, ids, 2), "not a LlamaForCausalLM"),
        (lambda: model.generate(ids, assistant_model=drafter, assistant_early_exit=1), "`assistant_early_exit`"),
        (lambda: BlockDrafter.from_pretrained(tmp_path, kv_cache_dtype="fp8"), "takes no `kv_cache_dtype`"),
        (lambda: BlockDrafter.from_pretrained(tmp_path), "`architectures` is"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="only beside its target"):
        drafter(ids)
