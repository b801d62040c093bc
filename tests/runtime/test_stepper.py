"""generate() goes around the model's forward only where nobody could tell."""

import pytest
import torch

from modeling.runtime.stepper import Stepper

from ..ops.compare import DEVICE
from ..tiny import random_ids, tiny_model, using

pytestmark = pytest.mark.once


@pytest.fixture
def stepped(monkeypatch):
    """The rows of each step that a stepper made."""
    rows, call = [], Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", lambda *a, **k: rows.append(len(a[2])) or call(*a, **k))
    return rows


def on_both_back_ends(prepare, **options):
    texts = []
    for backend in ("torch", "triton"):
        model = tiny_model("nemotron_h", hybrid_override_pattern="M-").to(DEVICE)
        with using(backend):
            more = prepare(model) or {}
            texts.append(model.generate(random_ids(1, 3).to(DEVICE), max_new_tokens=4, **options, **more).tolist())
    assert texts[0] == texts[1]
    return texts[0]


def negated(output):
    output.logits = -output.logits
    return output


def subclass(model):
    base = type(model)
    model.__class__ = type(base.__name__, (base,), {"forward": lambda self, **k: negated(base.forward(self, **k))})


def wrap(model):
    forward = model.forward
    model.forward = lambda **k: negated(forward(**k))


def hook(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)


@pytest.mark.parametrize("change", [subclass, wrap, hook])
def test_the_callers_forward_sees_every_step(change, stepped):
    plain = on_both_back_ends(lambda model: None)
    assert stepped == [1] * 3
    assert on_both_back_ends(change) != plain and stepped == [1] * 3


@pytest.mark.parametrize("part", ["lm_head", "backbone.layers.1.mixer.down_proj"])
def test_a_processor_may_change_the_model_between_steps(part):
    def prepare(model):
        def processor(ids, scores):
            if ids.shape[1] == 5:  # by now a GPU has captured the step
                linear = model.get_submodule(part)
                linear.weight = torch.nn.Parameter(-30 * linear.weight)
            return scores

        return {"logits_processor": [processor]}

    assert on_both_back_ends(prepare) != on_both_back_ends(lambda model: None)


def test_beams_go_through_the_stepper(stepped):
    on_both_back_ends(lambda model: None, num_beams=2)
    assert stepped == [2] * 3
