"""A Triton above the versions that we know is tried, and dropped only if it fails."""

import importlib.metadata
from unittest import mock

import pytest
import torch

from modeling.ops import backends
from modeling.ops.backends import TRITON, choose, fallback_reason

from ..tiny import close, random_ids, tiny_model, using
from .compare import DEVICE

pytest.importorskip("triton")


@pytest.fixture
def installed(monkeypatch):
    """Pretends that Triton has the given version."""
    real = importlib.metadata.version

    def pretend(version):
        monkeypatch.setattr(importlib.metadata, "version", lambda name: version if name == "triton" else real(name))

    fallback_reason.cache_clear()
    yield pretend
    fallback_reason.cache_clear()


@pytest.mark.slow
def test_a_newer_triton_that_works_is_used_without_a_word(installed, said, monkeypatch):
    from modeling.ops import launch

    installed("4.1.0+git1234")
    monkeypatch.setattr(launch, "_run", launches := mock.Mock(wraps=launch._run))
    state = torch.get_rng_state()
    with using("triton"), torch.inference_mode(), torch.autocast(DEVICE.type):
        assert choose("step", torch.empty(0, device=DEVICE)) == "triton"
    tried = {call.args[0].fn.__module__.split(".")[2] for call in launches.call_args_list}
    assert tried >= {"norm", "activation", "conv", "scan", "ssd", "kda", "routing", "experts", "linear", "sampling"}
    assert not said("triton") and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("fault", "words"), [(RuntimeError("no such op"), "no such op"), (None, "norm kernel's result")]
)
def test_a_newer_triton_that_raises_or_miscomputes_gives_way_to_torch(installed, said, monkeypatch, fault, words):
    from modeling.ops import launch

    def run(kernel, grid, args, options):
        if fault:
            raise fault
        for tensor in filter(torch.is_tensor, args):
            tensor.data.zero_()

    model, ids = tiny_model("nemotron_h").to(DEVICE), random_ids(1, 5).to(DEVICE)
    with using("torch"):
        want = model.generate(ids, max_new_tokens=3)
    installed("3.10.0")
    monkeypatch.setattr(launch, "_run", run)
    with using("triton"):
        close(model.generate(ids, max_new_tokens=3), want)
    assert said("triton 3.10.0 is newer than we know, and failed a trial") >= 1 and words in fallback_reason(TRITON)


@pytest.mark.parametrize(("version", "usable"), [("3.4.0", False), ("3.9.1", True)])
def test_an_older_triton_gets_no_trial(installed, monkeypatch, version, usable):
    installed(version)
    monkeypatch.setattr(backends, "TRITON_TRIALS", [lambda: 1 / 0])
    assert (fallback_reason(TRITON) is None) == usable
