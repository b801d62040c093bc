"""Reads bitsandbytes' 4-bit layers for our kernels, and keeps them exact on CPUs with AVX-512."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

REPACKING_SWITCH = "support_avx512bf16_for_cpu"
CPU_DEQUANTISERS = [
    f"cdequantize_blockwise_cpu_{code}_{dtype}" for code in ("nf4", "fp4") for dtype in ("fp32", "bf16", "fp16")
]
_NESTED_BLOCK = 256


def four_bit_tensors(module: nn.Module) -> tuple[tuple[Tensor, ...], int] | None:
    """A 4-bit layer's tensors and the size of its blocks, or None.

    They are the codes, the blocks' scales and the 16 values. If the scales are quantised too, their 256 values, their
    own scales and their offset follow.
    """
    if (type(module).__module__, type(module).__name__) != ("bitsandbytes.nn.modules", "Linear4bit"):
        return None
    weight = cast(Tensor, module.weight)
    state = getattr(weight, "quant_state", None)
    if state is None or weight.dtype != torch.uint8 or getattr(state, "packing_format_for_cpu", False):
        return None
    tensors: tuple[Tensor, ...] = weight.data, state.absmax, state.code
    if state.nested:
        if state.state2.blocksize != _NESTED_BLOCK:
            return None
        tensors += (state.state2.code, state.state2.absmax, state.offset)
    on_one_device = all(tensor.device == tensors[0].device for tensor in tensors)
    return (tensors, state.blocksize) if on_one_device else None


def four_bit_addresses(weight: Tensor) -> tuple[int, int] | None:
    """The addresses of a 4-bit weight's codes and scales. `model.to()` changes them and keeps the parameter."""
    state = getattr(weight, "quant_state", None)
    return None if state is None else (weight.data_ptr(), state.absmax.data_ptr())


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
