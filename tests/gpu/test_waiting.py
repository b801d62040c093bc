"""The host runs ahead of the GPU, so a wait in a layer would leave the GPU idle until the host has caught up."""

import pytest
import torch

from ..tiny import TINY, random_ids, tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("name", TINY)
@torch.no_grad()
def test_no_layer_waits_for_the_device_in_a_prompt(name, padding, hooked, monkeypatch):
    """It is too long for a graph. With a hook it runs on rows."""
    model, ids = tiny_model(name).to("cuda", torch.bfloat16), random_ids(5, 500).cuda()
    mask, first = torch.ones_like(ids), model.base_model.blocks[0]
    mask[1, :padding] = 0
    if hooked:
        first.register_forward_pre_hook(lambda *_: None)
    model(ids, mask, logits_to_keep=1)  # compiling and tuning may wait
    run = first.run
    monkeypatch.setattr(first, "run", lambda *args: torch.cuda.set_sync_debug_mode("error") or run(*args), False)
    try:
        logits = model(ids, mask, logits_to_keep=1).logits
        assert torch.cuda.get_sync_debug_mode()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()
