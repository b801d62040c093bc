"""Reads bitsandbytes' 4-bit layers for our kernels, and keeps them exact on CPUs with AVX-512."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor, nn

from .torch_modules import parameter_of_each

REPACKING_SWITCH = "support_avx512bf16_for_cpu"
CPU_DEQUANTISERS = [
    f"cdequantize_blockwise_cpu_{code}_{dtype}" for code in ("nf4", "fp4") for dtype in ("fp32", "bf16", "fp16")
]
_NESTED_BLOCK = 256
_SCALES = ("absmax", "code")
_NESTED_SCALES = (*_SCALES, "state2.code", "state2.absmax", "offset")


def four_bit_tensors(modules: Sequence[nn.Module]) -> tuple[list[list[Tensor]], int] | None:
    """Returns a list of each tensor of some 4-bit layers, and their block size, if their settings are equal.

    The tensors are the codes, the blocks' scales and the codebook of 16 values. If the scales are quantised too, their
    codebook of 256, their own scales and their offset follow. The caller checks that the layers have one class, and
    compares their tensors.
    """
    kind = type(modules[0])
    if (kind.__module__, kind.__name__) != ("bitsandbytes.nn.modules", "Linear4bit"):
        return None
    try:
        weights = parameter_of_each(modules, "weight")
        states = list(map(attrgetter("quant_state"), weights))
        settings = {(state.blocksize, state.nested and state.state2.blocksize, state.shape) for state in states}
    except (KeyError, AttributeError):  # a weight is sharded, or not yet quantised
        return None
    block, nested_block, _ = settings.pop()
    if settings or nested_block not in (False, _NESTED_BLOCK) or getattr(states[0], "packing_format_for_cpu", False):
        return None
    with torch._C.DisableTorchFunctionSubclass():  # the weights' class takes microseconds for each attribute
        codes = [weight.data for weight in weights]
    tensors = [codes, *(list(map(attrgetter(name), states)) for name in (_NESTED_SCALES if nested_block else _SCALES))]
    readable = codes[0].dtype == torch.uint8 and len({each[0].device for each in tensors}) == 1
    return (tensors, block) if readable else None


def four_bit_addresses(weight: Tensor) -> tuple[int, int] | None:
    """Returns the addresses of a 4-bit weight's codes and scales, which `model.to()` changes inside one parameter."""
    state = getattr(weight, "quant_state", None)
    return None if state is None else (weight.data_ptr(), state.absmax.data_ptr())


def weight_count(weight: Tensor) -> int:
    """Returns `numel`, except that a 4-bit weight holds two values in each byte."""
    return 2 * weight.nbytes if type(weight).__name__ == "Params4bit" else weight.numel()


@dataclass
class _InWholeBlocks:
    """Blocks run on from one row into the next, but the AVX-512 kernel starts a new block with each row.

    So this wrapper gives the kernel a matrix whose rows end inside a block as a single row.
    """

    kernel: Callable[..., None]

    def __call__(self, *arguments: ctypes.c_longlong) -> None:
        *pointers, block, rows, columns = arguments
        if columns.value % block.value:
            rows, columns = ctypes.c_longlong(1), ctypes.c_longlong(rows.value * columns.value)
        self.kernel(*pointers, block, rows, columns)


def keep_exact_on_cpus(model: nn.Module) -> None:
    """Stops a 4-bit layer from repacking its weight in place, as it would at its first inference with AVX-512 BF16.

    Repacking takes only some shapes, rounds the scales for good and stops gradients, and the repacked weight can no
    longer be saved, dequantised or merged with an adapter.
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
