"""Whole models on the CPU's in-place kernels, against an uncached forward in torch."""

import random

import pytest
import torch
from transformers import ContinuousBatchingConfig

from modeling import HybridCache
from modeling.core.cache import rows_of
from modeling.ops.attention import entry as attention
from modeling.ops.linear.cpu import cpu_product
from modeling.ops.simd import compiler, launch
from modeling.runtime.graphs import Graphs
from modeling.runtime.resolved import resolve_model
from modeling.runtime.runner import ModelRunner
from modeling.state.flat_batch import ForwardBatch
from modeling.state.pool import StatePool

from ..drafting.test_kernels import KDA, SHALLOW
from ..ops.cpu_paths import ARM, PATHS, on_path, threads
from ..ops.test_cpu_products import NAMES, weight_of
from ..tiny import TINY, close, random_ids, tiny_model, using
from .test_runner import play

pytestmark = [pytest.mark.numba, pytest.mark.once]
# No size here is a multiple of a vector's 16 lanes.
RAGGED = {
    "jamba": {"hidden_size": 36, "mamba_d_state": 5, "mamba_d_conv": 3},
    "nemotron_h": {"mamba_head_dim": 22, "ssm_state_size": 18, "head_dim": 20, "hybrid_override_pattern": "M*"},
    "kimi_k3": {**SHALLOW["kimi_k3"], "linear_attn_config": {**KDA, "head_dim": 20}, "kv_lora_rank": 18},
}
# The product takes experts whose widths are multiples of 32.
WIDE = {
    "jamba": {"intermediate_size": 64},
    "nemotron_h-moe": {"moe_intermediate_size": 32, "moe_latent_size": 32},
    "kimi_linear": {"moe_intermediate_size": 32},
    "kimi_k3": {"moe_intermediate_size": 32, "routed_expert_hidden_size": 32},
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", TINY)
def test_random_slots_forks_and_mixed_passes(name, path, passes, monkeypatch):
    """Every third pass is in torch, which has to read what the kernels left, and leave what they can read."""
    monkeypatch.setattr(attention, "_FEWEST_EXPANDED", 9)
    with on_path(path), threads(3):
        played = play(name, 0, 21, ["numba", "numba", "torch"], 70, "cpu")
    assert ("numba", True, True) in played and len(passes) > 10


@pytest.mark.parametrize("name", RAGGED)
def test_sizes_that_fill_no_vector(name):
    with threads(2):
        play(name, 1, 9, ["numba"], 70, "cpu", **RAGGED[name])
        verify_random_drafts(tiny_model(name, **RAGGED[name]))


@torch.no_grad()
def verify_random_drafts(model):
    """The rows begin empty, and cross into a second page. Each round keeps a random number of its tokens."""
    decoder, ids, rng = model.get_decoder(), random_ids(3, 160), random.Random(0)
    with using("torch"):
        want = decoder(ids, use_cache=False).last_hidden_state
    runner = ModelRunner(decoder)
    pool, read = StatePool(runner.resolved.specs), [0, 0, 0]
    sequences = pool.add(3)
    for turn in range(24):
        width = rng.choice([2, 6])
        tokens = torch.cat([row[start : start + width] for row, start in zip(ids, read)])
        batch = ForwardBatch(pool, sequences, [width] * 3, 3, verifies=True)
        output = runner.execute(batch, model.get_input_embeddings()(tokens))
        assert output.in_place
        close(output.hidden, torch.cat([row[start : start + width] for row, start in zip(want, read)]))
        counts = [width, rng.randint(0, width), turn % 2]
        runner.commit_drafts(output, torch.tensor(counts))
        read = [start + count for start, count in zip(read, counts)]
    assert read[0] > 64


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", SHALLOW)
def test_drafts(name, path):
    with on_path(path), threads(2):
        verify_random_drafts(tiny_model(name, **SHALLOW[name]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton has to run on the CPU")
@torch.no_grad()
def test_a_log_that_the_gpus_kernels_left_is_folded_in(passes):
    model, ids, cache = tiny_model("nemotron_h", hybrid_override_pattern="M"), random_ids(1, 6), HybridCache()
    want = model(ids[:, :3], past_key_values=cache).logits, model(ids, use_cache=False).logits
    with using("triton"):
        model(ids[:, 3:4], past_key_values=cache)
    assert rows_of(cache).sequences[0].progress.logged
    passes.clear()
    close(torch.cat([model(ids[:, t : t + 1], past_key_values=cache).logits for t in (4, 5)], 1), want[1][:, 4:])
    assert len(passes) == 1


@pytest.mark.parametrize("name", TINY)
def test_a_tape_gives_the_bits_of_the_pass_that_it_recorded(name, monkeypatch):
    model = tiny_model(name, **WIDE.get(name, {})).bfloat16()
    options = {"output_logits": True, "return_dict_in_generate": True}
    taped = [model.generate(random_ids(2, 5, seed), max_new_tokens=5, **options).logits for seed in (0, 1)]
    assert len(resolve_model(model.base_model).graphs.kept) == 1
    monkeypatch.setenv("HYBRIDLM_CUDA_GRAPHS", "0")
    eager = [model.generate(random_ids(2, 5, seed), max_new_tokens=5, **options).logits for seed in (0, 1)]
    torch.testing.assert_close(taped, eager, atol=0, rtol=0)


@pytest.mark.parametrize("wanted", [None, False])
def test_batching_records_tapes_unless_graphs_are_turned_off(wanted):
    model = tiny_model("nemotron_h", hybrid_override_pattern="M-")
    model.generate_batch([[5, 6]], None, ContinuousBatchingConfig(use_cuda_graph=wanted), max_new_tokens=5)
    assert bool(resolve_model(model.base_model).graphs.kept) == (wanted is None)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, torch.nonzero, bool])
def test_a_function_that_reads_values_gets_no_tape_and_runs_once_a_call(read):
    graphs, total = Graphs(4), torch.zeros(1)

    def function(x):
        total.add_(x)
        read(x)
        return total * 1

    with torch.no_grad():
        assert [graphs.run("key", function, torch.ones(1)).item() for _ in range(4)] == [1, 2, 3, 4]
    assert not graphs.kept


def test_a_module_of_the_callers_own_is_called_at_every_step():
    class Counting(torch.nn.Sequential):
        def forward(self, x):
            calls.append(x.shape[1])
            return super().forward(x)

    model, calls = tiny_model("nemotron_h", hybrid_override_pattern="M-"), []
    model.backbone.layers[1].mixer.up_proj = Counting(model.backbone.layers[1].mixer.up_proj)
    model.generate(random_ids(1, 3), max_new_tokens=6)
    assert calls == [3, 1, 1, 1, 1, 1]


def test_without_the_extra_the_cpu_runs_in_torch(without_numba, passes):
    assert tiny_model("jamba").generate(random_ids(1, 4), max_new_tokens=3).shape == (1, 7) and not passes


@pytest.mark.slow
def test_every_kernel_compiles_for_arm(monkeypatch):
    def for_both(kernel, kinds, constants):
        code = compiler.machine_code(compiler.emit(kernel, kinds, constants, ARM), ARM)
        assert code[:4] == b"\x7fELF" and code[18] == 183  # AArch64
        compiled.add(kernel.__name__)
        return compiler.compiled(kernel, kinds, constants)

    compiler.llvm.initialize_all_targets()
    compiler.llvm.initialize_all_asmprinters()
    compiled = set()
    monkeypatch.setattr(launch, "_CODE", {})
    monkeypatch.setattr(launch, "compiled", for_both)
    for name in NAMES:
        cpu_product(torch.zeros(2, 512, dtype=torch.bfloat16), weight_of(name)[0])
    for name in ("jamba", "nemotron_h", "kimi_linear"):
        with threads(4):
            tiny_model(name, **WIDE.get(name, {})).bfloat16().generate(
                random_ids(1, 5), max_new_tokens=6, prompt_lookup_num_tokens=2
            )
    assert compiled >= {"product", "_conv", "_scan", "_kda", "_attend", "_merge", "_states", "_combine", "_norm"}


@torch.no_grad()
def test_a_long_prompt_is_read_in_chunks_of_512_tokens(passes):
    model, ids = tiny_model("kimi_linear"), random_ids(1, 1100)
    with using("torch"):
        want = model(ids).logits
    close(model(ids).logits, want)
    assert [shape.tokens for shape in passes] == [512, 512, 76]
