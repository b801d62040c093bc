"""What is refused before any process waits for another, and where a model is cut."""

import os

import pytest
import transformers
from transformers import ContinuousBatchingConfig
from transformers.distributed import DistributedConfig

from modeling.parallel.modes import check_settings
from modeling.parallel.pipeline import plan_stages
from modeling.parallel.tensor import plan_division
from tests.loading.checkpoints import load
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny_model("jamba").save_pretrained(folder := tmp_path_factory.mktemp("modes"))
    return folder


def test_a_mode_that_we_lack_is_refused(source):
    options = {"tp_size": 2, "enable_sequence_parallel": True}
    for settings in (DistributedConfig(**options), options):
        with pytest.raises(ValueError, match="enable_sequence_parallel.* is not supported"):
            load(source, distributed_config=settings)


@pytest.mark.parametrize(
    "version, options, words",
    [
        ("5.17.0", {"tp_size": 2, "ep_size": 2}, r"ep_size=2\) needs transformers 5.25 or later, and this is 5.17.0"),
        ("5.17.0", {"tp_size": 2, "pp_size": 2}, r"tp_size=2, pp_size=2\) needs transformers 5.18"),
        ("5.27.1", {"tp_size": 2, "pp_size": 2, "ep_size": 2}, "cannot be combined with ep_size"),
        ("5.27.1", {"ep_plan": {"lm_head": "grouped_gemm"}}, "ep_plan.* is not supported"),
        ("5.27.1", {"pp_size": 2}, "Leave device_map out"),
    ],
)
def test_settings_are_refused_by_name(version, options, words, source, monkeypatch):
    monkeypatch.setattr(transformers, "__version__", version)
    with pytest.raises(ValueError, match=words):
        load(source, distributed_config=options, device_map="cpu")


def test_a_batching_config_does_not_stop_nccl_from_mixing_graphs_and_other_collectives(monkeypatch):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "2"})
    ContinuousBatchingConfig()
    assert os.environ["NCCL_GRAPH_MIXING_SUPPORT"] == "0"
    check_settings({"tp_size": 2}, None)
    ContinuousBatchingConfig()
    assert os.environ["NCCL_GRAPH_MIXING_SUPPORT"] == "1"


def test_stages_are_even_in_bytes_and_not_in_layers():
    model = tiny_model("nemotron_h", hybrid_override_pattern="-***", intermediate_size=512)
    assert plan_stages(model, 2) == [range(1), range(1, 4)]


def test_layers_that_share_keys_stay_in_one_stage():
    model = tiny_model("phi4flash")
    assert plan_stages(model, 6)[-1] == range(5, 8)
    with pytest.raises(ValueError, match="pp_size=7 is too large.* at most 6 stages, as those that share keys"):
        plan_stages(model, 7)


def test_heads_that_do_not_divide_stay_whole_and_a_size_that_divides_nothing_is_refused(said):
    model = tiny_model("plamo2")
    divided, first = plan_division(model, 2), model.base_model.blocks[0]
    assert first.mlp in divided and first.mixer not in divided
    assert said("out_proj has 3), so those blocks stay whole") == 1
    with pytest.raises(ValueError, match="tp_size=5 does not divide .*down_proj has 48.* no part of this model"):
        plan_division(model, 5)
