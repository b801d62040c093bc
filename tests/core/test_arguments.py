"""forward's arguments are honoured, refused or reported, and the model has the names that trainers look for."""

import logging

import pytest
import torch
from accelerate.utils.dataclasses import get_module_class_from_name
from peft import PrefixTuningConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from modeling import HybridCache

from ..tiny import TINY, WITH_EXPERTS, close, random_ids, tiny_model


@torch.no_grad()
def test_the_publishers_names():
    model, ids = tiny_model("nemotron_h"), random_ids(1, 9)
    want = model(ids).logits
    for options in ({"num_logits_to_keep": 1}, {"calc_logits_for_entire_prompt": False}, {"generation_mode": True}):
        close(model(ids, **options).logits, want[:, -1:])
    cache = model(ids[:, :8], use_cache=True, cache_position=torch.arange(8)).cache_params
    close(model(ids[:, 8:], cache_params=cache, cache_position=torch.tensor([8])).logits, want[:, 8:])
    cache = model.model(ids[:, :5], use_cache=True).cache_params
    assert torch.equal(model.generate(ids, cache_params=cache, max_new_tokens=3), model.generate(ids, max_new_tokens=3))
    assert cache.get_seq_length() == 11


@pytest.mark.parametrize(
    "options, message",
    [
        ({"pixel_values": torch.ones(1)}, "pixel_values is not supported"),
        ({"is_causal": False}, "is_causal=False"),
        ({"cache_position": torch.arange(5, 9)}, "cache_position starts at 5"),
        ({"cache": HybridCache(), "cache_params": HybridCache()}, "different caches"),
        ({"attention_mask": torch.tensor([[-1e9, 0, 0, 0]])}, "negative values"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tiny_model("jamba")(random_ids(1, 4), **options)


def test_an_unknown_argument_is_reported_once(caplog):
    model, ids = tiny_model("jamba"), random_ids(1, 4)
    with caplog.at_level(logging.WARNING, "hybridlm"):
        for _ in range(2):
            model(ids, labels=ids, atention_mask=ids, num_items_in_batch=3, max_length_q=4, absent=None)
    assert [record.message for record in caplog.records if "does not know" in record.message] == [
        "hybridlm: forward() does not know the argument `atention_mask`, and does not use it."
    ]


@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_a_mask_that_numbers_samples(name):
    model, ids = tiny_model(name), random_ids(2, 12)
    mask = torch.tensor([[1] * 4 + [2] * 5 + [3] * 3, [0] + [1] * 3 + [2] * 6 + [0] * 2])
    got = model(ids, mask, use_cache=False).logits
    for row, number in ((0, 1), (0, 2), (0, 3), (1, 2)):
        close(got[row, mask[row] == number], model(ids[row, mask[row] == number][None]).logits[0])


@torch.no_grad()
def test_a_numbered_sample_cannot_begin_on_a_filled_cache():
    model, ids, mask = tiny_model("jamba"), random_ids(1, 6), torch.tensor([[1, 1, 1, 1, 2, 2]])
    with pytest.raises(ValueError, match="Packed samples"):
        model(ids[:, 4:], mask, past_key_values=model(ids[:, :4]).past_key_values)
    with pytest.raises(ValueError, match="cannot continue packed samples"):
        model.generate(ids, attention_mask=mask, max_new_tokens=1)


@pytest.mark.parametrize("name", TINY)
def test_prefix_tuning_is_refused_by_name(name):
    with pytest.raises(ValueError, match="[Pp]refix tuning"):
        model = get_peft_model(tiny_model(name), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
        model(input_ids=random_ids(1, 5), attention_mask=torch.ones(1, 5))


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0), torch.tensor(0.0)], ids=repr)
@pytest.mark.parametrize("skip_logits", [True, False])
@pytest.mark.parametrize("name", ["plamo2", *WITH_EXPERTS[:2]])
def test_a_batch_without_labels_has_no_loss_and_finite_gradients(name, skip_logits, count):
    model, ids = tiny_model(name, router_aux_loss_coef=0.1).train(), random_ids(2, 6)
    options = {"output_router_logits": name in WITH_EXPERTS, "skip_logits": skip_logits, "num_items_in_batch": count}
    out = model(ids, labels=torch.full_like(ids, -100), **options)
    out.loss.backward()
    assert out.loss == (0.1 * out.aux_loss if count is None and name in WITH_EXPERTS else 0)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize(
    "auto, shape", [(AutoModelForSequenceClassification, (2,)), (AutoModelForTokenClassification, (2, 6))]
)
def test_a_classifier_without_labels_has_no_loss(auto, shape):
    model = tiny_model("jamba", auto).train()
    loss = model(random_ids(2, 6), labels=torch.full(shape, -100)).loss
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("name", TINY)
def test_model_and_lm_head_can_be_read_and_set_in_every_family(name):
    model, other = tiny_model(name), tiny_model(name)
    names = list(model.state_dict())
    assert model.model is model.base_model and model.lm_head is model.get_output_embeddings()
    model.model, model.lm_head = other.model, other.lm_head
    assert model.base_model is other.base_model and list(model.state_dict()) == names


@pytest.mark.parametrize(
    "name, classes",
    [
        ("jamba", "JambaAttentionDecoderLayer JambaMambaDecoderLayer JambaLayer"),
        ("nemotron_h", "NemotronHBlock NemotronHLayer"),
        ("kimi_linear", "KimiLinearDecoderLayer KimiDecoderLayer KimiLayer"),
        ("phi4flash", "SambaYDecoderLayer Phi4FlashLayer"),
        ("plamo2", "Plamo2DecoderLayer PlamoDecoderLayer Plamo2Layer"),
    ],
)
def test_fsdp_recipes_find_the_layers(name, classes):
    model = tiny_model(name)
    assert {get_module_class_from_name(model, wanted) for wanted in classes.split()} == {type(model.model.blocks[0])}
    assert get_module_class_from_name(model, "LlamaDecoderLayer") is None
