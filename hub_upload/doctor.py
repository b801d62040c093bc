"""Reports the versions, the device, and the back end that each operation takes on it."""

import importlib.metadata
import platform

import torch
import transformers

from modeling.ops.backends import NUMBA, PACKAGES, PREFERENCE, TRITON, choose, fallback_reason, forced, has_kernels


def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def advice(operation: str, chosen: str, device: torch.device) -> str:
    """What would make the operation faster. The other packages only stand in for Triton, so they are never advised."""
    fastest = "triton" if "triton" in PREFERENCE[operation] and has_kernels(device) else "torch"
    if forced() and chosen not in (fastest, PREFERENCE[operation][0]):
        return f"HYBRIDLM_BACKEND is {forced()}. For full speed: unset HYBRIDLM_BACKEND"
    if fastest == "torch":
        return ""
    if reason := fallback_reason(TRITON):
        return f"{reason}. For full speed: {TRITON.install}"
    if operation == "kda" and (reason := fallback_reason(PACKAGES[operation])):
        return f"{reason}. To train Kimi at full speed: {PACKAGES[operation].install}"
    return ""


def cpu_path() -> str:
    if reason := fallback_reason(NUMBA):
        return f"torch, since {reason}. For full speed there: {NUMBA.install}"
    if forced() not in (None, "numba"):
        return f"torch, since HYBRIDLM_BACKEND is {forced()}"
    from modeling.ops.simd.bytes import path
    from modeling.ops.simd.compiler import cache_folder, target

    return f"numba with {path(target())}. Threads: {torch.get_num_threads()}. Kernel cache: {cache_folder()}"


def doctor() -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    kernel_packages = dict.fromkeys(package.distribution for package in (TRITON, NUMBA, *PACKAGES.values()))
    facts = {
        "hybridlm": version("hybridlm"),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        **{name: version(name) for name in kernel_packages},
        "device": getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)(),
    }
    for name, value in facts.items():
        print(f"{name:<15}{value}")
    print(f"\n{'operation':<15}back end")
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    for operation in PREFERENCE:
        chosen = choose(operation, like, package=operation != "attention")  # flash-attn runs only if it is asked for
        print(f"{operation:<15}{chosen:<11}{advice(operation, chosen, like.device)}".rstrip())
    print(f"\nInference on the CPU: {cpu_path()}")
    if not has_kernels(like.device):
        print("The other back ends need an NVIDIA GPU (Ampere or newer) and a CUDA build of torch.")
