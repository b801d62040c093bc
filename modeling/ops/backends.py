"""Chooses the back end of each call: `reference`, `torch`, `triton`, `package` or `numba`."""

import functools
import importlib
import importlib.metadata
import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from packaging.version import InvalidVersion, Version
from torch import Tensor

from ..compat.torch_ops import is_transforming
from .numerics import KERNEL_FLOATS, PLAIN_TENSORS, matmul_dtype

BACKENDS = ("reference", "torch", "triton", "package", "numba")
logger = logging.getLogger("hybridlm")


@dataclass(frozen=True)
class Package:
    """A kernel package, and the versions (from `oldest`, before `unknown`) whose arguments we know."""

    distribution: str
    module: str
    oldest: str
    unknown: str

    @property
    def install(self) -> str:
        return f"pip install '{self.distribution}>={self.oldest},<{self.unknown}'"


TRITON = Package("triton", "triton", "3.5", "3.10")
NUMBA = Package("numba", "numba", "0.68", "1")
MAMBA_SSM = Package("mamba-ssm", "mamba_ssm", "2.3", "2.4")
PACKAGES = {
    "conv": Package("causal-conv1d", "causal_conv1d", "1.7", "1.8"),
    "scan": MAMBA_SSM,
    "ssd": MAMBA_SSM,
    "kda": Package("fla-core", "fla.ops.kda", "0.6.2", "0.7"),
    "attention": Package("flash-attn", "flash_attn", "2.8", "2.9"),
}
# The accelerated back ends of each operation, fastest first. `torch` follows them all and serves every call.
PREFERENCE = {
    "conv": ("triton", "package"),
    "scan": ("triton", "package"),
    "ssd": ("triton", "package"),
    "kda": ("package", "triton"),
    "attention": ("package",),
    "norm": ("triton",),
    "activation": ("triton",),
    "experts": ("triton",),
    "unpack": ("triton",),
    "rotary": ("triton",),
    "copy": ("triton",),
    "sampling": ("triton",),
    "checksum": ("triton",),
    "loss": ("triton",),
    "step": ("triton",),
}
_MUCH_SLOWER_IN_TORCH = ("scan", "ssd", "kda", "step")
# The operations import this file, so a layer above them adds the trial that runs them. It raises if a kernel fails.
TRITON_TRIALS: list[Callable[[], None]] = []
TRIAL_BACKEND = ContextVar[str | None]("trial_backend", default=None)  # set only in the thread of that trial


@functools.cache
def say_once(message: str) -> None:
    logger.warning("hybridlm: %s", message)


def forced() -> str | None:
    """The back end that HYBRIDLM_BACKEND puts first."""
    name = os.environ.get("HYBRIDLM_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ValueError(f"HYBRIDLM_BACKEND is {name!r}. Set it to one of {', '.join(BACKENDS)}, or unset it.")
    return name


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, as it does in tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def fallback_reason(package: Package) -> str | None:
    """Why a package cannot be used, or None. A package that is there but unusable is reported once.

    A Triton that is newer than we know is used unless it fails a trial.
    """
    try:
        version = importlib.metadata.version(package.distribution)
    except importlib.metadata.PackageNotFoundError:
        return f"{package.distribution} is not installed"
    try:
        release = Version(Version(version).base_version)
    except InvalidVersion:
        release = Version("0")
    newer, reason = release >= Version(package.unknown), None
    if release < Version(package.oldest) or (newer and package is not TRITON):
        reason = "is not a version that we know"
    elif failure := _failure(functools.partial(_load, package)):
        reason = f"does not load ({failure})"
    elif newer and (failure := next(filter(None, map(_failure, TRITON_TRIALS)), None)):
        reason = f"is newer than we know, and failed a trial of our kernels ({failure})"
    if reason:
        reason = f"{package.distribution} {version} {reason}"
        say_once(f"{reason}, so it is not used. To use it: {package.install}")
    return reason


def _load(package: Package) -> None:
    module = importlib.import_module(package.module)
    if package is TRITON and not interpreting():
        module.runtime.driver.active.get_current_target()  # needs a C compiler and Python's headers


def _failure(attempt: Callable[[], None]) -> str | None:
    try:
        attempt()
    except Exception as error:  # a binary built for another torch raises almost anything
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Our kernels and the packages need an NVIDIA GPU with bfloat16."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def has_float8(device: torch.device) -> bool:
    """Whether Triton's kernels can compute with e4m3 here, as they can from sm_89 on and in the interpreter."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


@functools.cache
def sums_in_float32(device: torch.device) -> bool:
    """Whether torch can add a half-precision product to a float32 matrix here. Older versions refuse."""
    if not has_kernels(device):
        return False
    out, half = torch.zeros(8, 8, device=device).float(), torch.zeros(8, 8, device=device).half()
    try:
        torch.addmm(out, half, half, out_dtype=torch.float32, out=out)
    except (RuntimeError, TypeError) as error:
        say_once(f"the loss multiplies in float32, which is much slower. A newer torch avoids that. ({error})")
        return False
    return True


def has_step_kernels(like: Tensor) -> bool:
    """Says whether the in-place kernels can run. They have no backward pass, and autocast cannot change their dtype."""
    return has_triton_steps(like) or (has_cpu_kernels(like) and matmul_dtype(like) == like.dtype)


def has_triton_steps(like: Tensor) -> bool:
    """Says whether those kernels are Triton's, which run ahead of the host."""
    return not torch.is_grad_enabled() and choose("step", like) == "triton" and matmul_dtype(like) == like.dtype


def narrow_fallback_reason(like: Tensor, float8: bool) -> str | None:
    """Why the in-place kernels cannot work on a narrow cache, which may hold `float8`, or None."""
    if not has_triton_steps(like):
        return "the CPU's kernels read no narrow cache"
    return "FP8 keys and values need sm_89 or later" if float8 and not has_float8(like.device) else None


def has_cpu_kernels(*tensors: Tensor | None) -> bool:
    """Whether the `numba` back end serves a call on these float tensors. It has no backward pass.

    It stays out of an autograd function, since reentrant checkpointing has to compute the same values twice.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    for x in tensors:
        if x is not None and not (x.is_cpu and type(x) in PLAIN_TENSORS and x.dtype in KERNEL_FLOATS):
            return False
    if forced() not in (None, "numba") or TRIAL_BACKEND.get() or is_transforming():
        return False
    return fallback_reason(NUMBA) is None


def choose(operation: str, like: Tensor, *, triton: bool = True, package: bool = True) -> str:
    """The back end for a call on tensors such as `like`, unless `has_cpu_kernels`.

    A false flag rules that back end out for this call.
    """
    first = forced()
    if first in ("reference", "torch"):
        return first
    if torch.compiler.is_compiling() or like.dtype == torch.float64:
        return "torch"
    if trial := TRIAL_BACKEND.get():
        return trial if triton and trial in PREFERENCE[operation] else "torch"
    if not has_kernels(like.device):
        interpreted = first == "triton" and triton and "triton" in PREFERENCE[operation] and interpreting()
        return "triton" if interpreted and fallback_reason(TRITON) is None else "torch"
    remedy = ""
    for name in sorted(PREFERENCE[operation], key=lambda name: name != first) if first else PREFERENCE[operation]:
        if triton if name == "triton" else package:
            needed = TRITON if name == "triton" else PACKAGES[operation]
            if (reason := fallback_reason(needed)) is None:
                return name
            remedy = remedy or f"{reason}. For full speed: {needed.install}"
    if remedy and operation in _MUCH_SLOWER_IN_TORCH:
        say_once(f"the {operation} operation runs in plain torch, which is much slower: {remedy}")
    return "torch"
