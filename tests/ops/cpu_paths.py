"""Compiles the CPU kernels for another instruction set than the host's best."""

import contextlib
from unittest import mock

import pytest

from modeling.ops.simd import bytes as simd_bytes
from modeling.ops.simd import compiler, launch
from modeling.ops.simd.values import Target

ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod")
_FEATURES = {simd_bytes.AVX2: ("avx2", "fma", "f16c"), simd_bytes.VNNI_256: ("avx2", "fma", "f16c", "avxvnni")}
OTHER_PATHS = [*_FEATURES, simd_bytes.PORTABLE]
PATHS = ["host", *(pytest.param(path, marks=pytest.mark.slow) for path in OTHER_PATHS)]
_CODE = {}


@contextlib.contextmanager
def on_path(path):
    if path == "host":
        yield
        return
    host, features = compiler.target(), _FEATURES.get(path, ())
    if not all(map(host.has, features)):
        pytest.skip(f"this CPU lacks {path}")
    other = Target(host.triple, "generic", ",".join(f"+{feature}" for feature in features))
    assert simd_bytes.path(other) == path
    code = _CODE.setdefault(path, {})
    with mock.patch.object(compiler, "target", lambda: other), mock.patch.object(launch, "_CODE", code):
        yield


@contextlib.contextmanager
def threads(count, real=False):
    """Divides even the smallest launch. The parts run in turns, since real threads would spin on a busy machine."""
    turns = (
        contextlib.nullcontext()
        if real
        else mock.patch("modeling.ops.simd.threads.run_on_threads", launch.run_in_turns)
    )
    with mock.patch.object(launch, "_MIN_SHARED_WORK", 1), mock.patch("torch.get_num_threads", lambda: count), turns:
        yield
