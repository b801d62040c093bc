"""The benchmark's drafts are right at the rates that it states."""

import pytest

from benchmarks import drafting

from ..tiny import TINY, tiny_model
from .helpers import CONSTANT

pytestmark = pytest.mark.once
SIZES = {"vocab_size": 1024, "hidden_size": 256}


@pytest.mark.parametrize("right", [True, False])
def test_lookup(right, rounds):
    drafting.make_count(model := tiny_model("jamba", **SIZES, tie_word_embeddings=True))
    drafting.count(model, 11, right, **drafting.LOOKUP, **CONSTANT)
    assert rounds == ([(4, [4])] * 2 if right else [(4, [0])] * 10)


def test_the_head_in_nvfp4(rounds):
    widths = {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": None}
    model = drafting.lightning({**TINY["nemotron_h-moe"], **SIZES, **widths}, "cpu")
    drafting.count(model, 1 + 43, **drafting.HEAD, **CONSTANT)
    assert 43 / len(rounds) == pytest.approx(drafting.TOKENS_A_ROUND, abs=0.01)
