"""Pipeline and expert parallelism, their combinations and the step kernels, on real processes over gloo."""

import functools
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.loading.checkpoints import QUANTISED, load, read
from tests.snippets import ROOT

from ..tuning.helpers import assert_same
from .splits import CASES, MODES, SAVING, WITH_UNUSED, other_heads, processes, write_models

pytestmark = [pytest.mark.once, pytest.mark.slow]


def each(cases):
    cases = list(cases)
    return pytest.mark.parametrize("mode, name, work", cases, ids=[f"{m}-{n}-{w.__name__}" for m, n, w in cases])


def run_module(name, folder):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    environment.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    command = [sys.executable, "-m", name, folder]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_models(folder := tmp_path_factory.mktemp("splits"))
    run_module("tests.parallel.splits", folder)
    return folder


@functools.cache
def ranks(folder, size):
    return [torch.load(folder / f"{size}-{rank}.pt") for rank in range(size)]


@functools.cache
def alone(source, work):
    model = load(source)
    return work(model), {key: tensor.numel() for key, tensor in model.state_dict().items()}, model.num_parameters()


def outcomes(folder, mode, name, work):
    return [results[mode, name, work.__name__] for results in ranks(folder, processes(mode))]


@each(CASES)
def test_every_process_equals_one_alone(mode, name, work, folder):
    expected, _, count = alone(folder / name, work)
    for result, _, own_count in outcomes(folder, mode, name, work):
        assert_same(result, expected, 1e-4)
        assert own_count == count or name in QUANTISED  # another process's weights count as if dequantised


@each(case for case in CASES if case[2] in SAVING)
def test_the_save_is_the_whole_checkpoint(mode, name, work, folder):
    source, saved = load(folder / name), load(folder / mode / name)
    assert read(folder / mode / name).keys() ^ read(folder / name).keys() <= {
        "lm_head.weight"
    }  # FSDP2 writes a tied head out too
    for key, tensor in source.state_dict().items():
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (saved.state_dict()[key], tensor))), key


@each(case for case in CASES if case[2] in SAVING)
def test_a_process_holds_only_its_layers_and_experts(mode, name, work, folder):
    sizes, whole = MODES[mode], alone(folder / name, work)[1]
    held = [outcome[1] for outcome in outcomes(folder, mode, name, work)]
    for key in (key for key in whole if ".layers." in key):
        if "ep_size" in sizes and ".experts." in key:
            shares = [own[key] for own in held if key in own]
            assert shares == ([whole[key]] if re.search(r"experts\.\d", key) else [whole[key] // len(held)] * len(held))
        else:
            assert sum(key in own for own in held) == len(held) // sizes.get("pp_size", 1), key


@pytest.mark.parametrize("name", WITH_UNUSED)
def test_a_distributed_checkpoint_keeps_the_unused_tensors(name, folder):
    torch.testing.assert_close(read(folder / "joined" / name), read(folder / name), atol=0, rtol=0)


def test_the_inner_model_and_a_classifier_run_in_a_pipeline(folder):
    for results in ranks(folder, 2):
        assert_same(results["heads"], other_heads(folder / "kimi_k3"))


@pytest.mark.parametrize(
    "misuse, words",
    [
        ("pp backward", "pp_size cannot be trained"),
        ("pp training", "pp_size cannot be trained"),
        ("pp hidden states", "output_hidden_states"),
        ("pp inputs", "different inputs"),
        ("pp clock", "max_time would stop"),
        ("fsdp batching", "Continuous batching is not supported"),
        ("pp adapters", "cannot take adapters"),
        ("tp quantised", "is quantised already"),
        ("ep quantised", "quantised"),
        ("ep separate", "stack_experts=False"),
        ("ep separate training", "separate cannot be trained"),
        ("ep dense", "ep_size=2 divides experts, and this model has none"),
        ("ep uneven", "ep_size=2 does not divide the 3 experts"),
        ("ep adapters", "cannot take adapters"),
    ],
)
def test_every_process_refuses(misuse, words, folder):
    for results in ranks(folder, 2):
        assert words in results["refusals"][misuse]
