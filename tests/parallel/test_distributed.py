"""Two real processes over gloo against one."""

import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.loading.checkpoints import load
from tests.snippets import ROOT
from tests.tiny import tiny_config, tiny_model

from ..tuning.helpers import assert_same, batch, gradients
from .worker import PADDED, RATE, SHARDED, SPLIT, balancing, generated, own_loop, through_trainer, with_adapters

pytestmark = [pytest.mark.once, pytest.mark.slow]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    for case, (name, changes) in SPLIT.items():
        tiny_model(name, **changes).save_pretrained(folder / case)
    shared = {**os.environ, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    shared.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    command, workers = [sys.executable, "-m", "tests.parallel.worker", folder], []
    with (folder / "log").open("w") as log:
        try:
            for rank in "01":
                environment = {**shared, "RANK": rank, "LOCAL_RANK": rank}
                workers.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log))
            codes = [worker.wait(600) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
    assert codes == [0, 0], (folder / "log").read_text()[-6000:]
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", SPLIT)
def test_tensor_parallel_equals_one_process(case, folder, ranks):
    expected, all_sizes, all_bytes = own_loop(folder / case, None)
    for results in ranks:
        result, sizes, cache_bytes = results["split", case]
        assert_same(result, expected, 1e-4)  # some gradients reach 4
        halved = {key for key, size in sizes.items() if 2 * size == all_sizes[key]}
        outputs = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "fc2.weight", "experts.down_proj")
        undivided = {key for key in sizes if key.endswith(outputs) and "routed_expert" not in key} - halved
        assert len(undivided) == (2 if case == "three mamba heads" else 0)
        assert cache_bytes < all_bytes
    stepped = {key: w - RATE * expected["first"][1][key] for key, w in load(folder / case).named_parameters()}
    assert_same(dict(load(folder / "split" / case).named_parameters()), stepped, 1e-6)


@pytest.mark.parametrize("name", SHARDED)
def test_fsdp2_equals_one_process_and_resumes(name, folder, ranks, tmp_path):
    run, expected = through_trainer(load(folder / name, **balancing(name)), tmp_path)
    expected["tokens"] = generated(run.model).sequences
    for results in ranks:
        result, unbroken, resumed, continued = results["sharded", name]
        assert_same(result, expected)
        assert_same(resumed, unbroken, 0)
        assert_same(*continued, 0.15)  # bfloat16
    assert_same(load(folder / "sharded" / name / "whole").state_dict(), expected["weights"])


def test_adapters_under_fsdp2_and_its_own_checkpointing(folder, ranks, tmp_path):
    assert_same(ranks[0]["adapters"], through_trainer(with_adapters(folder / "jamba"), tmp_path)[1])


@pytest.mark.parametrize("name", SHARDED)
def test_transformers_own_fsdp2_equals_one_process(name, folder, ranks):
    model = load(folder / name).train()
    assert_same(ranks[0]["fsdp_size", name], gradients(model, model(**batch()).loss))


@pytest.mark.parametrize("name", SHARDED)
def test_a_model_initialises_after_sharding(name, ranks):
    got = ranks[0]["initialised", name]
    first, second = (AutoModelForCausalLM.from_config(tiny_config(name, **PADDED)).state_dict() for _ in "ab")
    for key, weight in got.items():
        certain = first[key] == second[key]  # the decay rates, norms and the padding row
        assert weight.isfinite().all() and torch.equal(weight[certain], first[key][certain]), key
        assert weight[~certain].all(), key
        if key.endswith(("dt_bias", "dt_proj.bias")):
            assert torch.nn.functional.softplus(weight).min() > 0.00099 and weight.max() < -2.2, key
