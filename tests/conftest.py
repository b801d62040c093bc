import importlib.util
import os
import random

import numpy
import pytest
import torch

# Triton reads these when it is imported.
os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


def pytest_configure():
    """Triton's interpreter types a comparison as its operands, and 3.9's then refuses the masks made of scalar ones."""
    if os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None:
        return
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    def typed_by_its_result(*arguments):
        result = binary_op(*arguments)
        if result.data.dtype == bool:
            result.dtype = int1
        return result

    InterpreterBuilder.binary_op = typed_by_its_result


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.path.parent.name == "ops":  # they involve no model
            item.add_marker(pytest.mark.once)


def seed():
    for seeder in (random.seed, numpy.random.seed, torch.manual_seed):
        seeder(0)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    """A fixture that tests share must not depend on which test ran before it."""
    seed()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    seed()
