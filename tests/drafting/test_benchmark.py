"""The benchmark's drafts are right at the rates that it states."""

from timeit import timeit

import pytest

from benchmarks import agents, counting, drafting, models, workload
from benchmarks.workload import LIGHTNING_SHAPE

from ..tiny import TINY, tiny_model
from .helpers import CONSTANT

pytestmark = pytest.mark.once
SIZES = {"vocab_size": 1024, "hidden_size": 256}


@pytest.mark.parametrize("right", [True, False])
def test_lookup(right, rounds):
    counting.make_count(model := tiny_model("jamba", **SIZES, tie_word_embeddings=True))
    counting.count(model, 11, right, **drafting.LOOKUP, **CONSTANT)
    assert rounds == ([(4, [4])] * 2 if right else [(4, [0])] * 10)


def test_the_head_in_nvfp4(rounds):
    widths = {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": None}
    model = counting.lightning({**TINY["nemotron_h-moe"], **SIZES, **widths}, "cpu")
    counting.count(model, 1 + 43, **drafting.HEAD, **CONSTANT)
    assert 43 / len(rounds) == pytest.approx(counting.TOKENS_A_ROUND, abs=0.01)


@pytest.mark.slow
def test_the_agents_rows(monkeypatch):
    """The call at batch 1 is a little longer than a period of the failures."""
    widths = {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": None}
    monkeypatch.setitem(models.SHAPES, LIGHTNING_SHAPE, {**TINY["nemotron_h-moe"], **SIZES, **widths})
    for name, size in {"USERS": 4, "CACHED": 80, "NEW": 20, "OUT": 12}.items():
        monkeypatch.setattr(agents, name, size)
    small = {"num_hidden_layers": 1, "intermediate_size": 32, "num_attention_heads": 2, "markov_rank": 128}
    monkeypatch.setattr(workload, "DSPARK", {**workload.DSPARK, **small})
    monkeypatch.setattr(agents, "seconds", lambda call, _: timeit(call, number=1))
    model = agents.build(LIGHTNING_SHAPE, "cpu")
    assert not any(measure(model, True) for measure in agents.WORK.values())
    rows = {name: measure(model, False) for name, measure in agents.WORK.items() if name.startswith("agents")}
    seven = {"num_assistant_tokens": 7, **CONSTANT}
    assert agents.WORK["batch_1_dspark"](model, False, **seven)["tokens_a_round"] == pytest.approx(3.69, abs=0.1)
    assert all(row["cached_a_turn"] > 80 + 10 for row in rows.values())
    assert rows["agents_never_right"].get("tokens_a_round", 1) == 1 and "rounds" not in rows["agents"]
    for name in ("agents_dspark_narrow", "agents_head"):
        assert agents.WORK[name](model, False, **seven)["tokens_a_round"] > 2
