"""Launches our Triton kernels on their tensors' device, with programmatic dependent launch (PDL) where the GPU can."""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from .precompiler import PRECOMPILER

try:
    import triton
    import triton.language as tl
    from triton.compiler import CompiledKernel
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError as error:  # transformers refuses remote code with an unguarded import of an absent package
    raise ImportError("The triton back end needs Triton.") from error

_SCALARS = frozenset((int, float, bool, str, type(None)))
_MAX_CACHED = 4096
# Maps a launch's `_traits` to its compiled kernel and the names of the arguments that follow the positional ones.
_compiled: dict[Hashable, tuple[CompiledKernel, list[str]]] = {}


@functools.cache
def processors(device: torch.device) -> int:
    """Returns the number of multiprocessors, for sizing grids."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


@functools.cache
def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def shared_memory(device: torch.device) -> int:
    """Returns the bytes of shared memory that a program may use."""
    if device.type != "cuda":
        return 99 * 1024
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *args: object, **options: object) -> None:
    """Runs `kernel` on the device of its first argument.

    With the option `overlap`, the kernel gets the constant OVERLAP, true from Hopper on, and may then start while the
    kernel before it still runs. It calls `pdl_launch` first, may load weights, and calls `pdl_wait` before it
    reads an activation or writes anything.
    """
    assert isinstance(args[0], Tensor)
    device = args[0].device
    if options.pop("overlap", False):
        options["OVERLAP"] = can_overlap(device)
        if options["OVERLAP"]:
            options["launch_pdl"] = True
    if (precompiler := PRECOMPILER.get()) is not None:
        precompiler.compile(kernel, device, args, options)
    elif device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            _run(kernel, grid, args, options)
    else:
        _run(kernel, grid, args, options)


def _traits(values: Sequence[object]) -> list[Hashable]:
    """Arguments with equal traits share a compiled kernel. Scalars are tested first, as `isinstance` is slow."""
    return [
        value if type(value) in _SCALARS
        else (value.dtype, value.get_device(), value.data_ptr() % 16) if isinstance(value, Tensor)
        else tuple(_traits(value)) if isinstance(value, tuple)
        else value
        for value in values
    ]  # fmt: skip


def _run(kernel: triton.JITFunction, grid: tuple[int, ...], args: Sequence[object], options: dict[str, object]) -> None:
    """Launches from a cache of our own, because Triton takes longer to find a compiled kernel than to launch it."""
    values = (*args, *options.values())
    key = (kernel.fn, *options, *map(type, values), *_traits(values))
    if known := _compiled.get(key):
        known[0][(*grid, 1, 1)](*args, *map(options.__getitem__, known[1]))
        return
    compiled, named = kernel[grid](*args, **options), kernel.arg_names[len(args) :]
    if isinstance(compiled, CompiledKernel) and options.keys() >= set(named):
        if len(_compiled) >= _MAX_CACHED:
            _compiled.clear()
        _compiled[key] = compiled, named


@triton.jit
def pdl_launch(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()
