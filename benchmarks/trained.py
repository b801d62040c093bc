"""Trains a small Nemotron-H on bytes, since random weights would hide what a rounding costs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

import modeling  # noqa: F401


def trained(
    shape: dict[str, object], batches: Sequence[Tensor], rate: float, device: str = "cpu", clip: float = torch.inf
) -> PreTrainedModel:
    """On a GPU it trains under autocast to bfloat16."""
    config = AutoConfig.for_model("nemotron_h", vocab_size=256, **shape)
    model = AutoModelForCausalLM.from_config(config).to(device)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=len(batches))
    for batch in batches:
        ids = batch.to(device).long()
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimiser.step(), schedule.step(), optimiser.zero_grad()
    return model.eval()
