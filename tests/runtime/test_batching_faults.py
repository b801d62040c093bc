"""Faults that other engines have had with recurrent states. Each test sets up the case that showed one."""

import pytest
import torch
from transformers import ContinuousBatchingConfig

from modeling.ops.access import PAGE_TOKENS
from modeling.runtime.batching.online import OnlineEngine
from modeling.runtime.batching.scheduler import Scheduler
from modeling.runtime.request import Request

from ..ops.compare import DEVICE
from ..tiny import tiny_model, using
from .test_batching import SCORED, assert_greedy, assert_nothing_held, prompt

pytestmark = pytest.mark.once


class Driver:
    """Turns an engine by hand, so that each event falls between two known passes."""

    def __init__(self, name="nemotron_h", pattern="M*", **settings):
        changes = {"hybrid_override_pattern": pattern} if name == "nemotron_h" else {}
        self.model, config = tiny_model(name, **changes), ContinuousBatchingConfig(return_logprobs=True, **settings)
        self.engine = OnlineEngine(self.model.to(DEVICE), config, None, lambda request: None)
        self.scheduler = self.engine.scheduler

    def add(self, ids, most=2, ends=()):
        self.scheduler.add(request := Request("", ids, most, frozenset(ends), SCORED))
        return request

    def finish(self, *requests):
        """Runs all that is open, and compares these with a forward that has no cache."""
        while self.engine.busy:
            self.engine.step()
        for request in requests:
            assert request.error is None
            assert_greedy(self.model, request.prompt, request.generated, request.logprobs)

    def ask(self, ids, **options):
        self.finish(request := self.add(ids, **options))
        return request


@pytest.fixture(autouse=True)
def small_passes(monkeypatch):
    monkeypatch.setattr("modeling.runtime.batching.online.MAX_CHUNKS", 2)  # the interpreter is slow on padding too
    with torch.no_grad():
        yield


def test_a_padding_row_inherits_nothing_from_the_request_that_had_its_place(passes):
    """Four rows become three in a bucket of four. The one that has left is kept as a snapshot, which must not move."""
    driver = Driver(pattern="M")
    with using("triton"):
        *staying, leaving = (driver.add([5 + row], most) for row, most in enumerate([4, 4, 4, 3]))
        driver.finish(*staying, leaving)
        assert {shape.decodes for shape in passes} == {4}
        driver.ask(leaving.tokens, most=1)
    assert not any(shape.prefills for shape in passes)


def test_a_snapshot_from_a_padded_pass_with_fewer_prompts_than_the_last_equals_a_cold_read(passes, read):
    driver = Driver(pattern="M", max_requests_per_batch=2)
    with using("triton"):
        earlier = [driver.add(prompt(length, length), most=1) for length in (3, 6)]
        driver.finish(*earlier)
        last = driver.ask(prompt(7, 7), most=1)  # on a GPU, a graph reads this one
        driver.finish(driver.add(last.prompt, most=1), driver.add(earlier[1].tokens, most=1))
    assert read == [2 + 5, 2, 6, 1, 2] and len({shape for shape in passes if shape.prefills}) == 1


def test_a_stem_that_only_longer_snapshots_hold_gets_one_of_its_own(read):
    driver, tokens = Driver(), []
    for index in range(3):
        read.clear()
        driver.ask(prompt(40) + [3 + index] + prompt(29, index), most=1)
        tokens.append(sum(read))
    assert tokens == [70, 70, 30]


@pytest.mark.parametrize("length, tokens", [(12, 1), (11, 2), (10, 1), (9, 9)])
def test_a_snapshot_of_the_whole_prompt_or_more_is_not_used(length, tokens, read):
    """The first request leaves snapshots of 9 and 11 tokens. A state cannot give back the prompt's last token."""
    driver = Driver()
    text = driver.ask(prompt(10)).tokens
    read.clear()
    driver.ask(text[:length], most=1)
    assert sum(read) == tokens


def test_a_step_that_ran_ahead_of_an_end_token_leaves_the_snapshot_alone(read):
    driver = Driver(use_async_batching=True)
    end = Driver().ask(prompt(10), most=1).tokens[-1]
    read.clear()
    text = driver.ask(prompt(10), most=9, ends=[end]).tokens
    assert sum(read) == len(text) == 11
    for turn, tokens in ((text + [5, 6], 3), (text[:-1] + [end + 1, 6], 2)):
        read.clear()
        driver.ask(turn, most=1)
        assert sum(read) == tokens


@pytest.mark.parametrize("name", ["plamo2", "phi4flash"])
def test_hits_around_a_page_boundary_where_windows_have_pages_of_another_size(name, read):
    driver, text = Driver(name, block_size=32), prompt(PAGE_TOKENS + 2)
    assert len({table.size for table in driver.scheduler.pool.tables.values()}) == 2
    for length in range(PAGE_TOKENS, PAGE_TOKENS + 3):
        driver.ask(text[:length])
        read.clear()
        driver.finish(*(driver.add(text[: length - 1] + [token], most=3) for token in (1, 2)))
        assert sum(read) == 2 * 3


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_piece_of_one_token_beside_a_step_yields_no_token(backend, read):
    driver = Driver(pattern="M", max_batch_tokens=4, max_requests_per_batch=2, allow_block_sharing=False)
    with using(backend):
        driver.finish(driver.add([5], most=2), driver.add(prompt(5), most=1))
    assert read == [1 + 3, 1 + 1, 1]


def test_a_request_that_finds_no_pages_or_is_cancelled_at_any_point_leaves_no_slot_held():
    for turns in range(5):
        driver = Driver(num_blocks=1, max_batch_tokens=100, use_async_batching=True)
        first, same, other = (driver.add(prompt(150, seed), most=9) for seed in (0, 0, 1))
        for _ in range(turns):
            driver.engine.step()
            assert other in driver.scheduler.waiting
            assert driver.scheduler.pool.used == len(driver.scheduler.running) + len(driver.scheduler.prefixes)
        for request in (other, first):
            driver.engine.end(request, "cancelled")
        driver.finish(same)
        assert_nothing_held(driver.engine)


def test_a_request_that_is_cancelled_as_it_resumes_from_a_snapshot_leaves_nothing_to_the_slots_next_owner():
    driver = Driver(max_requests_per_batch=1)
    driver.ask(prompt(20))
    resumed = driver.add(prompt(20))
    driver.scheduler.admit(lambda _: 0)
    restored = resumed.state
    driver.engine.end(resumed, "cancelled")
    fresh = driver.add([5])
    driver.scheduler.admit(lambda _: 0)
    assert restored.length == 19 and fresh.state.slot == restored.slot
    driver.finish(fresh)
    driver.ask(prompt(20))


def test_without_a_free_slot_there_is_no_snapshot_and_the_requests_go_on():
    driver = Driver(max_requests_per_batch=2)
    engine, budget = driver.engine, driver.engine.budget._replace(slots=2)
    engine.scheduler = scheduler = driver.scheduler = Scheduler(driver.scheduler.pool, budget, sharing=True)
    requests = [driver.add(prompt(40, seed)) for seed in (0, 1, 0)]
    while not requests[0].in_flight:
        engine.step()
        assert scheduler.pool.used == 2 and not len(scheduler.prefixes)
    driver.finish(*requests)
    assert_nothing_held(engine)


def test_a_change_beside_a_running_request_ends_the_snapshots():
    driver = Driver()
    driver.ask(ids := prompt(20))
    driver.add(prompt(4, 1), most=30)
    driver.engine.step()
    driver.model.get_input_embeddings().weight.neg_()
    driver.ask(ids)
