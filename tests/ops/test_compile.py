"""Every kernel compiles for Ampere and Hopper, which the interpreter cannot tell."""

import os
import re
import subprocess
import sys

import pytest

from ..snippets import ROOT

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # the least that a GPU which runs this code gives a block
NEED_SM_89 = {"_float8_gemm", "_activate_rounded", "_round_entries"}  # they convert to FP8, or multiply it


def entry_kernels():
    """The Triton functions that no other one calls."""
    source = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "modeling").rglob("*.py"))
    functions = dict.fromkeys(re.findall(r"^@triton\.jit.*\ndef (\w+)", source, re.MULTILINE))
    bodies = "".join(re.findall(r"^@triton\.jit.*\ndef .*\n((?:[ )].*\n|\n)*)", source, re.MULTILINE))
    return {name for name in functions if not re.search(rf"\b{name}\b", bodies)}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_compiles_fits_and_is_precompiled(architecture, tmp_path):
    pytest.importorskip("triton")
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.ops.compile_kernels", str(architecture)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    compiled = [line.split() for line in done.stdout.splitlines()]
    assert not [kernel for first, kernel in compiled if first == "late"]
    assert {name for name, _ in compiled} == entry_kernels() - (NEED_SM_89 if architecture < 89 else set())
    assert not [(name, size) for name, size in compiled if int(size) > SHARED_MEMORY[architecture]]
