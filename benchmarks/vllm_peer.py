"""vLLM's offline engine on dummy weights, at its defaults but for what a fair comparison needs. Written for 0.26."""

import importlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoConfig, PreTrainedConfig

from .models import config_keys
from .workload import (
    AT_ONCE,
    FEW_TOKENS,
    FIRST_TOKEN_PROMPTS,
    MANY_TOKENS,
    PROMPT,
    WORKLOADS,
    counted_tokens,
    random_prompt,
    rehearsal,
)

# Enough for AT_ONCE requests of any workload. Left to itself, vLLM would take the whole card.
CACHE_GIB = {
    "plamo-2-1b": 2.4, "Jamba-Reasoning-3B": 1.6, "Nemotron-H-4B": 14.0, "Nemotron-Nano-9B-v2": 21.5,
    "Nemotron-3-Nano-30B-A3B": 7.9, "Nemotron-3-Super-120B-A12B": 24.0, "Kimi-Linear-48B-A3B": 8.1,
}  # fmt: skip
ARCHITECTURES = {"plamo2": "Plamo2", "jamba": "Jamba", "nemotron_h": "NemotronH", "kimi_linear": "KimiLinear"}
LONGEST = WORKLOADS["documents"][0][0][0] + 1024
FORMATS = ("fp8", "nvfp4", "int4")
WRITER, EXPECTED = "benchmarks.for_vllm", "log_probabilities.json"
_FEW_AT_ONCE = 40  # without a workload a smaller cache does, so that more jobs fit the card
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0", "HF_HUB_OFFLINE": "1",
}  # fmt: skip
_DUMMY_NORM_OUTPUT = 3e-4


class Plamo2Config(PreTrainedConfig):
    """vLLM takes this class from the checkpoint's code, which dummy weights lack."""

    model_type = "plamo2"

    def __init__(self, rope_parameters: dict[str, object] | None = None, **keys: object) -> None:
        self.max_position_embeddings = LONGEST
        self.rope_parameters = rope_parameters or {"rope_type": "default", "rope_theta": 1e4}
        super().__init__(**keys)

    @property
    def layers_block_type(self) -> list[str]:
        return ["mamba", "attention"] * (self.num_hidden_layers // 2)


class Worker:
    """Its methods are added to vLLM's worker."""

    def route_by_token(self) -> None:
        """With dummy weights every token takes the same experts, so a batch would read far fewer than a real one."""
        for name, weight in self.get_model().named_parameters():  # type: ignore[attr-defined]
            if name.endswith("e_score_correction_bias"):
                weight.data.zero_()
            elif name.endswith(".gate.weight"):
                torch.nn.init.normal_(weight.data, std=1 / (math.sqrt(weight.shape[1]) * _DUMMY_NORM_OUTPUT))


def dummy_config(name: str) -> dict[str, object]:
    keys = {**config_keys(name), "max_position_embeddings": LONGEST, "dtype": "bfloat16"}
    keys["architectures"] = [f"{ARCHITECTURES[keys['model_type']]}ForCausalLM"]
    if "attention_head_dim" in keys:
        keys["head_dim"] = keys["attention_head_dim"]
    if keys["model_type"] == "plamo2":
        keys["tie_word_embeddings"] = True
    return keys


def prepare() -> None:
    """Imports vLLM, which takes long and needs no GPU."""
    os.environ.update(_ENVIRONMENT)
    AutoConfig.register("plamo2", Plamo2Config, exist_ok=True)
    importlib.import_module("vllm.entrypoints.llm")


class Peer:
    """For the work `agreement` it loads an output of `hybridlm quantize` in place of dummy weights."""

    def __init__(self, name: str, works: list[str], device: str) -> None:
        import vllm

        self._scratch, self.version = tempfile.TemporaryDirectory(), vllm.__version__
        self.folder, dummy = Path(self._scratch.name), "agreement" not in works
        if "@" in name:
            subprocess.run([sys.executable, "-m", WRITER, name, self.folder, *([] if dummy else [device])], check=True)
        else:
            (self.folder / "config.json").write_text(json.dumps(dummy_config(name)))
        narrow = "reasoning_narrow" in works
        at_once = AT_ONCE if narrow or WORKLOADS.keys() & works else _FEW_AT_ONCE
        if narrow and len(works) > 1:
            raise ValueError("reasoning_narrow changes the engine's caches, so it needs a job of its own.")
        whole = re.split("[:@]", name)[0]
        cut = name.partition("@")[0].partition(":")[2]
        layers = int(cut) / config_keys(whole)["num_hidden_layers"] if cut else 1  # type: ignore[operator]
        cache_gib = CACHE_GIB[whole] * at_once / AT_ONCE * (0.6 if narrow else min(1, 1.5 * layers))
        self._engine = vllm.LLM(
            str(self.folder), load_format="dummy" if dummy else "auto", skip_tokenizer_init=True, dtype="bfloat16",
            max_model_len=LONGEST, max_num_seqs=at_once, enable_prefix_caching=False,
            mamba_ssm_cache_dtype="float16" if narrow else "float32", kv_cache_dtype="fp8" if narrow else "auto",
            kv_cache_memory_bytes=int(cache_gib * 2**30), gpu_memory_utilization=0.01,
            compilation_config={"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 256]},
            worker_extension_cls=f"{__name__}.Worker",
        )  # fmt: skip
        if dummy:
            self._engine.collective_rpc("route_by_token")
        self._settings = partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)

    def seconds(self, requests: list[tuple[int, int]], repeats: int = 1) -> float:
        """The best time for requests of these lengths of prompt and output."""
        best = math.inf
        for _ in range(repeats):
            prompts = [{"prompt_token_ids": random_prompt(length)} for length, _ in requests]
            settings, start = [self._settings(max_tokens=length) for _, length in requests], time.perf_counter()
            answers = self._engine.generate(prompts, settings, use_tqdm=False)
            best = min(best, time.perf_counter() - start)
            assert [len(answer.outputs[0].token_ids) for answer in answers] == [length for _, length in requests]
        return best

    def log_probabilities(self, prompt: list[int]) -> list[float]:
        """Of each token after the first."""
        settings = self._settings(max_tokens=1, prompt_logprobs=0)
        (answer,) = self._engine.generate([{"prompt_token_ids": prompt}], settings, use_tqdm=False)
        return [known[token].logprob for token, known in zip(prompt[1:], answer.prompt_logprobs[1:], strict=True)]

    def close(self) -> None:
        self._engine.llm_engine.engine_core.shutdown()


def decode(peer: Peer, warming: bool, rows: int = 1) -> dict[str, float]:
    short = peer.seconds([(PROMPT, FEW_TOKENS)] * rows, 1 if warming else 2)
    if warming:
        return {}
    step = (peer.seconds([(PROMPT, MANY_TOKENS)] * rows, 2) - short) / (MANY_TOKENS - FEW_TOKENS)
    return {"step_ms": 1e3 * step, "tokens_a_second": rows / step}


def first_token(peer: Peer, warming: bool) -> dict[str, float]:
    return {
        f"after_{length}_ms": 1e3 * peer.seconds([(length, 1)], 1 if warming else 3) for length in FIRST_TOKEN_PROMPTS
    }


def throughput(workload: str, peer: Peer, warming: bool) -> dict[str, float]:
    requests = WORKLOADS[workload][0]
    if warming:  # its kernels compile anew for many sizes of batch, which the mixed workload goes through
        requests = (
            [(prompt, 1 + output // 8) for prompt, output in requests] if workload == "mixed" else rehearsal(workload)
        )
    return {"tokens_a_second": counted_tokens(workload) / peer.seconds(requests)}


def agreement(peer: Peer, warming: bool) -> dict[str, float]:
    """The mean distance of vLLM's log-probabilities from ours, and as a control from ours before quantising."""
    ours = json.loads((peer.folder / EXPECTED).read_text())
    found = peer.log_probabilities(ours["prompt"])
    return {
        f"from_{name}": fmean(abs(a - b) for a, b in zip(found, ours[name], strict=True))
        for name in ("quantised", "source")
    }


WORK: dict[str, Callable[..., dict[str, float]]] = {
    "decode": decode,
    "decode_batch_32": partial(decode, rows=32),
    "first_token": first_token,
    **{name: partial(throughput, name) for name in WORKLOADS},
    "reasoning_narrow": partial(throughput, "reasoning"),
    "agreement": agreement,
}
