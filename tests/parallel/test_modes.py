"""Distributed modes that we do not implement."""

import pytest
from transformers.distributed import DistributedConfig

from tests.loading.checkpoints import load
from tests.tiny import tiny_model


@pytest.mark.parametrize(
    "options, named",
    [
        ({"pp_size": 2}, "pp_size=2"),
        ({"tp_size": 2, "pp_size": 2}, "pp_size=2"),
        ({"tp_size": 2, "enable_expert_parallel": True}, "enable_expert_parallel"),
        ({"tp_size": 2, "enable_sequence_parallel": True}, "enable_sequence_parallel"),
    ],
)
@pytest.mark.filterwarnings("ignore:`enable_expert_parallel`")
def test_they_are_refused_before_any_process_group_starts(options, named, tmp_path):
    tiny_model("jamba").save_pretrained(tmp_path)
    for settings in (DistributedConfig(**options), options):
        with pytest.raises(ValueError, match=f"{named}.* is not supported"):
            load(tmp_path, distributed_config=settings)
