"""Trainer around our kernels: fp16's loss scaling, resuming in bf16, and compiling with Inductor."""

import pytest
import torch

from tests.tiny import tiny_model
from tests.tuning.conftest import fresh_accelerate  # noqa: F401
from tests.tuning.helpers import assert_same, each_family, logged, trained, trainer

pytestmark = pytest.mark.gpu


@each_family
def test_fp16_training_lowers_the_loss(name, tmp_path):
    options = {"per_device_train_batch_size": 8, "learning_rate": 0.2, "max_steps": 12}  # the first steps may overflow
    run = trainer(tiny_model(name), tmp_path, use_cpu=False, fp16=True, **options)
    run.train()
    assert logged(run)[-1] < logged(run)[0] - 0.1


@each_family
def test_resuming_in_bf16_under_checkpointing_equals_an_unbroken_run(name, tmp_path):
    options = {"use_cpu": False, "bf16": True, "gradient_checkpointing": True}
    unbroken = trained(tiny_model(name), tmp_path, save_strategy="steps", save_steps=1, **options)
    resumed = trainer(tiny_model(name), tmp_path, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same(resumed.model.state_dict(), unbroken)


@each_family
def test_inductor_changes_nothing(name, tmp_path):
    expected = trained(tiny_model(name), tmp_path, use_cpu=False, max_steps=1)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    run = trainer(tiny_model(name), tmp_path, use_cpu=False, max_steps=1, torch_compile=True, tf32=False)
    torch.backends.cuda.matmul.allow_tf32 = False  # accelerate turns it on for any compiled float32 model
    run.train()
    assert_same(run.model.state_dict(), expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
