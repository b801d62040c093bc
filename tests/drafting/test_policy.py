"""The number of drafts, for the sizes of Nemotron-H-4B and of Lightning with DSpark on a GPU."""

import random
from collections import Counter

import pytest
from transformers import ContinuousBatchingConfig, GenerationConfig

from modeling.core.drafting import batching_method
from modeling.runtime.drafting.costs import GRAPHS, BlockCost, Cost, Load, Timings
from modeling.runtime.drafting.policy import DraftPolicy

from ..tiny import random_ids, tiny_model

pytestmark = pytest.mark.once
TARGET = Cost(dense=8 * 10**9, experts=0, share=1.0, states=9 * 10**7, layers=52)
LIGHTNING = Cost(dense=165 * 10**7, experts=165 * 10**8, share=6 / 128, states=5 * 10**7, layers=52, entries=6144)
DSPARK = BlockCost(Cost(dense=63 * 10**7, experts=0, share=1.0, states=0, layers=12), 4 * 10**7)
AGENTS = Load(20, 20 * 60000)


def choices(rates, load=Load(1), drafter=None, target=TARGET, seconds=None):  # noqa: B008
    """The drafts of one pass after another, where draft d of pass i is right with the probability rates[i](d).

    seconds: from a pass's number and its drafts to the time that it takes, if the policy has a clock.
    """
    policy, rng, counts, now = (
        DraftPolicy(15, False, target, drafter, GRAPHS, seconds and Timings()),
        random.Random(0),
        [],
        0,
    )
    for number, rate in enumerate(rates):
        counts.append(count := policy.drafts(load))
        right = rate if callable(rate) else lambda _, rate=rate: rate
        if count:
            runs = [next((d for d in range(count) if rng.random() > right(d)), count) for _ in range(load.rows)]
            policy.record(count, runs)
        if seconds:
            policy.time(load, count, now := now + seconds(number, count))
    return counts


def usual(counts):
    return Counter(counts).most_common(1)[0][0]


def test_useless_drafts_are_seldom_tried_until_they_become_right():
    counts = choices([0.0] * 512 + [1.0] * 64)
    assert sum(map(bool, counts[:512])) < 30 and counts[-1] == 15


@pytest.mark.parametrize("load", [Load(1), AGENTS], ids=["alone", "agents"])
def test_a_drafter_that_is_never_right_adds_little(load):
    """Here a round takes a step more than a plain one, and a quarter of a step for each draft."""

    def steps(_, count):
        return 2 + count / 4 if count else 1

    counts = choices([0.0] * 800, load, DSPARK, LIGHTNING, steps)
    assert sum(steps(0, count) for count in counts) < 1.07 * 800


def test_load_and_a_costly_drafter_mean_fewer_drafts():
    alone, loaded, full = (sum(choices([0.7] * 50, Load(rows))) for rows in (1, 32, 512))
    assert alone > loaded > full
    assert alone > sum(choices([0.7] * 50, drafter=TARGET._replace(dense=10**9, layers=2))) > 0
    assert not any(choices([1.0] * 50, drafter=TARGET))


def test_a_long_context_means_more_drafts():
    target = TARGET._replace(entries=16384)
    short, long = (sum(choices([0.6] * 50, Load(64, 64 * n), target=target)) for n in (100, 200000))
    assert short < long


def test_drafts_that_fail_from_some_depth_on_are_not_made():
    assert usual(choices([lambda depth: float(depth < 3)] * 200, Load(4))) == 3


def test_drafts_go_beside_long_prefills_only():
    long, short = (choices([0.75] * 20, AGENTS._replace(prefill=n), DSPARK, LIGHTNING) for n in (2048, 16))
    assert min(long) >= 3 and not any(short)


@pytest.mark.parametrize("each, best", [(0.02, 7), (0.3, 3), (2.0, 0)])
def test_the_number_follows_the_measured_costs(each, best):
    """By the estimates, seven drafts are best. The first passes with a new number capture graphs, which takes long."""
    seen = Counter()

    def seconds(_, count):
        seen[count] += 1
        return 1 + each * count + 50 * (seen[count] <= 2)

    assert usual(choices([0.75] * 100, AGENTS, DSPARK, LIGHTNING)) == 7
    assert usual(choices([0.75] * 300, AGENTS, DSPARK, LIGHTNING, seconds)[100:]) == best


def test_a_cost_that_was_measured_at_a_bad_time_is_measured_again():
    counts = choices([0.75] * 4500, AGENTS, DSPARK, LIGHTNING, lambda at, count: 9 if count and at < 200 else 1)
    assert counts[-1] >= 7 and usual(counts[50:200]) == 0


@pytest.mark.parametrize("end", [60, 2000])
def test_the_shorter_a_bad_time_was_the_sooner_its_costs_are_replaced(end):
    def seconds(at, count):
        return 9 if count and at < end else 1

    counts = choices([0.75] * (2 * end + 400), AGENTS, DSPARK, LIGHTNING, seconds)
    assert usual(counts[40:end]) == 0 and usual(counts[-200:]) >= 7


def test_measuring_costs_again_takes_ever_fewer_passes():
    counts = choices([0.75] * 4400, AGENTS, DSPARK, LIGHTNING, lambda _, count: 1 + 0.02 * count)
    assert 0 < counts[2200:].count(0) < counts[:2200].count(0) < 40


def test_only_an_unseeded_manager_in_one_process_looks_at_the_clock(spy, monkeypatch):
    model, ids, timed = tiny_model("nemotron_h"), random_ids(1, 5), spy((Timings, "note"))
    settings = GenerationConfig(prompt_lookup_num_tokens=3, max_new_tokens=4)
    model.generate(ids, settings)
    model.generate_batch(ids.tolist(), settings)
    assert not timed
    for seed in (1, None):
        config = ContinuousBatchingConfig(seed=seed)
        with model.continuous_batching_context_manager(settings, continuous_batching_config=config) as manager:
            manager.get_result(manager.add_request(ids[0].tolist()))
        assert bool(timed) == (seed is None)
    timed.clear()
    method = batching_method(model, settings, None)
    monkeypatch.setattr(model.get_decoder(), "peers", object())
    method.policy(model, timed=True).time(Load(1), 0, 1.0)
    assert not timed
