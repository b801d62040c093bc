"""The `vllm` jobs, on a stand-in for the engine."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import for_vllm, models, vllm_peer

from .loading.checkpoints import WIDE_NEMOTRON
from .tiny import TINY

pytestmark = pytest.mark.once
MODEL = "Nemotron-3-Nano-30B-A3B"


class Engine:
    """Computes with the dequantised weights in float32, so it differs from our side by rounding."""

    def __init__(self, folder, **settings):
        self.folder, self.settings, self.calls = folder, settings, []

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
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0", LLM=Engine, SamplingParams=dict))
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


@pytest.mark.slow
def test_the_job_of_vllm_never_imports_our_classes(tmp_path):
    (tmp_path / "vllm.py").write_text(
        "from unittest.mock import Mock\n__version__, LLM, SamplingParams = '0', Mock(), dict"
    )
    code = (
        f"import sys; sys.path.append({str(tmp_path)!r}); from benchmarks import job, vllm_peer, work;"
        "peer = vllm_peer.Peer('Nemotron-H-4B:2@fp8', ['decode'], 'cpu');"
        "assert 'quantization_config' in (peer.folder / 'config.json').read_text() and 'modeling' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
