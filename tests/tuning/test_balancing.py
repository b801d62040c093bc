import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from modeling.layers.router import Router
from tests.tiny import WITH_EXPERTS, random_ids, tiny_config, tiny_model

from .helpers import assert_same, batch, gradients, trained, trainer

CORRECTED = pytest.mark.parametrize("name", ["nemotron_h-moe", "kimi_linear"])


def routers(model):
    return [module for module in model.modules() if isinstance(module, Router)]


def biases(model):
    return torch.stack([router.e_score_correction_bias for router in routers(model)])


def watch_choices(model):
    choices = []
    for router in routers(model):
        router.register_forward_hook(lambda _, __, output: choices.append(output[0]))
    return choices


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_balancing_loss_is_its_formula_and_joins_the_loss(name):
    model, ids = tiny_model(name, router_aux_loss_coef=0.3).train(), random_ids(2, 9)
    choices = watch_choices(model)
    output = model(ids, labels=ids, output_router_logits=True)
    assert [len(logits) for logits in output.router_logits] == [18] * len(routers(model))
    logits = torch.cat(output.router_logits)
    scores = logits.softmax(-1) if name == "jamba" else logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True)
    load = torch.cat(choices).flatten().bincount(minlength=logits.shape[1]) / len(logits)
    assert_same(output.aux_loss, logits.shape[1] * load @ scores.mean(0))
    assert_same(output.loss, model(ids, labels=ids).loss + 0.3 * output.aux_loss)
    output.aux_loss.backward()
    assert all(router.weight.grad.any() for router in routers(model))


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_balancing_loss_ignores_padding(name):
    model, ids = tiny_model(name, output_router_logits=True).train(), random_ids(1, 12)
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 0]])
    padded, bare = model(ids, attention_mask=mask).aux_loss, model(ids[mask > 0][None]).aux_loss
    assert_same(padded, bare)
    weight = routers(model)[0].weight
    assert_same(torch.autograd.grad(padded, weight), torch.autograd.grad(bare, weight))


@CORRECTED
def test_the_bias_moves_towards_idle_experts_at_the_optimisers_step(name):
    model, inputs = tiny_model(name, router_bias_update_rate=0.01).train(), batch()
    before = biases(model)
    with torch.no_grad():
        model(random_ids(4, 30))  # as a reference pass or generation: it does not count
    choices = watch_choices(model)
    gradients(model, model(**inputs).loss)
    assert torch.equal(biases(model), before)
    torch.optim.SGD(model.parameters()).step()
    load = torch.stack([c[inputs["attention_mask"] > 0].flatten().bincount(minlength=4) for c in choices]).float()
    assert_same(biases(model) - before, 0.01 * (load.mean(1, keepdim=True) - load).sign())


@CORRECTED
def test_the_bias_update_is_opt_in_and_survives_accumulation_and_checkpointing(name, tmp_path):
    still, moved = tiny_model(name), tiny_model(name, router_bias_update_rate=0.05)
    before = biases(still)
    trained(still, tmp_path)
    expected = trained(moved, tmp_path)
    assert torch.equal(biases(still), before) and not torch.equal(biases(moved), before)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    for reentrant in (False, True):
        options["gradient_checkpointing_kwargs"] = {"use_reentrant": reentrant}
        assert_same(trained(tiny_model(name, router_bias_update_rate=0.05), tmp_path, **options), expected)


@CORRECTED
def test_an_adapter_keeps_the_moved_bias_or_is_refused(name, tmp_path):
    def adapted(**options):
        model = tiny_model(name, router_bias_update_rate=0.3, output_router_logits=True)
        return get_peft_model(model, LoraConfig(target_modules=["q_proj"], **options))

    with pytest.raises(ValueError, match="modules_to_save"):
        trainer(adapted(), tmp_path).train()
    model, ids = adapted(modules_to_save=["gate"]), random_ids(2, 9)
    trained(model, tmp_path)
    model.eval().save_pretrained(tmp_path)
    expected = model(ids)
    merged = PeftModel.from_pretrained(tiny_model(name), tmp_path).merge_and_unload()
    assert not torch.equal(biases(merged), biases(tiny_model(name)))
    output = merged(ids, output_router_logits=True)
    assert_same((output.logits, output.aux_loss), (expected.logits, expected.aux_loss))


@CORRECTED
def test_a_negative_rate_is_refused(name):
    with pytest.raises(ValueError, match="router_bias_update_rate"):
        tiny_config(name, router_bias_update_rate=-0.1)
