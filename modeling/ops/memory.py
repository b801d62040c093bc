"""How much memory a device has left."""

import torch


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
    return psutil.virtual_memory().available
