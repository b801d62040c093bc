"""Launches our Triton kernels: on the tensors' device, and overlapped with the kernel before where the GPU can."""

import functools

import torch

from .rehearsal import REHEARSAL

try:
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError as error:  # transformers refuses remote code with an unguarded import of an absent package
    raise ImportError("The triton back end needs Triton.") from error


@functools.cache
def processors(device: torch.device) -> int:
    """The number of multiprocessors, for sizing grids."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


@functools.cache
def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def shared_memory(device: torch.device) -> int:
    """The bytes of shared memory that a program may use."""
    if device.type != "cuda":
        return 99 * 1024
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *args: object, **options: object) -> None:
    """Runs `kernel` on the device of its first argument.

    With the option `overlap`, the kernel gets the constant OVERLAP, true from Hopper on, and may then start while the
    kernel before it still runs. It calls `let_next_start` first, may load weights, and calls `await_inputs` before it
    reads an activation or writes anything.
    """
    assert isinstance(args[0], torch.Tensor)
    device = args[0].device
    if options.pop("overlap", False):
        options["OVERLAP"] = can_overlap(device)
        if options["OVERLAP"]:
            options["launch_pdl"] = True
    if (rehearsal := REHEARSAL.get()) is not None:
        rehearsal.compile(kernel, device, args, options)
    elif device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[grid](*args, **options)
    else:
        kernel[grid](*args, **options)


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()
