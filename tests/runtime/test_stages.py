"""A model under a device_map, by the in-place kernels. To accelerate, two spellings of a device are two devices."""

import pytest
import torch
from accelerate import dispatch_model
from transformers import ContinuousBatchingConfig, GenerationConfig

from modeling.ops.access import ENTRIES, PAGE_TABLE, STATE
from modeling.ops.linear.resolve import resolve_dense
from modeling.runtime.batching import budget
from modeling.runtime.resolved import resolve_model
from modeling.runtime.stages import PipelineStage, placement_fallback_reason
from modeling.state.pool import StatePool
from modeling.state.specs import KeyValueSpec, RecurrentSpec

from ..loading.checkpoints import QUANTISED, load, mapped
from ..ops.compare import DEVICE
from ..tiny import random_ids, tiny_model, using

A, B = ("cpu", torch.device("cpu")) if DEVICE.type == "cpu" else (0, "cuda:0")
# Phi's cuts hand on its memory, then its keys and values too, and K3's the finished blocks.
PLACES = {
    "phi4flash": ([A] * 5 + [B, "disk", A], [range(5), range(5, 6), range(6, 7), range(7, 9)]),
    "kimi_k3": (["disk", A, B], [range(1), range(1, 2), range(2, 4)]),
    "jamba": ([A, B, "disk"], [range(1), range(1, 2), range(2, 4)]),
    "plamo2": (["disk", "disk", B, A], [range(2), range(2, 3), range(3, 5)]),
    "nemotron_h": ([A, A, B, "disk", B], [range(2), range(2, 3), range(3, 4), range(4, 6)]),
}
DETAILED = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def spread(model, places, folder=None):
    return dispatch_model(model, mapped(model, places), main_device=A, offload_dir=folder, skip_keys=["cache"])


def decoded(model, backend):
    with using(backend):
        text = model.generate(random_ids(1, 5).to(DEVICE), **DETAILED)
    return text.sequences, text.logits


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("name", PLACES)
def test_each_resident_span_is_a_graph_and_the_tokens_are_the_whole_models(name, log, passes, tmp_path):
    (places, layers), want = PLACES[name], decoded(tiny_model(name).to(DEVICE), "torch")
    model = spread(tiny_model(name), places, tmp_path)
    torch.testing.assert_close(decoded(model, "triton"), want, atol=3e-4, rtol=0)
    with using("triton"):
        spans = resolve_model(model.base_model).stages
    assert [span.layers for span in spans] == layers and [shape.tokens for shape in passes] == [16, 1, 1]
    assert log == ["capture", "replay"] * sum(places[span.layers.start] != "disk" for span in spans)
    assert all(
        weight.is_meta
        for layer, place in zip(model.base_model.blocks, places)
        if place == "disk"
        for weight in layer.parameters()
    )


@pytest.mark.slow
@pytest.mark.once
def test_a_quantised_model_batches_through_spans(log, passes, tmp_path):
    whole = QUANTISED["nemotron_nvfp4"](tmp_path).to(DEVICE)
    places = [A] + [B] * (len(whole.base_model.blocks) - 1)
    model, prompts = load(tmp_path, device_map=mapped(whole, places)), [[5, 6, 7], [8, 9]]
    config = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=None)
    with using("triton"):
        outputs = model.generate_batch(prompts, config, ContinuousBatchingConfig(num_blocks=8), warmup=False)
        assert len(resolve_model(model.base_model).stages) == 2 and passes
    for prompt, output in zip(prompts, outputs.values()):
        assert prompt + output.generated_tokens == whole.generate(torch.tensor([prompt]).to(DEVICE), config)[0].tolist()


def test_only_a_layer_that_lies_in_one_place_loses_its_parts_hooks():
    model = tiny_model("nemotron_h", hybrid_override_pattern="--")
    device_map = mapped(model, [A, B])
    layer = next(path for path in device_map if path.endswith("layers.1"))
    del device_map[layer]
    device_map.update({f"{layer}.norm": A, f"{layer}.mixer.up_proj": A, f"{layer}.mixer.down_proj": B})
    first, second = dispatch_model(model, device_map, main_device=A).base_model.blocks
    assert resolve_dense(first.mixer.up_proj) and not resolve_dense(second.mixer.up_proj)
    assert "device_map divides a layer" in resolve_model(model.base_model).fallback_reason


@pytest.mark.parametrize("before", [True, False])
def test_a_forward_that_the_caller_replaced_keeps_the_kernels_out(before):
    model = tiny_model("nemotron_h", hybrid_override_pattern="--")
    part = model.base_model.blocks[1].mixer.up_proj if before else spread(model, [A, B]).base_model.blocks[1]
    part.forward = lambda *inputs, forward=part.forward: 2 * forward(*inputs)
    assert (
        "forward was replaced" in resolve_model((spread(model, [A, B]) if before else model).base_model).fallback_reason
    )


def test_placements_that_the_kernels_cannot_run_are_named(monkeypatch):
    monkeypatch.setattr("modeling.runtime.stages.has_kernels", lambda device: device.type == "cuda")
    specs = {0: KeyValueSpec(8), 1: KeyValueSpec(8, source=0)}

    def fallback_reason(*devices):
        spans = [
            PipelineStage(range(index, index + 1), torch.device(device), False) for index, device in enumerate(devices)
        ]
        return placement_fallback_reason(spans, specs, torch.nn.Embedding(2, 2))

    assert fallback_reason("cuda:0", "cuda:0", "cuda:1") is None
    assert "layer 1 attends on the keys of layer 0" in fallback_reason("cuda:0", "cuda:1")
    assert "different kinds" in fallback_reason("cuda:0", "cuda:0", "cpu")


def test_states_and_page_tables_lie_where_their_layers_run():
    """The meta device stands in for a second one. Its addresses are 0."""
    cpu, meta = torch.device("cpu"), torch.device("meta")
    pool = StatePool(dict(enumerate([RecurrentSpec((4, 4), 4, 2), KeyValueSpec(8)] * 2)))
    for _ in range(2):  # the second sequence makes the pool grow
        pool.reserve(pool.add(1), [70])
        table = pool.addresses(torch.float32, cpu, {2: meta, 3: meta})
        assert [pool.stored(*part).device for part in enumerate([STATE, ENTRIES] * 2)] == [cpu, cpu, meta, meta]
        assert table[1, ENTRIES] == pool.stored(1, ENTRIES).data_ptr()
        assert table[1, PAGE_TABLE] and not table[3, PAGE_TABLE]


def test_the_batching_budget_is_what_fits_on_every_device(monkeypatch):
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    monkeypatch.setattr(budget, "free_bytes", {first: 100_000, second: 1_000_000}.get)
    monkeypatch.setattr(budget, "has_kernels", lambda device: False)
    specs = {0: RecurrentSpec((2500,), 0, 1), 1: KeyValueSpec(100)}  # 10,000 and 25,600 bytes
    config = ContinuousBatchingConfig(max_memory_percent=0.5)
    planned = budget.plan_budget(config, specs, torch.float32, first, None, {1: second})
    assert (planned.slots, planned.pages) == (3, 19)
