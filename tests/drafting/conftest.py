import pytest

from modeling.runtime.drafting.pace import Pace


@pytest.fixture
def rounds(monkeypatch):
    """For each round, the number of drafts and how many of them each row accepted."""
    seen, record = [], Pace.record
    monkeypatch.setattr(Pace, "record", lambda pace, *result: seen.append(result) or record(pace, *result))
    return seen
