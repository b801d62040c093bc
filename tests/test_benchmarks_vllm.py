"""The `vllm` jobs, on a stand-in for the engine."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import for_vllm, models, run, vllm_peer, workload

from .loading.checkpoints import WIDE_NEMOTRON
from .tiny import TINY

pytestmark = pytest.mark.once
MODEL = "Nemotron-3-Nano-30B-A3B"


class Scheduler:
    """The oldest request gains two tokens a step, and the others one. The prefix cache holds every ended text."""

    def __init__(self):
        self.running, self.ended, self.others = {}, [], []

    def add_request(self, name, prompt, settings):
        assert name not in self.running
        self.others.append(len(self.running))
        self.running[name] = prompt["prompt_token_ids"], [], settings["max_tokens"]

    def step(self):
        assert self.running
        answers = []
        for place, (name, (prompt, output, length)) in enumerate(list(self.running.items())):
            output += [prompt[-1]] * min(1 if place else 2, length - len(output))
            cached = max((len(text) for text in self.ended if prompt[: len(text)] == text), default=0)
            answer = {"request_id": name, "outputs": [SimpleNamespace(token_ids=output)], "num_cached_tokens": cached}
            answers.append(SimpleNamespace(**answer, finished=len(output) == length))
            if len(output) == length:
                self.ended.append(self.running.pop(name)[0] + output)
        return answers


class Engine:
    """Computes with the dequantised weights in float32, so it differs from our side by rounding."""

    def __init__(self, folder, **settings):
        self.folder, self.settings, self.calls = folder, settings, []
        self.llm_engine = Scheduler()

    def collective_rpc(self, name):
        self.calls.append(name)

    def generate(self, prompts, settings, use_tqdm):
        assert settings["prompt_logprobs"] == 0
        ids = prompts[0]["prompt_token_ids"]
        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32).dequantize()
        rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        known = [{token: SimpleNamespace(logprob=row[token].item())} for token, row in zip(ids[1:], rows)]
        return [SimpleNamespace(prompt_logprobs=[None, *known])]


@pytest.fixture
def stand_in(monkeypatch):
    """The folder is written in this process, which knows the tiny shape."""
    vllm = SimpleNamespace(__version__="0", LLM=Engine, SamplingParams=dict, ModelRegistry=MagicMock())
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(models.SHAPES, MODEL, {**TINY["nemotron_h-moe"], **WIDE_NEMOTRON, "vocab_size": 2048})
    monkeypatch.setattr(for_vllm, "COMPARED_TOKENS", 64)
    writer = SimpleNamespace(run=lambda command, check: for_vllm.main(*map(str, command[3:])))
    monkeypatch.setattr(vllm_peer, "subprocess", writer)


def test_agreement_tells_the_quantised_weights_from_their_source(stand_in):
    peer = vllm_peer.Peer(f"{MODEL}@nvfp4", ["agreement"], "cpu")
    assert peer._engine.settings["load_format"] == "auto" and not peer._engine.calls
    figures = vllm_peer.WORK["agreement"](peer, False)
    assert 0 < 3 * figures["from_quantised"] < figures["from_source"]


@pytest.mark.parametrize(("works", "at_once"), [(["decode_batch_32"], 40), (["decode", "mixed"], 128)])
def test_dummy_weights_are_declared_quantised_and_get_routers(works, at_once, stand_in):
    engine = (peer := vllm_peer.Peer(f"{MODEL}@nvfp4", works, "cpu"))._engine
    assert json.loads((peer.folder / "config.json").read_text())["quantization_config"]["quant_algo"] == "W4A16_NVFP4"
    assert (engine.settings["load_format"], engine.settings["max_num_seqs"]) == ("dummy", at_once)
    assert engine.calls == ["route_by_token"]


def test_lightning_is_declared_in_mixed_precision(stand_in):
    peer = vllm_peer.Peer(f"{MODEL}@lightning", ["decode"], "cpu")
    layers = json.loads((peer.folder / "config.json").read_text())["quantization_config"]["quantized_layers"]
    assert {(path.split("mixer.")[-1], layer["quant_algo"]) for path, layer in layers.items()} == {
        *((f"{part}_proj", "FP8") for part in ("in", "out")),
        *((f"{who}.{part}_proj", "W4A16_NVFP4") for who in ("experts.0", "shared_experts") for part in ("up", "down")),
        ("lm_head", "W4A16_NVFP4"),
    }
    assert peer._engine.calls == ["route_by_token", "vary_tokens", "decay_states"]


@pytest.mark.parametrize("work", ["agents", "agents_dspark_narrow"])
def test_agents_take_turns_on_the_texts_that_warming_cached(work, stand_in, monkeypatch):
    for name, value in {"USERS": 3, "CACHED": 50, "NEW": 10, "OUT": 8}.items():
        monkeypatch.setattr(vllm_peer, name, value)
    run.check_job(f"vllm/{MODEL}@lightning/{work}")
    engine = (peer := vllm_peer.Peer(f"{MODEL}@lightning", [work], "cpu"))._engine
    assert engine.settings["enable_prefix_caching"] and ("speculative_config" in engine.settings) == (work != "agents")
    vllm_peer.WORK[work](peer, True)
    figures = vllm_peer.WORK[work](peer, False)
    assert figures["cached_a_turn"] == (51 + 69) / 2 and 1 < figures["tokens_a_round"] < 2
    assert engine.llm_engine.others[-6:-2] == [0, 1, 2, 2]  # a second turn waits for no other user
    assert [len(text) for text in peer.texts] == [87] * 3


def test_dspark_has_its_published_shape_and_rate(stand_in):
    engine = (peer := vllm_peer.Peer(f"{MODEL}@lightning", ["agents_dspark_narrow"], "cpu"))._engine
    drafting, target = engine.settings["speculative_config"], json.loads((peer.folder / "config.json").read_text())
    rates = drafting["synthetic_acceptance_rates"]
    assert (len(rates), 1 + rates[0], 1 + sum(rates)) == pytest.approx((drafting["num_speculative_tokens"], 1.83, 3.69))
    drafter = json.loads(Path(drafting["model"], "config.json").read_text())
    assert drafter["dspark_bonus_anchor"] and drafter["dflash_config"]["swa_window_size"] == 1024
    first = f"model.layers.{len(target['hybrid_override_pattern'])}.mlp.up_proj"
    assert first in drafter["quantization_config"]["quantized_layers"]
    assert 8 * workload.USERS in engine.settings["compilation_config"]["cudagraph_capture_sizes"]
    assert (engine.settings["kv_cache_dtype"], engine.calls[-1]) == ("fp8", "vary_drafts")


@pytest.mark.parametrize(
    ("name", "works", "cause"),
    [(f"{MODEL}@lightning", ["decode", "agents"], "a job of its own"), (f"{MODEL}@fp8", ["agents"], "@lightning")],
)
def test_agents_refuse_an_engine_that_is_not_theirs(name, works, cause, stand_in):
    with pytest.raises(ValueError, match=cause):
        vllm_peer.Peer(name, works, "cpu")


TUNED = """
import torch, triton, triton.language as tl
from benchmarks.vllm_start import compile_side_by_side
from tests.ops.compile_kernels import Driver

@triton.autotune([triton.Config({"SIZE": size}) for size in (3, 32, 64)], key=[])
@triton.jit
def fill(out, value, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), value)

def first_timing(*args, config, **options):
    raise SystemExit(print(len(fill.fn.device_caches[0][0])))

triton.runtime.driver.set_active(Driver(90))
compile_side_by_side()
fill._bench = first_timing
fill[(1,)](torch.empty(64), value=1.0)
"""


@pytest.mark.slow
def test_the_sound_candidates_are_compiled_before_any_is_timed(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "tuned.py").write_text(TUNED)
    root = str(Path(__file__).parents[1])
    path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": path}
    assert subprocess.check_output([sys.executable, tmp_path / "tuned.py"], env=env).split()[-1] == b"2"


@pytest.mark.slow
def test_the_job_of_vllm_never_imports_our_classes(tmp_path):
    (tmp_path / "vllm.py").write_text(
        "from unittest.mock import MagicMock\n__version__ = LLM = SamplingParams = ModelRegistry = MagicMock()"
    )
    code = (
        f"import sys; sys.path.append({str(tmp_path)!r}); from benchmarks import job, vllm_peer, work;"
        "peer = vllm_peer.Peer('Nemotron-H-4B:2@fp8', ['decode'], 'cpu');"
        "assert 'quantization_config' in (peer.folder / 'config.json').read_text() and 'modeling' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
