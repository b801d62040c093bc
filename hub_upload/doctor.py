"""Reports the versions, the device, and the back end that each operation takes on it."""

import importlib.metadata
import platform

import torch
import transformers

from modeling.ops.backends import PACKAGES, PREFERENCE, TRITON, choose, forced, has_kernels, obstacle


def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def advice(operation: str, chosen: str, device: torch.device) -> str:
    """Why no faster back end serves the operation, and the command that would bring one."""
    if forced() and chosen != PREFERENCE[operation][0] and (has_kernels(device) or chosen == "reference"):
        return f"HYBRIDLM_BACKEND is {forced()}. For full speed: unset HYBRIDLM_BACKEND"
    if not has_kernels(device) or chosen == PREFERENCE[operation][0]:
        return ""
    package = TRITON if PREFERENCE[operation][0] == "triton" else PACKAGES[operation]
    return f"{obstacle(package)}. For full speed: {package.install}"


def doctor() -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    kernel_packages = dict.fromkeys(package.distribution for package in (TRITON, *PACKAGES.values()))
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
        chosen = choose(operation, like)
        print(f"{operation:<15}{chosen:<11}{advice(operation, chosen, like.device)}".rstrip())
    if not has_kernels(like.device):
        print("\nThe faster back ends need an NVIDIA GPU (Ampere or newer) and a CUDA build of torch.")
