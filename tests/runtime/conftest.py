import pytest

from modeling.runtime.batching.scheduler import Scheduler

from ..drafting.conftest import rounds  # noqa: F401


@pytest.fixture
def read(monkeypatch):
    """The number of tokens of each pass of continuous batching."""
    counts, update = [], Scheduler.update

    def spy(scheduler, output):
        counts.extend([sum(output.counts)] if output.counts else [])
        update(scheduler, output)

    monkeypatch.setattr(Scheduler, "update", spy)
    return counts
