"""Reads bitsandbytes' 4-bit layers for our kernels, and keeps them exact on CPUs with AVX-512."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import ModuleType
from typing import Any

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


@dataclass(frozen=True)
class FourBit:
    """The settings of a 4-bit layer without a bias. `parts` are its tensors, in the order of `four_bit_tensors`."""

    N: int
    K: int
    dtype: torch.dtype
    compute_dtype: torch.dtype | None
    quant_type: str
    block: int

    def build(self, parts: dict[str, Tensor]) -> nn.Module:
        bnb, nested, inner = _package(), "offset" in parts, None
        if nested:
            inner = bnb.functional.QuantState(
                parts["state2.absmax"], code=parts["state2.code"], blocksize=_NESTED_BLOCK, dtype=torch.float32
            )
        state = bnb.functional.QuantState(
            parts["absmax"], torch.Size((self.N, self.K)), parts["code"], self.block, self.quant_type, self.dtype,
            parts.get("offset"), inner,
        )  # fmt: skip
        options = {"compress_statistics": nested, "quant_type": self.quant_type}
        layer = bnb.nn.Linear4bit(self.K, self.N, False, self.compute_dtype, device="meta", **options)
        # A layer's weight that named the layer as its module would keep both alive until the next collection.
        layer.weight = bnb.nn.Params4bit(parts["weight"], False, state, self.block, bnb_quantized=True, **options)
        layer.quant_state = state
        keep_exact_on_cpus(layer)
        return layer

    def add(self, parts: dict[str, Tensor], change: Tensor) -> None:
        """Adds a matrix to the weight, and rounds the sum into the same tensors."""
        functional, old = _package().functional, self.build(parts)
        total = (functional.dequantize_4bit(parts["weight"], old.quant_state) + change).to(self.dtype)
        codes, state = functional.quantize_4bit(
            total, blocksize=self.block, compress_statistics="offset" in parts, quant_type=self.quant_type
        )
        for name, part in parts.items():
            part.copy_(codes if name == "weight" else attrgetter(name)(state))


def _package() -> ModuleType:
    try:
        import bitsandbytes
    except ImportError as error:
        raise ImportError("4-bit layers need bitsandbytes.") from error
    return bitsandbytes


def four_bit_parts(module: nn.Module) -> tuple[FourBit, dict[str, Tensor]] | None:
    """Returns all that it takes to build a 4-bit layer again, but its bias."""
    if (found := four_bit_tensors([module])) is None:
        return None
    layer: Any = module
    state = layer.weight.quant_state
    settings = FourBit(state.shape[0], state.shape[1], state.dtype, layer.compute_dtype, state.quant_type, found[1])
    return settings, {name: each[0] for name, each in zip(("weight", *_NESTED_SCALES), found[0])}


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
    lib = _package().cextension.lib
    for name in CPU_DEQUANTISERS:
        if not hasattr(kernel := getattr(lib, name), "kernel"):  # by attribute, as each export has its own class
            setattr(lib, name, _InWholeBlocks(kernel))
