"""Different adapters in one CUDA graph: each request equals itself run alone under its adapter."""

import pytest
import torch
from transformers import ContinuousBatchingConfig

from benchmarks.batching import with_adapters
from benchmarks.models import build
from modeling.runtime import sampler
from modeling.runtime.batching import adapters
from modeling.runtime.resolved import resolve_model

from ..drafting.helpers import LOOKUP
from ..runtime.test_batching import prompt
from ..runtime.test_batching_adapters import assert_each_as_alone, with_mixed_adapters
from ..tiny import tiny_model

pytestmark = pytest.mark.gpu
SMALL = {"return_logprobs": True, "max_memory_percent": 0.05}


def mixed_graphs(model):
    return list(resolve_model(adapters._DECODERS[resolve_model(model.get_decoder())].mixed).graphs.kept)


@pytest.mark.parametrize("name", ["jamba", "nemotron_h-moe"])
@torch.no_grad()
def test_each_request_equals_itself_alone(name):
    model, names = with_mixed_adapters(tiny_model(name)), ["wide", "__base__", None, "other"] * 3
    prompts, config = [prompt(3 + 9 * row) for row in range(12)], ContinuousBatchingConfig(max_batch_tokens=64, **SMALL)
    for options in ({}, LOOKUP):
        outputs = model.generate_batch(prompts, None, config, max_new_tokens=12, adapter=names, **options)
        shapes = [key[0] for key in mixed_graphs(model) if key[0] != "commit"]
        assert any(shape.width if options else shape.prefills for shape in shapes)
        assert_each_as_alone(model, names, prompts, outputs)


@torch.no_grad()
def test_at_a_published_width_each_request_is_nearest_to_its_own_adapter():
    """Each size of pass has tiles of its own. In bfloat16, the error is measured against the adapters' effect."""
    model, names = build("Jamba-Reasoning-3B:2", "cuda"), ["first", "second", "third"]

    def scores(ids):
        logits = model(torch.tensor([ids], device="cuda"), use_cache=False).logits[0, :-1].float()
        return logits.log_softmax(-1).gather(1, torch.tensor(ids[1:], device="cuda")[:, None])[:, 0].cpu()

    with with_adapters(model, names):
        for key, weight in model.named_parameters():
            if ".lora_B." in key:
                weight.mul_(10)
        layers, config = [m for m in model.modules() if hasattr(m, "lora_A")], ContinuousBatchingConfig(**SMALL)
        for length in (30, 300, 900):
            ids, named = prompt(length), [*names, "__base__"]
            outputs = model.generate_batch([ids] * 4, None, config, max_new_tokens=8, prompt_logprobs=0, adapter=named)
            for name, output in zip(named, outputs.values()):
                got, errors = torch.tensor(output.prompt_logprobs[1:] + output.logprobs), {}
                for other in named:
                    for layer in layers:
                        layer.enable_adapters(True)
                        layer.set_adapter([] if other == "__base__" else other)
                    errors[other] = (got - scores(ids + output.generated_tokens)).norm()
                assert 4 * errors.pop(name) < min(errors.values())


@pytest.mark.parametrize("wanted", [None, False])
def test_nothing_is_captured_if_graphs_are_turned_off(wanted):
    model, config = tiny_model("jamba").cuda(), ContinuousBatchingConfig(use_cuda_graph=wanted, **SMALL)
    sampler._GRAPHS.release()
    model.generate_batch([[5, 6]], None, config, max_new_tokens=5)
    assert bool(sampler._GRAPHS.kept) == bool(resolve_model(model.base_model).graphs.kept) == (wanted is None)
