"""Trainer's fp16, whose loss scaling needs a GPU."""

import pytest

from tests.tiny import tiny_model
from tests.tuning.conftest import fresh_accelerate  # noqa: F401
from tests.tuning.helpers import each_family, logged, trainer

pytestmark = pytest.mark.gpu


@each_family
def test_fp16_training_lowers_the_loss(name, tmp_path):
    options = {"per_device_train_batch_size": 8, "learning_rate": 0.2, "max_steps": 12}  # the first steps may overflow
    run = trainer(tiny_model(name), tmp_path, use_cpu=False, fp16=True, **options)
    run.train()
    assert logged(run)[-1] < logged(run)[0] - 0.1
