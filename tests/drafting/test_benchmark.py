"""The benchmark's drafts are right at the rates that it states."""

import json
import sys
from timeit import timeit

import pytest
import torch

from benchmarks import agents, drafting, models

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


@pytest.mark.slow
def test_the_agents_rows_go_on_after_one_that_fails(monkeypatch, capsys, tmp_path):
    """The call at batch 1 is a little longer than a period of the failures."""
    widths = {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": None}
    monkeypatch.setitem(models.SHAPES, agents.SHAPE, {**TINY["nemotron_h-moe"], **SIZES, **widths})
    for name, size in {"USERS": 4, "CACHED": 80, "NEW": 20, "OUT": 12}.items():
        monkeypatch.setattr(agents, name, size)
    small = {"num_hidden_layers": 1, "intermediate_size": 32, "num_attention_heads": 2, "markov_rank": 128}
    monkeypatch.setattr(agents, "DSPARK", {**agents.DSPARK, **small})
    monkeypatch.setattr(agents, "seconds", lambda call, _: timeit(call, number=1))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "CPU")
    monkeypatch.setitem(agents.MORE_ROWS, "broken", lambda *_: 1 / 0)
    names = ["broken", "batch_1_dspark_7", *list(agents.ROWS)[1:], "agents_dspark_narrow_7", "agents_head_3"]
    monkeypatch.setattr(sys, "argv", ["agents", *names, "--out", str(tmp_path / "rows"), "--commit", "0"])
    agents.main("cpu")
    rows = {row["work"]: row for row in map(json.loads, (tmp_path / "rows").read_text().splitlines())}
    assert list(rows) == names and len(capsys.readouterr().out.splitlines()) == len(names)
    assert [name for name, row in rows.items() if "error" in row] == ["broken"]
    assert rows["batch_1_dspark_7"]["tokens_a_round"] == pytest.approx(3.69, abs=0.1)
    assert all(rows[name]["cached_a_turn"] > 80 + 10 for name in names[2:])
    assert rows["agents_never_right"].get("tokens_a_round", 1) == 1 and "rounds" not in rows["agents"]
    assert min(rows[name]["tokens_a_round"] for name in names[-2:]) > 2
