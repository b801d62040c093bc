import pytest
import torch

from benchmarks import batching
from modeling.runtime.batching.online import OnlineEngine

from .tiny import random_ids, tiny_model


@pytest.mark.once
@torch.no_grad()
def test_the_adapters_work_names_none_one_and_eight_and_leaves_the_model_as_it_was(monkeypatch):
    model, ids, named, salt = tiny_model("jamba"), random_ids(1, 5), [], OnlineEngine._salt
    before, keys = model(ids).logits, list(model.state_dict())
    monkeypatch.setattr(batching, "random_prompt", lambda length: [5] * min(length, 3))
    monkeypatch.setattr(batching, "mixed", lambda count: [(3, 2)] * 8)
    monkeypatch.setattr(OnlineEngine, "_salt", lambda engine, r: named.append(r.adapter) or salt(engine, r))
    assert batching.mixed_adapters(model, True) == {}
    named.clear()
    figures = batching.mixed_adapters(model, False)
    assert list(dict.fromkeys(named)) == ["__base__", *(f"adapter{number}" for number in range(8))]
    assert figures["eight_to_one"] * figures["one_to_none"] == pytest.approx(figures["eight"] / figures["none"])
    with batching.with_adapters(model, ["a", "b"]):
        outputs = model.generate_batch([[5]] * 3, max_new_tokens=1, logprobs=0, adapter=["a", "b", None])
    assert len({output.logprobs[0] for output in outputs.values()}) == 3
    assert list(model.state_dict()) == keys and torch.equal(model(ids).logits, before)
    assert all(weight.requires_grad for weight in model.parameters())
