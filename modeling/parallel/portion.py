"""Modules that one process of a group holds whole and the others lack: a pipeline's layers, or separate experts."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .collectives import over_nccl


class Portion(NamedTuple):
    """prefixes: of the tensors that only this process has. absent: how many values only the others have."""

    group: ProcessGroup
    prefixes: tuple[str, ...]
    absent: int

    def collect(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adds the other portions to the first process's state dict, in host memory. The others get nothing."""
        group, device = self.group, "cuda" if over_nccl(self.group) else "cpu"
        own = [(name, t.shape, t.dtype) for name, t in tensors.items() if name.startswith(self.prefixes)]
        lists = [own] * group.size()
        dist.all_gather_object(lists, own, group=group)
        if group.rank():
            for name, _, _ in own:
                dist.send(_as_bytes(tensors[name].to(device).contiguous()), group=group, group_dst=0)
            return {}
        whole = dict(tensors)
        for rank, entries in enumerate(lists[1:], start=1):
            for name, shape, dtype in entries:
                tensor = torch.empty(shape, dtype=dtype, device=device)
                dist.recv(_as_bytes(tensor), group=group, group_src=rank)
                whole[name] = tensor.cpu()
        return whole


def _as_bytes(tensor: Tensor) -> Tensor:
    """The back ends lack some of the dtypes of quantised weights."""
    return tensor.view(-1).view(torch.uint8)
