"""How kernels are found and loaded, with stand-ins for what Triton compiles."""

import contextlib
import threading

import pytest
import torch
from triton.compiler import CompiledKernel

from modeling.ops import launch as launching
from modeling.ops import precompiler
from modeling.ops.launch import launch

X = torch.zeros(8)


class Compiled(CompiledKernel):
    def __init__(self, events):
        self.events = events

    def __getitem__(self, grid):
        self.events.append(("loaded", threading.current_thread()))
        return lambda *args: self.events.append(("direct", grid[:3], args))


class Kernel:
    arg_names = ["X", "MORE", "size", "BLOCK"]

    def __init__(self):
        self.fn, self.events = object(), []

    def __getitem__(self, grid):
        return lambda *args, **options: self.events.append(("looked up",)) or Compiled(self.events)

    def run(self, *args, **options):
        return Compiled(self.events)


def call(kernel, x=X, more=(X,), **changes):
    launch(kernel, (3,), x, more, **{"BLOCK": 4, "num_warps": 2, "size": 1, **changes})
    return kernel.events[-1]


def test_a_repeated_launch_passes_its_own_arguments_in_the_kernels_order():
    kernel, other = Kernel(), torch.ones(5)
    assert call(kernel) == ("looked up",)
    way, grid, (x, more, *scalars) = call(kernel, other, (other,))
    assert (way, grid, scalars) == ("direct", (3, 1, 1), [1, 4]) and x is other and more[0] is other


@pytest.mark.parametrize(
    "change",
    [
        {"x": X.half()},
        {"x": X[1:]},
        {"more": (X[1:],)},
        {"more": (X, X)},
        {"more": None},
        {"size": 2},
        {"size": 1.0},
        {"BLOCK": 8},
        {"num_warps": 4},
        {"maxnreg": 48},
    ],
)
def test_whatever_could_need_another_kernel_goes_to_triton(change):
    call(kernel := Kernel())
    assert call(kernel, **change) == call(Kernel()) == ("looked up",)


def test_ever_new_lengths_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(launching, "_MAX_CACHED", 3)
    kernel = Kernel()
    for size in range(10):
        call(kernel, size=size)
    assert 0 < len(launching._compiled) <= 3


def test_the_precompiler_loads_its_kernels_on_one_thread_after_all_are_built(monkeypatch):
    """Triton's launchers share a module object, so threads that load at once can take each other's."""
    kernel = Kernel()
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(precompiler, "build_launcher", lambda *_: kernel.events.append(("built",)))
    with precompiler.precompiling():
        for block in (4, 8, 4, 16):
            launch(kernel, (1,), X, None, size=1, BLOCK=block)
    assert kernel.events == [("built",)] * 3 + [("loaded", threading.current_thread())] * 3
