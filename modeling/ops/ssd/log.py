"""The log of a Mamba-2 state, which lets most decode steps read the state without writing it.

A step appends what it would have added to the state: dt * x for each channel, B for each group and the log of the
decay for each head, in float32. Every LOG_PERIOD steps, and whenever a prompt is read, the entries are folded in.
"""

import torch
from torch import Tensor


def entry_width(heads: int, head_dim: int, groups: int, size: int) -> int:
    return heads * head_dim + groups * size + heads


def folded(state: Tensor, log: Tensor, counts: Tensor) -> Tensor:
    """The states (rows, heads, P, N) after the first counts[row] entries of the logs (rows, entries, width)."""
    rows, heads, head_dim, size = state.shape
    log = torch.where((torch.arange(log.shape[1], device=log.device) < counts[:, None])[..., None], log, 0)
    for entry in log.unbind(1):
        added, B, decay = entry.split((heads * head_dim, entry.shape[1] - heads * (head_dim + 1), heads), dim=1)
        B = B.view(rows, -1, 1, size)
        B = B.repeat_interleave(heads // B.shape[1], dim=1)
        state = torch.addcmul(state * decay.exp()[..., None, None], added.view(rows, heads, head_dim, 1), B)
    return state
