"""TRL's trainers, on the GPU where there is one."""

import math
from unittest import mock

import pytest
import torch
from datasets import Dataset
from transformers.trainer_callback import PrinterCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

from modeling.runtime.batching.manager import Manager
from tests.tiny import random_ids, tiny_model

from .helpers import FAMILIES, QUIET, each_family, logged, tokenizer

pytestmark = pytest.mark.once
GPU = torch.cuda.is_available()
SETTINGS = {
    **QUIET,
    "use_cpu": not GPU,
    "bf16": False,
    "gradient_checkpointing": False,
    "lr_scheduler_type": "constant",
}


def run(kind, model, settings, records, **options):
    trainer = kind(
        model, args=settings, train_dataset=Dataset.from_list(records), processing_class=tokenizer(), **options
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer


def check_sft(build, folder):
    parts = random_ids(1, 24)[0].split([3, 9, 2, 4, 6])
    options = {"packing": True, "max_length": 12, "max_steps": 3, "learning_rate": 1e-2, "router_aux_loss_coef": None}
    model = build()
    separate = sum(model(part[None], labels=part[None], num_items_in_batch=19).loss.item() for part in parts)
    trainer = run(
        SFTTrainer, model, SFTConfig(folder, **SETTINGS, **options), [{"input_ids": p.tolist()} for p in parts]
    )
    assert len(trainer.train_dataset) < len(parts)
    losses = logged(trainer)
    assert losses[0] == pytest.approx(separate + 1e-3 * sum(logged(trainer, "aux_loss")[:1]), abs=1e-3)
    assert losses[-1] < losses[0] - 0.5


@each_family
def test_sft_with_packing_keeps_samples_apart_and_lowers_the_loss(name, tmp_path):
    check_sft(lambda: tiny_model(name), tmp_path)


def test_sft_on_a_jamba_without_experts(tmp_path):
    check_sft(lambda: tiny_model("jamba", num_experts=1), tmp_path)


def test_sft_on_kimi_k3(tmp_path):
    check_sft(lambda: tiny_model("kimi_k3"), tmp_path)


@each_family
def test_dpo_lowers_the_loss(name, tmp_path):
    records = [{"prompt": "w1 " * (i + 1), "chosen": "w2 w3", "rejected": "w4 " * (3 - i)} for i in range(3)]
    settings = DPOConfig(tmp_path, max_steps=3, learning_rate=1e-2, **SETTINGS)
    losses = logged(run(DPOTrainer, tiny_model(name), settings, records, ref_model=tiny_model(name)))
    assert losses[0] == pytest.approx(0.693, abs=5e-3) and losses[-1] < 0.55


def check_grpo(name, folder, **options):
    def low_tokens(completion_ids, **_):
        return [sum(token < 48 for token in ids) / len(ids) for ids in completion_ids]

    sizes = {"per_device_train_batch_size": 32, "num_generations": 16, "max_completion_length": 2}
    usual = {"gradient_checkpointing": True, "bf16": GPU}
    settings = GRPOConfig(folder, max_steps=12, learning_rate=2e-2, **sizes, **options, **SETTINGS | usual)
    records = [{"prompt": "w1"}, {"prompt": "w2 w3 w4"}]
    rewards = logged(run(GRPOTrainer, tiny_model(name), settings, records, reward_funcs=low_tokens), "reward")
    assert rewards[-1] > rewards[0] + 0.15, rewards


@each_family
def test_grpo_raises_the_reward(name, tmp_path):
    check_grpo(name, tmp_path)


def test_grpo_raises_the_reward_with_continuous_batching(tmp_path):
    with mock.patch.object(Manager, "add_request", autospec=True, side_effect=Manager.add_request) as add_request:
        check_grpo("nemotron_h-moe", tmp_path, use_transformers_continuous_batching=True)
    assert add_request.call_count == 12 * 32


PROMPTS = [{"prompt": "w1"}, {"prompt": "w2 w3"}]
BY_NAME = {
    "sft": (SFTTrainer, SFTConfig, {}, [{"text": "w1 w2 w3"}] * 2),
    "dpo": (DPOTrainer, DPOConfig, {}, [p | {"chosen": " w2", "rejected": " w4"} for p in PROMPTS]),
    "kto": (KTOTrainer, KTOConfig, {}, [p | {"completion": " w2", "label": i == 0} for i, p in enumerate(PROMPTS)]),
    "grpo": (GRPOTrainer, GRPOConfig, {"beta": 0.1, "num_generations": 2, "max_completion_length": 2}, PROMPTS),
}


@pytest.mark.parametrize("method", BY_NAME)
@pytest.mark.parametrize("name", [*FAMILIES, "kimi_k3"])
def test_given_only_a_folders_name_the_policy_and_the_reference_are_ours(name, method, tmp_path):
    model, (kind, settings, options, records) = tiny_model(name), BY_NAME[method]
    for part in (model, tokenizer()):
        part.save_pretrained(tmp_path)
    rewards = (
        {"reward_funcs": lambda completion_ids, **_: [ids[0] for ids in completion_ids]} if method == "grpo" else {}
    )
    arguments = settings(tmp_path / "run", max_steps=1, per_device_train_batch_size=2, **SETTINGS, **options)
    trainer = kind(str(tmp_path), args=arguments, train_dataset=Dataset.from_list(records), **rewards)
    trainer.remove_callback(PrinterCallback)
    assert math.isfinite(trainer.train().training_loss)
    assert type(trainer.model) is type(model) and (method == "sft" or type(trainer.ref_model) is type(model))
