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
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoConfig, PreTrainedConfig

from .models import config_keys
from .workload import (
    AT_ONCE,
    CACHED,
    DSPARK,
    FEW_TOKENS,
    FIRST_TOKEN_PROMPTS,
    LIGHTNING_SHAPE,
    MANY_TOKENS,
    NEW,
    OUT,
    PROMPT,
    RUNS,
    TOKENS,
    TURNS,
    USERS,
    WORKLOADS,
    converse,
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
LONGEST_CONVERSATION = CACHED + TURNS * (NEW + OUT) + 1024
FORMATS = ("fp8", "nvfp4", "int4", "lightning")
WRITER, EXPECTED, DRAFTER = "benchmarks.for_vllm", "log_probabilities.json", "dspark"
# With these, vLLM's scheduler pre-empts no request, and evicts nothing that a later turn reads.
_AGENTS_CACHE_GIB = {"agents": 14.0, "agents_dspark_narrow": 13.0}
_FEW_AT_ONCE = 40  # without a workload a smaller cache does, so that more jobs fit the card
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0", "HF_HUB_OFFLINE": "1",
}  # fmt: skip
_DUMMY_NORM_OUTPUT = 3e-4
_MARLIN_SCALE = 0xF0  # 256, as Marlin stores the scale of a group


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

    def vary_tokens(self) -> None:
        """A dummy head in NVFP4 is left empty, so all rows would decode one token, and take the same experts."""
        model = self.get_model()  # type: ignore[attr-defined]
        model.lm_head.weight.data.view(torch.uint8).random_()
        model.lm_head.weight_scale.data.view(torch.uint8).fill_(_MARLIN_SCALE)
        model.model.norm_f.weight.data.fill_(1)

    def decay_states(self) -> None:
        """Half of the dummy rates of decay are positive, so float16 states would overflow in a long conversation."""
        for name, weight in self.get_model().named_parameters():  # type: ignore[attr-defined]
            if name.endswith(".mixer.A"):
                weight.data.fill_(-1)

    def vary_drafts(self) -> None:
        """The dummy Markov head's two matrices are equal, so it would draft one token seven times."""
        drafter = self.model_runner.get_draft_model()  # type: ignore[attr-defined]
        drafter.model.markov_head.markov_w2.weight.data.normal_()


def dummy_config(name: str) -> dict[str, object]:
    keys = {**config_keys(name), "max_position_embeddings": LONGEST_CONVERSATION, "dtype": "bfloat16"}
    keys["architectures"] = [f"{ARCHITECTURES[keys['model_type']]}ForCausalLM"]
    if "attention_head_dim" in keys:
        keys["head_dim"] = keys["attention_head_dim"]
    if keys["model_type"] == "plamo2":
        keys["tie_word_embeddings"] = True
    return keys


def prepare() -> None:
    """Imports vLLM, which takes long and needs no GPU."""
    from .vllm_start import compile_side_by_side

    os.environ.update(_ENVIRONMENT)
    AutoConfig.register("plamo2", Plamo2Config, exist_ok=True)
    importlib.import_module("vllm.entrypoints.llm")
    compile_side_by_side()


def _settings(name: str, works: list[str], folder: Path) -> dict[str, object]:
    """The engine's limits and caches."""
    if len(works) > 1 and (alone := [work for work in works if work in ("reasoning_narrow", *_AGENTS_CACHE_GIB)]):
        raise ValueError(f"{alone[0]} changes the engine's caches, so it needs a job of its own.")
    narrow = works[0].endswith("_narrow")
    types = {"mamba_ssm_cache_dtype": "float16" if narrow else "float32", "kv_cache_dtype": "fp8" if narrow else "auto"}
    whole = re.split("[:@]", name)[0]
    if works[0] in _AGENTS_CACHE_GIB:
        if whole != LIGHTNING_SHAPE or not name.endswith("@lightning"):
            raise ValueError(f"{works[0]} needs the model {LIGHTNING_SHAPE}@lightning.")
        return types | _settings_for_agents(works[0], folder)
    at_once = AT_ONCE if narrow or WORKLOADS.keys() & works else _FEW_AT_ONCE
    cut = name.partition("@")[0].partition(":")[2]
    layers = int(cut) / config_keys(whole)["num_hidden_layers"] if cut else 1  # type: ignore[operator]
    cache_gib = CACHE_GIB[whole] * at_once / AT_ONCE * (0.6 if narrow else min(1, 1.5 * layers))
    return types | {
        "max_model_len": LONGEST, "max_num_seqs": at_once, "enable_prefix_caching": False,
        "kv_cache_memory_bytes": int(cache_gib * 2**30),
        "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 256]},
    }  # fmt: skip


def _settings_for_agents(work: str, folder: Path) -> dict[str, object]:
    """The default Mamba cache keeps a state at every block, four times the bytes of its keys, and `align` a few."""
    drafts = len(RUNS) - 1 if "dspark" in work else 0
    sizes = {64, 256, *((1 + drafts) * rows for rows in (1, 2, 4, 8, 12, 16, USERS))}
    settings: dict[str, object] = {
        "max_model_len": LONGEST_CONVERSATION, "max_num_seqs": USERS, "enable_prefix_caching": True,
        "mamba_cache_mode": "align", "kv_cache_memory_bytes": int(_AGENTS_CACHE_GIB[work] * 2**30),
        "compilation_config": {"cudagraph_capture_sizes": sorted(sizes)},
    }  # fmt: skip
    if not drafts:  # a block has a state's bytes, and a hit may end inside it unless a layer has a sliding window
        return settings | {"block_size": 17 * 128, "prefix_match_unit": 128}
    rates = [sum(RUNS[draft + 1 :]) / sum(RUNS) for draft in range(drafts)]
    drafter = {"method": "dspark", "model": str(folder / DRAFTER), "num_speculative_tokens": drafts}
    accepting = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
    return settings | {"speculative_config": drafter | accepting}


class Peer:
    """For the work `agreement` it loads an output of `hybridlm quantize` in place of dummy weights."""

    def __init__(self, name: str, works: list[str], device: str) -> None:
        import vllm

        self._scratch, self.version = tempfile.TemporaryDirectory(), vllm.__version__
        self.folder, dummy = Path(self._scratch.name), "agreement" not in works
        settings, config = _settings(name, works, self.folder), dummy_config(name)
        drafts = "speculative_config" in settings
        with ThreadPoolExecutor() as pool:  # vLLM inspects each class in a new process, unless it has done so before
            for architecture in (*config["architectures"], *(DSPARK["architectures"] if drafts else ())):
                pool.submit(vllm.ModelRegistry.models[architecture].inspect_model_cls)
            if "@" in name:
                command = [sys.executable, "-m", WRITER, name, self.folder, *([] if dummy else [device])]
                subprocess.run(command, check=True)
            else:
                (self.folder / "config.json").write_text(json.dumps(config))
        self._engine = vllm.LLM(
            str(self.folder), load_format="dummy" if dummy else "auto", skip_tokenizer_init=True, dtype="bfloat16",
            gpu_memory_utilization=0.01, worker_extension_cls=f"{__name__}.Worker", **settings,
        )  # fmt: skip
        lightning = name.endswith("@lightning")
        needed = {"route_by_token": dummy, "vary_tokens": lightning, "decay_states": lightning, "vary_drafts": drafts}
        for method in filter(needed.get, needed):
            self._engine.collective_rpc(method)
        self.texts: list[list[int]] = []  # the conversations in the prefix cache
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

    def converse(self, texts: list[list[int]], turns: int, new: int, out: int) -> dict[str, float]:
        """`distinct_tokens` is the mean share of different tokens among the outputs' tokens at one position.

        Equal tokens take the same experts, so a low share would mean that a batch read too few of them.
        """
        engine, outputs, rounds = self._engine.llm_engine, list[Sequence[int]](), Counter[str]()

        def ask(name: str, prompt: list[int]) -> None:
            engine.add_request(name, {"prompt_token_ids": prompt}, self._settings(max_tokens=out))

        def answers() -> Iterator[tuple[str, Sequence[int], int]]:
            while True:
                for answer in engine.step():
                    rounds[answer.request_id] += 1
                    if answer.finished:
                        outputs.append(answer.outputs[0].token_ids)
                        yield answer.request_id, outputs[-1], answer.num_cached_tokens

        start = time.perf_counter()
        cached = converse(ask, partial(next, answers()), texts, turns, new, TOKENS)
        seconds = time.perf_counter() - start
        assert {len(output) for output in outputs} == {out}
        return {
            "tokens_a_second": len(outputs) * out / seconds,
            "cached_a_turn": cached / len(outputs),
            "tokens_a_round": len(outputs) * out / rounds.total(),
            "distinct_tokens": fmean(len(set(column)) for column in zip(*outputs)) / len(outputs),
        }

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


def agents(peer: Peer, warming: bool) -> dict[str, float]:
    """The warming call rehearses the turns without their past, and then fills the prefix cache."""
    if not warming:
        return peer.converse(peer.texts, TURNS, NEW, OUT)
    peer.converse([[] for _ in range(USERS)], TURNS, NEW, OUT // 4)
    peer.texts = [[] for _ in range(USERS)]
    peer.converse(peer.texts, 1, CACHED, 1)
    return {}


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
    **dict.fromkeys(_AGENTS_CACHE_GIB, agents),
    "agreement": agreement,
}
