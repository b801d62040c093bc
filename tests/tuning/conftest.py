import os
from unittest import mock

import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Trainer leaves its precision and its compiler in the environment and in accelerate's shared state."""
    with mock.patch.dict(os.environ, CI="1"):  # without it, TRL reports each run to the hub
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
