import pytest

from modeling.runtime.batching.engine import Engine
from modeling.runtime.stage import Stage


@pytest.fixture
def passes(monkeypatch):
    """The shape of each pass that the in-place kernels ran or a graph captured, without the rehearsal's."""
    from modeling.ops.rehearsal import REHEARSAL

    shapes, run = [], Stage.run

    def spy(stage, model, shape, *arguments):
        if REHEARSAL.get() is None:
            shapes.append(shape)
        return run(stage, model, shape, *arguments)

    monkeypatch.setattr(Stage, "run", spy)
    return shapes


@pytest.fixture
def read(monkeypatch):
    """The number of tokens of each pass."""
    counts, launch = [], Engine._launch
    monkeypatch.setattr(Engine, "_launch", lambda *args: counts.append(sum(args[1].counts)) or launch(*args))
    return counts
