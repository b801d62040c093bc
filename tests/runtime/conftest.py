import pytest

from modeling.runtime.batching.engine import Engine


@pytest.fixture
def read(monkeypatch):
    """The number of tokens of each pass."""
    counts, launch = [], Engine._launch
    monkeypatch.setattr(Engine, "_launch", lambda *args: counts.append(sum(args[1].counts)) or launch(*args))
    return counts
