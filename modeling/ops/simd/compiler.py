"""Compiles a kernel for this CPU, and keeps the machine code on disk under a hash of its IR."""

import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from .memory import Pointer
from .values import F32, I32, I64, NOW, POINTER, Target, Value, ir

try:
    import llvmlite
    import llvmlite.binding as llvm
except ImportError as error:
    raise ImportError("The numba back end needs numba.") from error

Kernel = Callable[..., None]
Kind = torch.dtype | type  # of an argument: a tensor's dtype, or int, float or NoneType
_LOADING = threading.Lock()


@functools.cache
def target() -> Target:
    """Follows numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    own = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), name, os.environ.get("NUMBA_CPU_FEATURES", own))


def cache_folder() -> Path:
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "hybridlm", "kernels")


def emit(kernel: Kernel, kinds: Sequence[Kind], constants: Mapping[str, object], cpu: Target) -> str:
    """Returns the IR of `void kernel(int64 *arguments, int64 thread, int64 threads)`."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, I64, I64]), "kernel")
    function.attributes.add("nounwind")
    entry, body = function.append_basic_block(), function.append_basic_block()
    module.triple, NOW.entry, NOW.builder, NOW.target = cpu.triple, ir.IRBuilder(entry), ir.IRBuilder(body), cpu
    words, NOW.thread, NOW.threads = map(Value, function.args)
    kernel(*(_argument(Pointer(words, torch.int64)[place], kind) for place, kind in enumerate(kinds)), **constants)
    NOW.builder.ret_void()
    NOW.entry.branch(body)
    return str(module)


def _argument(word: Value, kind: Kind) -> Pointer | Value | None:
    if isinstance(kind, torch.dtype):
        return Pointer.at(word, kind)
    return word.to(I32).bits_as(F32) if kind is float else word if kind is int else None


def _machine(cpu: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(cpu.triple).create_target_machine(cpu.name, cpu.features, jit=True)


def machine_code(text: str, cpu: Target) -> bytes:
    module, machine = llvm.parse_assembly(text), _machine(cpu)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _cached_code(name: str, text: str, cpu: Target) -> bytes:
    """A file begins with its own hash, so a damaged one is compiled again. An unwritable cache is skipped."""
    path = cache_folder() / name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = machine_code(text.replace('@"kernel"', f'@"{name}"'), cpu)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (draft := Path(scratch, name)).write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    return code


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    """It owns the loaded code."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target()))


def compiled(kernel: Kernel, kinds: Sequence[Kind], constants: Mapping[str, object]) -> int:
    """Returns the address of the kernel's code."""
    text = emit(kernel, kinds, constants, cpu := target())
    name = "k" + hashlib.sha256(f"{llvmlite.__version__} {cpu} {text}".encode()).hexdigest()
    code = _cached_code(name, text, cpu)
    with _LOADING:
        if not _engine().get_function_address(name):
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
        return _engine().get_function_address(name)
