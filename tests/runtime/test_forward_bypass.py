"""generate() goes around the model's forward only where nobody could tell."""

import pytest
import torch

from modeling.runtime.runner import ModelRunner

from ..ops.compare import DEVICE
from ..tiny import random_ids, tiny_model, using

pytestmark = pytest.mark.once


@pytest.fixture
def stepped(monkeypatch):
    """The rows of each step that the runner made from token ids."""
    rows, execute = [], ModelRunner.execute

    def spy(runner, batch, inputs, *others):
        rows.extend([len(inputs)] if inputs.ndim == 1 else [])
        return execute(runner, batch, inputs, *others)

    monkeypatch.setattr(ModelRunner, "execute", spy)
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
    model.register_forward_hook(lambda module, inputs, output: negated(output))


@pytest.mark.parametrize("change", [subclass, wrap, hook])
def test_the_callers_forward_sees_every_step(change, stepped):
    plain = on_both_back_ends(lambda model: None)
    assert stepped == [1] * 6
    assert on_both_back_ends(change) != plain and stepped == [1] * 6


def test_a_hook_on_the_head_sees_every_step_as_rows():
    shapes = []

    def prepare(model):
        model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape) or -logits)

    assert on_both_back_ends(prepare) != on_both_back_ends(lambda model: None) and shapes == [(1, 1, 96)] * 8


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


def test_beams_go_around_the_forward(stepped):
    on_both_back_ends(lambda model: None, num_beams=2)
    assert stepped == [2] * 6
