import pytest

from modeling.runtime.drafting.policy import DraftPolicy


@pytest.fixture
def rounds(monkeypatch):
    """For each round, the number of drafts and how many of them each row accepted."""
    seen, record = [], DraftPolicy.record
    monkeypatch.setattr(DraftPolicy, "record", lambda pace, *result: seen.append(result) or record(pace, *result))
    return seen
