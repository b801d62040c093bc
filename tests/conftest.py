import dataclasses
import gc
import importlib.util
import os
import random

import numpy
import pytest
import torch

# Triton reads these when it is imported.
os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


def pytest_addoption(parser):
    parser.addoption("--without-numba", action="store_true", help="test the CPU as it runs without the `cpu` extra")


@pytest.fixture
def without_numba(monkeypatch):
    """As if the `cpu` extra were not installed."""
    from modeling.ops import backends
    from modeling.ops.linear import unpacked

    absent = dataclasses.replace(backends.NUMBA, distribution="absent-numba")
    for module in (backends, unpacked):
        monkeypatch.setattr(module, "NUMBA", absent)


def pytest_configure():
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        from . import interpreter

        interpreter.type_comparisons_as_booleans()
        interpreter.compute_in_bfloat16()
        interpreter.convert_float8_exactly()
        interpreter.skip_idle_work()
        interpreter.remember_types()
        interpreter.remember_builtins()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave a million objects that live to the end, and every full garbage collection would walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("without_numba") and not item.get_closest_marker("numba"):
            item.fixturenames.insert(0, "without_numba")
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.path.parent.name == "ops":  # they involve no model
            item.add_marker(pytest.mark.once)


@pytest.fixture
def spy(monkeypatch):
    """Takes pairs of an owner and a function's name. Returns a list to which each of their calls adds that name."""

    def watch(*functions):
        called = []

        def note(owner, name):
            function = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *arguments: called.append(name) or function(*arguments))

        for owner, name in functions:
            note(owner, name)
        return called

    return watch


@pytest.fixture
def said(caplog):
    """The messages that are given once, as if for the first time."""
    from modeling.ops.backends import say_once

    say_once.cache_clear()
    return lambda text: sum(text in record.getMessage() for record in caplog.records)


@pytest.fixture
def passes(monkeypatch):
    """The shape of each pass that the in-place kernels ran or a graph captured, without precompilation's."""
    from modeling.ops.precompiler import PRECOMPILER
    from modeling.runtime.runner import ModelRunner

    shapes, run = [], ModelRunner.run

    def spy(runner, batch, shape, *arguments, **options):
        if PRECOMPILER.get() is None:
            shapes.append(shape)
        return run(runner, batch, shape, *arguments, **options)

    monkeypatch.setattr(ModelRunner, "run", spy)
    return shapes


@pytest.fixture
def log(monkeypatch):
    """Each capture and replay. A stand-in for a CUDA graph keeps the function that it was given."""
    from modeling.runtime import graphs

    events = []

    class Graph:
        def __init__(self, function, examples, pool):
            if getattr(function, "fails", False):
                raise RuntimeError("it waits for the device")
            self.function, self.shapes = function, [example.shape for example in examples]
            events.append("capture")

        def __call__(self, *arguments):
            assert [argument.shape for argument in arguments] == self.shapes
            events.append("replay")
            return self.function(*(argument.to(arguments[0].device) for argument in arguments))

    monkeypatch.setattr(graphs, "Graph", Graph)
    monkeypatch.setattr(graphs, "GraphPool", lambda device: None)
    monkeypatch.setattr(graphs, "graphs_enabled", lambda device: True)
    return events


def seed():
    for seeder in (random.seed, numpy.random.seed, torch.manual_seed):
        seeder(0)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    """A fixture that tests share must not depend on which test ran before it."""
    seed()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    seed()
