"""The CPU kernels' functions, their cache on disk, and their threads."""

import multiprocessing
import sys

import pytest
import torch
import torch.nn.functional as F

from modeling.ops.activation.entry import Activation, activate
from modeling.ops.norm.entry import add_norm, norm
from modeling.ops.routing.entry import route
from modeling.ops.routing.torch_form import Routing
from modeling.ops.simd import compiler, functions, launch
from modeling.ops.simd.loops import shared_spans

from ..tiny import using
from .compare import assert_close
from .cpu_paths import PATHS, on_path, threads

pytestmark = pytest.mark.numba


def _map(x, y, count, *, function):
    for at in shared_spans(count, ragged=True):
        y[at] = function(x[at])


def _same(x):
    return x


def mapped(function, x, dtype=torch.float32):
    y = torch.empty_like(x, dtype=dtype)
    launch.launch(_map, len(x), x, y, len(x), function=function)
    return y


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["exp", "sigmoid", "silu", "tanh", "softplus"])
def test_a_function_keeps_its_relative_precision(name, path):
    x = torch.cat([torch.linspace(-80, 80, 4001), torch.randn(500) / 10, torch.tensor([0.0, torch.nan])])
    exact = torch.logaddexp(x.double(), torch.zeros(())) if name == "softplus" else None
    exact = (getattr(torch, name, None) or getattr(F, name))(x.double()) if exact is None else exact
    with on_path(path):
        torch.testing.assert_close(
            mapped(getattr(functions, name), x).double(), exact, atol=0, rtol=2e-6, equal_nan=True
        )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_loaded_and_rounded_as_in_torch(dtype, path):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    wide = torch.cat([every.float(), torch.randn(5001) * 10.0 ** torch.randint(-9, 6, (5001,))])
    with on_path(path):
        for x, wanted in ((every, torch.float32), (wide, dtype)):
            torch.testing.assert_close(mapped(_same, x, wanted), x.to(wanted), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("path", PATHS)
@torch.no_grad()
def test_norms_and_activations(path, spy):
    x, other, weight, bias = torch.randn(2, 3, 50)[..., :42], torch.randn(2, 3, 42), torch.randn(42), torch.randn(42)
    calls = {
        "gate first": lambda x, other, w, b: norm(x, w, 1e-5, group=21, gate=other, gate_first=True),
        "gate last": lambda x, other, w, b: norm(x, w, 1e-5, gate=other, offset=0.2),
        "centred": lambda x, other, w, b: torch.cat(add_norm(x, other, w, 1e-5, bias=b, center=True)),
        "situ": lambda x, other, w, b: activate(x, other, Activation("situ", 2.0, 3.0)),
        "relu2": lambda x, other, w, b: activate(x, None, Activation("relu2")),
    }
    launched = spy((launch, "run"))
    with on_path(path), threads(2):
        for name, call in calls.items():
            assert_close(
                name, call(x, other, weight, bias), call(*(t.double() for t in (x, other, weight, bias))), 2e-6
            )
    assert len(launched) == len(calls)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("sigmoid", [False, True])
@torch.no_grad()
def test_the_router(sigmoid, path, spy):
    x, weight, bias = torch.randn(2, 3, 40), torch.nn.Parameter(torch.randn(21, 40) / 4), torch.randn(21) / 4
    arguments = x, weight, bias if sigmoid else None, Routing(4, sigmoid, sigmoid, 1, 1, sigmoid, 2.5)
    with using("torch"):
        want = route(*arguments)
    launched = spy((launch, "run"))
    with on_path(path), threads(2):
        got = route(*arguments)
    by_expert = [(torch.zeros_like(logits).scatter(2, ids, weights), logits) for ids, weights, logits in (got, want)]
    torch.testing.assert_close(*by_expert)
    assert len(launched) == 2 and route(x * torch.nan, *arguments[1:])[1].isnan().all()


@torch.no_grad()
def test_a_trace_and_a_transform_see_torch_operations():
    weight, x = torch.randn(16), torch.randn(2, 3, 16)
    want = norm(x, weight, 1e-5)
    traced = torch.jit.trace(lambda x: norm(x, weight, 1e-5), torch.zeros_like(x), check_trace=False)
    torch.testing.assert_close(traced(x), want)
    torch.testing.assert_close(torch.vmap(lambda x: norm(x, weight, 1e-5))(x), want)


def test_kernels_are_kept_on_disk_and_a_damaged_one_is_compiled_again(tmp_path, monkeypatch, spy):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    compiled, x = spy((compiler, "machine_code")), torch.randn(20)

    def compilations_in_a_new_process():
        monkeypatch.setattr(launch, "_CODE", {})
        compiled.clear()
        assert torch.equal(mapped(_same, x), x)
        return len(compiled)

    assert [compilations_in_a_new_process() for _ in range(2)] == [1, 0]
    (file,) = compiler.cache_folder().iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [compilations_in_a_new_process() for _ in range(2)] == [1, 0]
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(file))  # no folder can be made there
    assert compilations_in_a_new_process() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_runs_kernels_after_its_parent_has_used_threads():
    x = torch.randn(100)

    def child():
        sys.exit(0 if mapped(_same, x).tolist() == x.tolist() else 1)

    with threads(2, real=True):
        assert torch.equal(mapped(_same, x), x)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
    process.join(60)
    assert process.exitcode == 0
