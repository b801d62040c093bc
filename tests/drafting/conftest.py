import pytest

from modeling.ops.backends import say_once
from modeling.runtime.drafting.pace import Pace


@pytest.fixture
def rounds(monkeypatch):
    """For each round, the number of drafts and how many of them each row accepted."""
    seen, record = [], Pace.record
    monkeypatch.setattr(Pace, "record", lambda pace, *result: seen.append(result) or record(pace, *result))
    return seen


@pytest.fixture
def said(caplog):
    """The messages that are given once, as if for the first time."""
    say_once.cache_clear()
    return lambda text: sum(text in record.getMessage() for record in caplog.records)
