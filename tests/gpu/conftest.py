import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def hand_memory_back():
    """Parallel workers share the card."""
    yield
    gc.collect()
    torch.cuda.empty_cache()
