"""Float16 states and FP8 keys and values: their rounding, and that every way of reading a text agrees under them."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig

from modeling import HybridCache
from modeling.core.cache import rows_of
from modeling.loading.files import CheckpointError
from modeling.ops.access import STATE
from modeling.ops.attention import entry as attention
from modeling.ops.narrow import narrow_entries, narrow_state
from modeling.runtime.batching.budget import plan_budget
from modeling.runtime.resolved import resolve_model
from modeling.state import flat_batch
from modeling.state.specs import KeyValueSpec

from ..drafting.helpers import LOOKUP
from ..ops.compare import DEVICE
from ..tiny import close, random_ids, tiny_model, using

FAMILIES = ["phi4flash", "jamba", "nemotron_h", "kimi_linear", "plamo2"]
BOTH = {"state_dtype": torch.float16, "kv_cache_dtype": "fp8"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in FAMILIES}
    for name, folder in folders.items():
        tiny_model(name).save_pretrained(folder)
    return folders


def load(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)
    model.generation_config.eos_token_id = None
    return model


def with_scales(model):
    for module in model.modules():
        if isinstance(spec := getattr(module, "spec", None), KeyValueSpec):
            module.spec = spec._replace(scales=(0.03, 0.07))
    return model


@torch.no_grad()
def read(model, ids, cuts):
    cache = HybridCache()
    return torch.cat([model(part, past_key_values=cache).logits for part in ids.split(cuts, dim=1)], dim=1), cache


def states(cache):
    pool = rows_of(cache).pool
    return [pool.stored(layer, STATE) for layer, spec in pool.specs.items() if not isinstance(spec, KeyValueSpec)]


@pytest.mark.parametrize("value", [1.0002, -3.3e-3, 2e-8, -7e-6, 1000.1, 1.99999])
def test_a_state_is_rounded_to_a_neighbour_without_bias(value):
    x = torch.full((2, 50000), value)
    rounded = narrow_state(x, 7, torch.tensor([5, 6])).double()
    low, high = rounded.unique().tolist()
    assert torch.tensor(low).half().nextafter(torch.tensor(high).half()) == high and low < value < high
    assert abs(rounded.mean() - x[0, 0].item()) < 0.006 * (high - low)
    assert not torch.equal(rounded[0], rounded[1])


def test_a_slow_decay_survives_which_rounding_to_nearest_would_stop():
    state = torch.ones(1, 4096).half()
    for length in range(500):
        state = narrow_state(state.float() * 0.9999, 0, torch.tensor([length]))
    assert (torch.ones(1) * 0.9999).half() == 1 and state.float().mean() == pytest.approx(0.9999**500, rel=3e-4)


def test_the_ends_of_the_ranges():
    x = torch.tensor([[0.0, 0.5, 1e9, -torch.inf, torch.nan]])
    want = torch.tensor([[0.0, 0.5, 65504, -65504, torch.nan]])
    torch.testing.assert_close(narrow_state(x, 0, torch.tensor([1])).float(), want, atol=0, rtol=0, equal_nan=True)
    want = torch.tensor([[0.0, 0.25, 448, -448, torch.nan]])
    torch.testing.assert_close(narrow_entries(x, 2.0), want, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_fp8_entries_do_not_depend_on_how_a_text_is_cut(name, saved, monkeypatch):
    """The kernels read one chunk from gathered entries, and latent attention expands those a head at a time."""
    model, ids = with_scales(load(saved[name], kv_cache_dtype="fp8")), random_ids(1, 14).to(DEVICE)
    with using("torch"):
        want, wide = read(model, ids, 14)[0], read(load(saved[name]), ids, 14)[0]
        close(read(model, ids, [5, 1, 8])[0], want)
        close(model(ids, use_cache=False).logits, wide)
    assert 1e-3 < (want - wide).abs().mean() < 0.05 * wide.abs().mean()
    monkeypatch.setattr(flat_batch, "_QUERIES_A_KEY", 3)
    monkeypatch.setattr("modeling.runtime.buckets.MAX_GRAPH_TOKENS", 7)
    monkeypatch.setattr(attention, "_MAX_EXPANDED", 0)
    monkeypatch.setattr(attention, "_HEADS_AT_ONCE", 2)
    with using("triton"):
        got = read(model, ids, [3, 1, 8, 2])[0]
        close(model(ids, use_cache=False).logits, wide)
    assert (got - want).abs().mean() < 0.1 * (want - wide).abs().mean()


@pytest.mark.parametrize("name", ["jamba", "nemotron_h", "kimi_linear"])
def test_the_kernels_round_a_state_as_torch_does(name, saved):
    model, ids = load(saved[name], state_dtype="float16", state_seed=5), random_ids(1, 14).to(DEVICE)
    with using("torch"):
        wide, want = read(load(saved[name]), ids, 14)[0], states(read(model, ids[:, :6], 6)[1])
        other = states(read(load(saved[name], state_dtype="float16"), ids[:, :6], 6)[1])
    with using("triton"):
        got, (logits, cache) = states(read(model, ids[:, :6], 6)[1]), read(model, ids, [6, *[1] * 8])
    for ours, theirs, unseeded in zip(got, want, other, strict=True):
        assert ours.dtype == torch.float16
        assert (ours == theirs).float().mean() > 0.97 and (ours == unseeded).float().mean() < 0.8
    assert 0 < (logits - wide).abs().max() < 5e-3 and all(state.isfinite().all() for state in states(cache))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", ["nemotron_h", "kimi_linear"])
def test_drafts_and_prefixes_give_the_plain_tokens(name, backend, saved):
    model, ids = with_scales(load(saved[name], **BOTH)), random_ids(1, 5).repeat(1, 4).to(DEVICE)
    with using("torch"):
        want = model.generate(ids, max_new_tokens=6)[0].tolist()
    with using(backend), model.continuous_batching_context_manager() as manager:
        assert model.generate(ids, max_new_tokens=6, **LOOKUP)[0].tolist() == want
        for length in (20, 23):
            output = manager.get_result(manager.add_request(want[:length], max_new_tokens=3), timeout=300)
            assert output.generated_tokens == want[length : length + 3]
    assert output.cached_tokens >= 20


def test_they_take_half_the_memory(saved, monkeypatch):
    monkeypatch.setattr("modeling.runtime.batching.budget.free_bytes", lambda device: 2**20)
    config, budgets, sizes = ContinuousBatchingConfig(allow_block_sharing=False), [], []
    for options in ({}, BOTH):
        model = load(saved["kimi_linear"], **options)
        budgets.append(plan_budget(config, resolve_model(model.model).specs, torch.bfloat16, DEVICE, None, {}))
        sizes.append(sum(state.nbytes for state in states(read(model, random_ids(1, 4).to(DEVICE), 4)[1])))
    assert sizes[0] == 2 * sizes[1] and budgets[1].requests > 1.5 * budgets[0].requests
    assert budgets[1].pages >= 2 * budgets[0].pages - 2


@pytest.mark.parametrize("where", ["k_proj.k_scale v_proj.v_scale", "k_scale v_scale"])
def test_the_scales_are_the_checkpoints(where, saved, tmp_path):
    tiny_model("nemotron_h").save_pretrained(tmp_path)
    tensors, names = load_file(tmp_path / "model.safetensors"), [f"backbone.layers.2.mixer.{x}" for x in where.split()]
    save_file(tensors | dict(zip(names, map(torch.tensor, (0.5, 0.25)))), tmp_path / "model.safetensors")
    assert load(tmp_path, kv_cache_dtype="fp8").backbone.layers[2].mixer.spec.scales == (0.5, 0.25)
    assert not load(tmp_path).backbone.layers[2].mixer.spec.narrow
    save_file(tensors | {names[0]: torch.tensor(0.0)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="k_scale"):
        load(tmp_path, kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    "options",
    [{"state_dtype": "bfloat16"}, {"kv_cache_dtype": ["fp8"]}, {"state_seed": 1}, {"fp8_activations": "no"}],
    ids=str,
)
def test_a_wrong_argument_is_refused_by_name(options, saved):
    with pytest.raises(ValueError, match=next(iter(options))):
        load(saved["jamba"], **options)


def test_a_save_does_not_keep_them_and_a_wide_cache_is_refused(saved, tmp_path):
    narrow, ids = load(saved["nemotron_h"], **BOTH), random_ids(1, 4).to(DEVICE)
    narrow.save_pretrained(tmp_path)
    cache = read(load(tmp_path), ids, 4)[1]
    assert states(cache)[0].dtype == torch.float32
    with pytest.raises(ValueError, match="cache dtypes"):
        narrow(ids, past_key_values=cache)
