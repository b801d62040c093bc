"""The number of drafts, for the sizes of Nemotron-H-4B on a GPU."""

import random

import pytest

from modeling.runtime.drafting import policy

pytestmark = pytest.mark.once
TARGET = policy.Cost(dense=8 * 10**9, experts=0, share=1.0, states=9 * 10**7, layers=52)


def choices(rates, rows=1, drafter=None):
    """The drafts of one pass after another, where each draft of pass i is right with the probability rates[i]."""
    chooser, rng, counts = policy.DraftPolicy(15, False, TARGET, drafter, policy._GRAPHS), random.Random(0), []
    for rate in rates:
        counts.append(count := chooser.drafts(rows))
        if count:
            chooser.record(count, [next((n for n in range(count) if rng.random() > rate), count) for _ in range(rows)])
    return counts


def test_useless_drafts_are_seldom_tried_until_they_become_right():
    counts = choices([0.0] * 512 + [1.0] * 64)
    assert sum(map(bool, counts[:512])) < 30 and counts[-1] == 15


def test_load_and_a_costly_drafter_mean_fewer_drafts():
    alone, loaded, full = (sum(choices([0.7] * 50, rows)) for rows in (1, 32, 512))
    assert alone > loaded > full
    assert alone > sum(choices([0.7] * 50, drafter=TARGET._replace(dense=10**9, layers=2))) > 0
    assert not any(choices([1.0] * 50, drafter=TARGET))
