"""Drafts through the spans of a device_map."""

import pytest

from ..ops.compare import DEVICE
from ..runtime.test_graphs import log  # noqa: F401
from ..runtime.test_spans import A, B, spread
from ..tiny import random_ids, tiny_model, using
from .helpers import CONSTANT

pytestmark = [pytest.mark.once, pytest.mark.slow]


def test_each_resident_span_verifies_under_a_graph(log, rounds, tmp_path):  # noqa: F811
    whole, model = (tiny_model("nemotron_h", hybrid_override_pattern="M*M").to(DEVICE) for _ in range(2))
    ids, options = random_ids(1, 4).repeat(1, 2).to(DEVICE), {"max_new_tokens": 5, "do_sample": False}
    with using("triton"):
        text = spread(model, [A, B, "disk"], tmp_path).generate(ids, prompt_lookup_num_tokens=2, **CONSTANT, **options)
    with using("torch"):
        assert text.tolist() == whole.generate(ids, **options).tolist()
    assert len(rounds) > 1 and log[:4] == ["capture", "replay"] * 2
