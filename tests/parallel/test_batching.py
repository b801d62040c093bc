"""Continuous batching under tensor, pipeline and expert parallelism, on real processes over gloo."""

import functools

import pytest
import torch

from tests.loading.checkpoints import load

from .batching import CASES, FAILURES, SILENCE, traffic, write_models
from .splits import processes
from .test_splits import each, ranks, run_module

pytestmark = [pytest.mark.once, pytest.mark.slow]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_models(folder := tmp_path_factory.mktemp("batching"))
    run_module("tests.parallel.batching", folder)
    return folder


@functools.cache
def alone(source, work):
    return work(load(source))


def assert_equal(got, want):
    if isinstance(want, dict):
        assert list(got) == list(want)
        got, want = list(got.values()), list(want.values())
    if isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_equal(*pair)
    else:
        assert got == (pytest.approx(want, abs=3e-4) if isinstance(want, float) else want)


@each(CASES)
def test_the_outputs_are_those_of_one_process(mode, name, work, folder):
    """A manager's outputs go to the first process, and those of generate_batch to all."""
    for rank, results in enumerate(ranks(folder, processes(mode))):
        want = {} if rank and work is traffic else alone(folder / name, work)
        assert_equal(results[mode, name, work.__name__], want)


@pytest.mark.parametrize(
    "misuse, words, where",
    [
        ("prompts", "have different prompts", (0, 1)),
        ("keyword", "`top_p` is 2", (0, 1)),
        ("config", "different settings for batching", (0, 1)),
        ("calls", "at different calls: start(), warmup()", (0, 1)),
        ("memory", "do not hold one sequence", (0, 1)),
        ("assistant", "cannot be divided", (0, 1)),
        *((misuse, "Stop the manager first", (0, 1)) for misuse in ("forward", "generate", "second manager")),
        ("pause", "pause() is not supported", (0, 1)),
        ("guidance", "guidance_scale", (0,)),
        ("adapter", "cannot name an adapter", (0,)),
        ("follower", "only the first process takes requests", (1,)),
        ("left", "stopped before this request had finished", (0,)),
    ],
)
def test_a_misuse_is_refused(misuse, words, where, folder):
    for rank in where:
        assert words in ranks(folder, 2)[rank]["refusals"][misuse]


def test_the_processes_take_the_smallest_budget_and_serve_after_a_misuse(folder):
    first, second = (results["refusals"] for results in ranks(folder, 2))
    want = load(folder / "jamba").generate_batch([[5, 6]], max_new_tokens=4)["req_0"].generated_tokens
    assert first["afterwards"] == second["afterwards"] == want
    assert first["budget"] == second["budget"] and first["budget"][0] < 256


@pytest.mark.parametrize("fault, victim", FAILURES)
def test_when_one_process_fails_all_raise_in_time(fault, victim, folder):
    words = {"raises": "out of memory", "changes": "a weight is no longer the same", "silent": "has been silent"}
    for rank in (0, 1) if fault in ("raises", "changes") else (1 - victim,):
        error, seconds = torch.load(folder / f"{fault}-{victim}-{rank}.pt")
        assert words.get(fault, "") in error and seconds < SILENCE + 20  # the groups' own limit is 120 s


def test_all_processes_precompile_once_for_each_model(folder):
    assert [results["precompilations"] for results in ranks(folder, 2)] == [2, 2]


def test_a_groups_shutdown_first_releases_the_graphs_that_hold_collectives(folder):
    assert ranks(folder, 2)[0]["graphs after the shutdown"] == [0, 1]
