import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from tests.hub.helpers import command
from tests.hub.helpers import run as run_process
from tests.tiny import TINY, random_ids, tiny_model, using

from .helpers import FAMILIES, assert_same, batch, each_family, each_model, gradients, logged, trained, trainer


def saved_in(model, shard_size):
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=shard_size)
    return model


@each_family
@pytest.mark.parametrize("shard_size", ["1GB", "6KB"])
def test_resume_and_load_best_equal_an_unbroken_run(name, shard_size, tmp_path):
    options = {"optim": "adamw_torch", "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 1}
    unbroken = trained(saved_in(tiny_model(name), shard_size), tmp_path, **options)
    first = tmp_path / "checkpoint-1"
    assert (first / "model.safetensors.index.json").exists() == (shard_size == "6KB")

    resumed = trainer(tiny_model(name), tmp_path / "resumed", **options | {"save_strategy": "no"})
    resumed.train(resume_from_checkpoint=str(first))
    assert_same(resumed.model.state_dict(), unbroken, 0)

    worst = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "greater_is_better": True}
    best = trained(saved_in(tiny_model(name), shard_size), tmp_path / "best", **options, **worst)
    assert_same(best, AutoModelForCausalLM.from_pretrained(first).state_dict(), 0)


@each_family
def test_accumulation_equals_the_large_batch(name, tmp_path):
    accumulated = trained(tiny_model(name), tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    assert_same(accumulated, trained(tiny_model(name), tmp_path))


@each_model
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(name, reentrant, tmp_path):
    keys = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    model = tiny_model(name, **keys)
    calls = []
    next(model.base_model.blocks[0].children()).register_forward_hook(lambda *_: calls.append(1))
    assert_same(
        trained(model, tmp_path, max_steps=1, **options), trained(tiny_model(name, **keys), tmp_path, max_steps=1)
    )
    assert len(calls) == 2


@pytest.mark.once
@each_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gradients_follow_float32(name, dtype):
    model = tiny_model(name).train()
    exact = model(**batch()).loss
    with torch.autocast("cpu", dtype):
        loss = model(**batch()).loss
    assert 0 < abs(loss - exact) < 0.05
    ours, wanted = (torch.cat([g.flatten() for g in gradients(model, x * 256).values()]) for x in (loss, exact))
    assert F.cosine_similarity(ours, wanted, dim=0) > 0.9


@pytest.mark.once
@each_family
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bf16_training_lowers_the_loss(name, weights, tmp_path):
    tiny_model(name).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=weights)
    run = trainer(model, tmp_path, bf16=True, per_device_train_batch_size=8, learning_rate=0.2)
    run.train()
    assert logged(run)[1] < logged(run)[0] - 0.05


@each_model
def test_label_smoothing_and_evaluation_shift_the_labels(name, tmp_path):
    model, inputs = tiny_model(name), batch(8)
    logits, labels = model(**inputs).logits.detach(), inputs["labels"][:, 1:]
    run = trainer(model, tmp_path, label_smoothing_factor=0.2, per_device_train_batch_size=8, max_steps=1)
    result = trainer(model, tmp_path).predict(run.eval_dataset)
    assert_same(torch.from_numpy(result.predictions), logits)
    assert run.evaluate()["eval_loss"] == pytest.approx(
        smoothed := F.cross_entropy(logits[:, :-1].mT, labels, label_smoothing=0.2).item(), abs=1e-4
    )
    run.train()
    assert logged(run) == pytest.approx([smoothed], abs=1e-3)


@pytest.mark.slow
@pytest.mark.once
@each_family
def test_torch_compile_changes_nothing(name, tmp_path):
    """The `eager` back end traces the model as the default one does, and needs no C++ compiler."""

    expected = trained(tiny_model(name), tmp_path, max_steps=1)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    options = {"torch_compile": True, "torch_compile_backend": "eager"}
    assert_same(trained(tiny_model(name), tmp_path, max_steps=1, **options), expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.once
@each_model
@pytest.mark.parametrize("training", [False, True])
def test_gradients_flow_through_a_kept_cache(name, training):
    model, ids = tiny_model(name).train(training), random_ids(2, 20)
    expected = gradients(model, model(ids).logits[:, 5:].square().mean())
    cache = model(ids[:, :5], use_cache=True).past_key_values
    logits = torch.cat([model(part, cache=cache).logits for part in ids[:, 5:].split([1, 10, 1, 3], dim=1)], dim=1)
    assert_same(gradients(model, logits.square().mean()), expected)

    model.gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="cannot be used with gradient checkpointing"):
        model.train()(ids, cache=cache)


@pytest.mark.once
@pytest.mark.parametrize("name", ["kimi_linear", "kimi_k3"])
def test_kda_in_torch_keeps_at_most_80_floats_for_each_hidden_channel_token_and_layer(name):
    """The heads are 2.4 times as wide as the hidden states, and the layers' experts count too."""
    keys, kept = TINY[name].get("text_config", TINY[name])["linear_attn_config"], {}
    keys = {**keys, "num_heads": 3, "head_dim": 128, "kda_layers": [1, 2, 3], "full_attn_layers": []}
    model, ids = tiny_model(name, hidden_size=160, linear_attn_config=keys).train(), random_ids(1, 64)

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), using("torch"):
        model.base_model(ids, use_cache=False)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    assert 0 < sum(kept[address] for address in kept.keys() - weights) <= 4 * 80 * 160 * 64 * 3


@each_model
@pytest.mark.parametrize("rows", [1, pytest.param(2, marks=pytest.mark.once)])
def test_packed_samples_equal_separate_ones(name, rows):
    model = tiny_model(name).train()
    parts = random_ids(1, 24)[0].split([1, 9, 2, 3, 1, 7, 1])  # the first three fill half
    count = sum(len(part) - 1 for part in parts)
    separate = sum(model(part[None], labels=part[None], num_items_in_batch=count).loss for part in parts)
    expected = gradients(model, separate)
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    packed = collate([{"input_ids": part.tolist()} for part in parts])
    packed.update({key: packed[key].view(rows, -1) for key in ("input_ids", "labels", "position_ids", "seq_idx")})
    for form in ("position_ids", "seq_idx", "cu_seq_lens_q"):
        loss = model(packed["input_ids"], labels=packed["labels"], **{form: packed[form]}).loss
        assert_same(loss, separate)
        assert_same(gradients(model, loss), expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("as_mask", [False, True])
def test_labels_may_cover_only_the_kept_positions(as_mask, training):
    """ms-swift cuts the prompt's labels off, and passes `logits_to_keep` as a count or as a mask."""
    model, ids = tiny_model("jamba", output_router_logits=True).train(training), random_ids(2, 9)
    labels, mask = ids.masked_fill(torch.arange(9) < 5, -100), torch.ones_like(ids)
    kept = torch.arange(9) >= 4 if as_mask else 5
    whole, cut = (model(ids, mask, labels=part, logits_to_keep=kept) for part in (labels, labels[:, 4:]))
    assert_same(cut.loss, model(ids, mask, labels=labels).loss)
    assert_same(cut.loss, whole.loss)
    if not training:
        assert_same(cut.logits, model(ids).logits[:, 4:])


AS_REMOTE_CODE = """
import sys, torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

ids = torch.arange(3, 9)
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    settings = TrainingArguments(folder + "-run", max_steps=1, learning_rate=0.01, use_cpu=True, report_to="none")
    Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    again = AutoModelForCausalLM.from_pretrained(folder + "-run/checkpoint-1", trust_remote_code=True)
    assert type(again).__module__.startswith("transformers_modules") and "modeling" not in sys.modules
    torch.testing.assert_close(again(ids[None]).logits, model.eval()(ids[None]).logits)
"""


@pytest.mark.slow
def test_a_checkpoint_of_an_export_loads_again_as_remote_code(tmp_path):
    for name in FAMILIES:
        tiny_model(name).save_pretrained(tmp_path / "source" / name)
        command("export", tmp_path / "source" / name, tmp_path / name)
    run_process(sys.executable, "-c", AS_REMOTE_CODE, *FAMILIES, cwd=tmp_path)
