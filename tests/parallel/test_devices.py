"""A model that a device_map spreads over two pretend devices: no operation and no kernel may mix them."""

import threading

import pytest
import torch
from accelerate import dispatch_model
from transformers import ContinuousBatchingConfig

from modeling.compat.dispatch import place_of
from modeling.ops.norm.entry import norm
from modeling.runtime.batching import manager
from modeling.runtime.batching.online import OnlineEngine
from modeling.runtime.request import Request, SamplingParams
from modeling.runtime.resolved import resolve_model
from modeling.state.pool import StatePool

from ..drafting.helpers import CONSTANT, LOOKUP, with_head
from ..loading.checkpoints import load, mapped
from ..tiny import TINY, random_ids, tiny_model, using
from .pretend import DEVICES, FIRST, SECOND, Mixed, two_devices

pytestmark = [pytest.mark.once, pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")]


def spread(model):
    """The embedding and the first layer lie on one device, and the rest on the other."""
    places = [str(FIRST)] + [str(SECOND)] * (len(model.base_model.blocks) - 1)
    device_map = {"mtp" if path.startswith("mtp.") else path: place for path, place in mapped(model, places).items()}
    return dispatch_model(model, device_map, main_device=str(FIRST), skip_keys=["cache", "past_key_values"])


def texts(model, *ways):
    ids = random_ids(1, 3).repeat(1, 2).to(model.device)
    return [model.generate(ids, max_new_tokens=3, do_sample=False, **way).tolist() for way in ways]


@torch.no_grad()
def batch(model):
    """The engine runs on this thread, since a mode is one thread's. The second request forks the first's prompt."""
    engine = OnlineEngine(model, ContinuousBatchingConfig(max_requests_per_batch=2), 2, lambda _: None)
    params = SamplingParams(temperature=1.0, repetition_penalty=1.2, logprobs=1)
    requests = [Request(str(seed), [5, 6, 7], 2, params=params, seed=seed) for seed in range(2)]
    for request in requests:
        engine.scheduler.add(request)
    while engine.busy:
        engine.step()
    assert requests[1].cached_tokens == 2
    return [request.generated for request in requests]


@pytest.mark.parametrize("name", TINY)
def test_torchs_operations_keep_the_devices_apart(name):
    def outputs(model):
        ids = random_ids(2, 6).to(model.device)
        loss = model(ids, labels=ids, position_ids=torch.arange(6, device=model.device)[None] % 4).loss
        return texts(model, {}, {"num_beams": 2}, LOOKUP), batch(model), round(loss.item(), 4)

    with using("torch"):
        want = outputs(tiny_model(name))
        with two_devices():
            assert outputs(spread(tiny_model(name))) == want


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi4flash", "jamba", "nemotron_h-moe", "kimi_linear", "plamo2"])
def test_the_kernels_keep_the_devices_apart(name, monkeypatch):
    monkeypatch.setattr("modeling.runtime.batching.online.MAX_CHUNKS", 1)  # the interpreter is slow on padding too
    ways = [{**LOOKUP, "prompt_lookup_num_tokens": 1}]
    model = tiny_model(name, **({"num_hidden_layers": 4} if name == "phi4flash" else {}))
    want = texts(model, *ways), batch(model)
    with using("triton"), two_devices() as mode:
        spread(model)
        assert (texts(model, *ways), batch(model)) == want
        assert mode.launches == set(DEVICES) and resolve_model(model.base_model).fallback_reason is None


@pytest.mark.slow
@pytest.mark.parametrize("coefficient", [0.0, 0.5])
def test_a_drafting_head_keeps_its_kernels_on_the_second_device(coefficient, tmp_path, monkeypatch):
    """Without the loss it is loaded late, and goes where the most memory is free. With it, the map places it."""
    with_head(hybrid_override_pattern="M-").save_pretrained(tmp_path)
    model, way = load(tmp_path, mtp_loss_coef=coefficient), {"use_mtp": True, "num_assistant_tokens": 2, **CONSTANT}
    want = texts(model, {})
    monkeypatch.setattr("modeling.core.mtp.free_bytes", DEVICES.index)
    with using("triton"), two_devices():
        assert texts(spread(model), way) == want
        head = model.drafting_head()
        assert {weight.device for weight in head.parameters()} == {SECOND}
        assert resolve_model(head).fallback_reason is None
        assert not any(place_of(part) for layer in head.layers for part in list(layer.modules())[1:])


def test_the_pretend_devices_notice_a_mix(monkeypatch):
    addresses = StatePool.addresses
    monkeypatch.setattr(StatePool, "addresses", lambda pool, dtype, device, homes: addresses(pool, dtype, device, {}))
    with using("triton"), two_devices():
        x, weight = torch.ones(1, 16, device=FIRST), torch.ones(16).to(SECOND)
        assert (x.to(weight) * weight).device == SECOND
        with pytest.raises(Mixed, match="mul has tensors on both"):
            (x + 1)[0] * weight
        with pytest.raises(Mixed, match="has arguments on"):
            norm(x, weight, eps=1e-5)
        with pytest.raises(Exception, match="reaches memory of the other device"):
            texts(spread(tiny_model("nemotron_h", hybrid_override_pattern="-M")), {})


def test_the_batching_thread_makes_the_models_device_its_own(monkeypatch):
    entered, on_device = [], manager.on_device
    monkeypatch.setattr(
        manager, "on_device", lambda own: entered.append((threading.current_thread().name, own)) or on_device(own)
    )
    (model := tiny_model("jamba")).generate_batch([[5]], max_new_tokens=1)
    assert ("hybridlm-batching", model.device) in entered
