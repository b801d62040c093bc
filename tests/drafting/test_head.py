"""Nemotron's drafting head: its maths, its loss, and its way into memory and back into a checkpoint."""

import copy
import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer
from trl import SFTConfig, SFTTrainer

from examples import demo
from hub_upload.verify import verify

from ..core.test_generation import letter_tokenizer
from ..loading.checkpoints import WIDE_NEMOTRON, edit_config, load, nvfp4, quantise, read, write
from ..ops.compare import DEVICE
from ..tiny import random_ids, tiny_model
from .helpers import CONSTANT, HEAD, overhear, padded_prompt, with_head

DRAFTS = {"use_mtp": True, "num_assistant_tokens": 3, **CONSTANT}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    with_head().save_pretrained(folder := tmp_path_factory.mktemp("head"), max_shard_size="60KB")
    return folder


def head_of(tensors):
    return {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}


def plain_head(tensors, embeddings, hidden):
    """The head's outputs for one text, from a checkpoint's tensors. Row t joins token t + 1 and hidden state t."""

    def weight(name):
        return tensors[f"mtp.layers.{name}"].to(DEVICE)

    def norm(x, name):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt() * weight(f"{name}.weight")

    def linear(x, name):
        return x @ weight(f"{name}.weight").T

    def mlp(x, name):
        return linear(linear(x, f"{name}.up_proj").relu() ** 2, f"{name}.down_proj")

    stream = linear(torch.cat([norm(embeddings, "0.enorm"), norm(hidden, "0.hnorm")], dim=1), "0.eh_proj")
    q, k, v = (
        linear(norm(stream, "0.norm"), f"0.mixer.{x}_proj").unflatten(1, (-1, 16)).transpose(0, 1) for x in "qkv"
    )
    mixed = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)[0]
    stream = stream + linear(mixed.transpose(0, 1).flatten(1), "0.mixer.o_proj")
    x = norm(stream, "1.norm")
    scores, latent = linear(x, "1.mixer.gate").sigmoid(), linear(x, "1.mixer.fc1_latent_proj")
    chosen = (scores + weight("1.mixer.gate.e_score_correction_bias")).topk(2).indices
    shares = 2.5 * F.normalize(scores * F.one_hot(chosen, 4).sum(1), p=1, dim=1)
    routed = sum(shares[:, expert, None] * mlp(latent, f"1.mixer.experts.{expert}") for expert in range(4))
    stream = stream + linear(routed, "1.mixer.fc2_latent_proj") + mlp(x, "1.mixer.shared_experts")
    return norm(stream, "1.final_layernorm")


@torch.no_grad()
def plain_drafts(model, tensors, text, count):
    embed, tokens = model.get_input_embeddings(), text[1:]
    hidden = model.backbone(text[None, :-1]).last_hidden_state[0]
    for _ in range(count):
        last = plain_head(tensors, embed(tokens), hidden)[-1:]
        tokens, hidden = torch.cat([tokens, model.lm_head(last).argmax(-1)]), torch.cat([hidden, last])
    return tokens[-count:].tolist()


@pytest.mark.parametrize("given", ["input_ids", "inputs_embeds"])
@torch.no_grad()
def test_every_draft_is_that_of_the_plain_maths(source, given, monkeypatch):
    """The prompts are read in two chunks. test_states.py has continuous batching."""
    model, prompt, tensors = load(source).to(DEVICE), padded_prompt(2, 9), read(source)
    want = model.generate(**prompt, max_new_tokens=8)
    texts = [row[real].tolist() for row, real in zip(want, F.pad(prompt["attention_mask"], (0, 8), value=1).bool())]
    if given == "inputs_embeds":
        prompt[given] = model.get_input_embeddings()(prompt.pop("input_ids"))
    heard = overhear(monkeypatch, lambda request: texts[request.index], new=8)
    assert model.generate(**prompt, max_new_tokens=8, prefill_chunk_size=5, **DRAFTS)[:, -8:].equal(want[:, 9:])
    assert len(heard) >= 4
    for text, drafts in heard:
        assert drafts == plain_drafts(model, tensors, torch.tensor(text, device=DEVICE), 3)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_the_loss_is_that_of_the_plain_maths(source, layout):
    model, tensors = load(source, mtp_loss_coef=0.5).to(DEVICE).train(), read(source)
    texts, total = [random_ids(1, length, length)[0].to(DEVICE) for length in (7, 1, 2, 5)], 0
    for text in texts:
        hidden = model.backbone(text[None]).last_hidden_state[0]
        for depth in range(1, min(3, len(text) - 1)):
            hidden = plain_head(tensors, model.get_input_embeddings()(text[depth:]), hidden[:-1])
            total += F.cross_entropy(model.lm_head(hidden[:-1]), text[depth + 1 :], reduction="sum")
    if layout == "padded":
        ids = torch.stack([F.pad(text, (row % 2 * (7 - len(text)), 7))[:7] for row, text in enumerate(texts)])
        inputs, unlabelled = {"attention_mask": ids > 0}, (ids == 0) | (F.pad(ids, (1, -1)) == 0)
    else:
        ids, positions = torch.cat(texts)[None], torch.cat([torch.arange(len(t), device=DEVICE) for t in texts])[None]
        inputs, unlabelled = {"position_ids": positions}, positions == 0
    inputs.update(input_ids=ids, labels=ids.masked_fill(unlabelled, -100))
    loss = model(**inputs).loss
    loss.backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in model.mtp.parameters())
    with model.lm_head.register_forward_hook(lambda *_: None):  # the loss then needs the logits
        torch.testing.assert_close(model(**inputs).loss, loss)
    torch.testing.assert_close(loss - model.eval()(**inputs).loss, 0.5 * total / 2 / 11, atol=1e-4, rtol=0)


def test_drafting_changes_no_save_state_dict_or_adapter(source, tmp_path):
    model, ids = load(source), random_ids(1, 5)
    before = model.state_dict()
    assert not head_of(before) and "mtp_loss_coef" not in json.loads((source / "config.json").read_text())
    with torch.inference_mode():
        copy.deepcopy(model).bfloat16().generate(ids, max_new_tokens=3, **DRAFTS)
        model.generate(ids, max_new_tokens=3, **DRAFTS)
    assert model.state_dict().keys() == before.keys()
    model.load_state_dict(before)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(read(tmp_path), read(source), atol=0, rtol=0)
    verify(tmp_path, headers_only=True)
    assert model.double().drafting_head().layers[0].eh_proj.weight.dtype == torch.float64
    assert not any("mtp" in name for name in get_peft_model(model, LoraConfig(target_modules=["v_proj"])).state_dict())


def test_a_state_dicts_head_is_the_one_that_drafts_and_is_saved(source, tmp_path):
    """That state dict has stacked experts, and the checkpoint has a tensor for each."""
    model, trained = load(source), load(source, mtp_loss_coef=0.1)
    model.drafting_head()
    with torch.no_grad():
        for weight in trained.mtp.parameters():
            weight.add_(1)
    model.load_state_dict(trained.state_dict())
    torch.testing.assert_close(model.drafting_head().state_dict(), trained.mtp.state_dict(), atol=0, rtol=0)
    for each, name in ((model, "loaded"), (trained, "trained")):
        each.save_pretrained(tmp_path / name)
    torch.testing.assert_close(read(tmp_path / "loaded"), read(tmp_path / "trained"), atol=0, rtol=0)


@pytest.mark.parametrize("layout", ["*E", "*E*E"])
@pytest.mark.parametrize("stored", [1, 2])
def test_a_head_that_is_counted_twice_drafts(source, tmp_path, layout, stored):
    tensors = read(source)
    second = {re.sub(r"\d", lambda n: str(int(n[0]) + 2), key, count=1): t + 1 for key, t in head_of(tensors).items()}
    write(tmp_path, tensors := tensors | (second if stored == 2 else {}))
    shutil.copy(source / "config.json", tmp_path)
    edit_config(tmp_path, num_nextn_predict_layers=2, mtp_hybrid_override_pattern=layout)
    for options in ({}, {"mtp_loss_coef": 0.1}):
        model = load(tmp_path, **options)
        torch.testing.assert_close(model.drafting_head().state_dict(), load(source).drafting_head().state_dict())
        model.save_pretrained(tmp_path / "saved")
        torch.testing.assert_close(read(tmp_path / "saved"), tensors, atol=0, rtol=0)


@pytest.mark.parametrize("how", ["nvfp4", "nvfp4 with its head", "bitsandbytes"])
def test_a_quantised_model_drafts_and_saves_its_head(how, tmp_path):
    folder, options = tmp_path / "source", {}

    def format_of(module):
        return module.endswith("_proj") and "nvfp4" in how and ("head" in how or "mtp." not in module) and nvfp4

    quantise(with_head(**WIDE_NEMOTRON).cpu(), folder, format_of)
    if how == "bitsandbytes":
        options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model, ids = load(folder, **options), random_ids(1, 5)
    assert model.generate(ids, max_new_tokens=3, **DRAFTS).tolist() == model.generate(ids, max_new_tokens=3).tolist()
    model.save_pretrained(tmp_path / "saved")
    want, got = (head_of(read(place)) for place in (folder, tmp_path / "saved"))
    assert want.keys() == got.keys() and any("scale" in name for name in want) == ("head" in how)
    assert all(torch.equal(want[name].float(), got[name].float()) for name in want)


def test_a_head_that_cannot_be_read_is_refused(source):
    model, tensors, ids = load(source, keep_unused_tensors=False), read(source), random_ids(1, 3)
    with pytest.raises(ValueError, match="declares no head"):
        model.generate(ids, use_mtp=True)
    model, plain = load(source), {name: tensor for name, tensor in tensors.items() if "mtp" not in name}
    with pytest.raises(ValueError, match="loaded without `mtp.` tensors"):
        type(model).from_pretrained(None, config=model.config, state_dict=plain).generate(ids, use_mtp=True)
    del tensors["mtp.layers.0.hnorm.weight"]
    model = type(model).from_pretrained(None, config=model.config, state_dict=tensors)
    with pytest.raises(ValueError, match="lacks mtp.layers.0.hnorm.weight"):
        model.generate(ids, use_mtp=True)
    model.config.mtp_loss_coef = 0.1
    with pytest.raises(ValueError, match="Pass it to from_pretrained"):
        model.train()(ids, labels=ids)
    with pytest.raises(ValueError, match="made of . and E"):
        with_head(mtp_hybrid_override_pattern="M")


def test_a_model_without_a_head_gains_one_and_an_adapter_trains_it(tmp_path):
    tiny_model("nemotron_h-moe").save_pretrained(tmp_path)
    model, ids = (
        load(tmp_path, num_nextn_predict_layers=1, mtp_loss_coef=0.1, allow_missing_weights=True),
        random_ids(2, 8),
    )
    model.gradient_checkpointing_enable()
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj", "eh_proj"])).train()
    model(ids, labels=ids).loss.backward()
    trained = [name for name, weight in model.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert len(trained) == 3 and sum(".mtp." in name for name in trained) == 2
    assert (
        model.eval().generate(ids, max_new_tokens=3, **DRAFTS).tolist()
        == model.generate(ids, max_new_tokens=3).tolist()
    )


@pytest.mark.once
def test_trl_trains_the_head_only_with_the_models_own_loss(tmp_path, said):
    class WithHead(SFTTrainer):
        compute_loss = Trainer.compute_loss

    tokenizer = letter_tokenizer(32, pad_token=" ", eos_token="!")
    data = Dataset.from_list([{"input_ids": ids} for ids in random_ids(2, 8).tolist()])
    for trainer in (WithHead, SFTTrainer):
        model = with_head().cpu()
        before = model.mtp.layers[0].eh_proj.weight.clone()
        options = SFTConfig(tmp_path, max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
        trainer(model, options, train_dataset=data, processing_class=tokenizer).train()
        idle = torch.equal(model.mtp.layers[0].eh_proj.weight, before)
        assert idle == said("does not train the drafting head") == (trainer is SFTTrainer)


@pytest.mark.slow
@pytest.mark.once
def test_a_tiny_nemotron_learns_to_draft_the_demos_text(tmp_path, monkeypatch, rounds):
    experts = {"n_routed_experts": 4, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
    keys = {**demo.FAMILIES["nemotron_h"], **HEAD, **experts, "mtp_loss_coef": 0.3}
    monkeypatch.setitem(demo.FAMILIES, "nemotron_h", keys)
    demo.train("nemotron_h", tokenizer := demo.train_tokenizer(), tmp_path)
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor([tokenizer.encode(demo.PROMPT)])
    text = model.generate(ids, max_new_tokens=41, **DRAFTS)
    assert text.tolist() == model.generate(ids, max_new_tokens=41).tolist()
    assert 40 / len(rounds) >= 2.5
