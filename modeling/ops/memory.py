"""How much memory a device has left."""

import re
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    """On a GPU, what torch's allocator holds unused counts too."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    try:
        import psutil
    except ImportError as error:
        raise ImportError(
            "Continuous batching off a GPU reads the free memory with psutil: pip install psutil"
        ) from error
    return min([psutil.virtual_memory().available, *_left_in_container()])


def _left_in_container() -> list[int]:
    """A container's limit, less what it uses beyond cached files. psutil sees only the whole machine."""
    try:
        limit, used, statistics = ((_CGROUP / f"memory.{name}").read_text() for name in ("max", "current", "stat"))
        return [int(limit) - int(used) + sum(map(int, re.findall(r"(?m)^(?:in)?active_file (\d+)", statistics)))]
    except (OSError, ValueError):  # there is no such group, or its limit is "max"
        return []
