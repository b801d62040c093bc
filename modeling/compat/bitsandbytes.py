"""Keeps bitsandbytes' 4-bit layers exact on CPUs with AVX-512."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

REPACKING_SWITCH = "support_avx512bf16_for_cpu"
CPU_DEQUANTISERS = [
    f"cdequantize_blockwise_cpu_{code}_{dtype}" for code in ("nf4", "fp4") for dtype in ("fp32", "bf16", "fp16")
]


@dataclass
class _InWholeBlocks:
    """Blocks run on from one row into the next, but the AVX-512 kernel starts a new block with each row.

    So a matrix whose rows end inside a block is given to it as a single row.
    """

    kernel: Callable[..., None]

    def __call__(self, *arguments: ctypes.c_longlong) -> None:
        *pointers, block, rows, columns = arguments
        if columns.value % block.value:
            rows, columns = ctypes.c_longlong(1), ctypes.c_longlong(rows.value * columns.value)
        self.kernel(*pointers, block, rows, columns)


def keep_exact_on_cpus(model: nn.Module) -> None:
    """With AVX-512 BF16, a layer would repack its weight in place at its first use in inference.

    That takes only some shapes, rounds the scales for good and stops gradients, and the repacked weight can no longer
    be saved, dequantised or merged with an adapter.
    """
    layers = [module for module in model.modules() if hasattr(module, REPACKING_SWITCH)]
    if not layers:
        return
    for layer in layers:
        setattr(layer, REPACKING_SWITCH, False)
    try:
        from bitsandbytes.cextension import lib
    except ImportError as error:
        raise ImportError("4-bit layers need bitsandbytes.") from error
    for name in CPU_DEQUANTISERS:
        if not hasattr(kernel := getattr(lib, name), "kernel"):  # by attribute, as each export has its own class
            setattr(lib, name, _InWholeBlocks(kernel))
