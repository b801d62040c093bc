"""The server beside its engine: `python -m benchmarks.serving [--soak] [--tiny]`. It needs no network.

The model has Jamba-3B's shape and random weights. The tokenizer is made up, with as many tokens and the same markers.
"""

import argparse
import itertools
import json
import os
import random
import signal
import socket
import string
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from modeling.serving import launch, server
from modeling.serving.request import Chat
from modeling.serving.service import Service

from .batching import seconds_for
from .models import build, config_keys
from .workload import AT_ONCE, mixed

MODEL = "Jamba-Reasoning-3B"
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "mamba_dt_rank": 4, "vocab_size": 4096}
TINY_SHRINKS = 16  # the lengths
SOAK_ROUNDS, SOAK_REQUESTS, SOAK_CLIENTS = 6, 500, 300
TEMPLATE = (
    "{# A call stands in <tool_call>. #}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n<think>{{ '</think>' if enable_thinking is false else '\n' }}"
)
RECORD = {
    "name": {"type": "string", "maxLength": 60},
    "kind": {"enum": ["person", "place", "event"]},
    "year": {"type": "integer", "minimum": 0, "maximum": 2100},
    "checked": {"type": "boolean"},
}
# Every token of an answer is within the JSON, since there is no reasoning and the list cannot end in time.
RECORDS = {"type": "array", "minItems": 64, "items": {"type": "object", "properties": RECORD, "required": [*RECORD]}}
WITH_SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "records", "schema": RECORDS}},
    "chat_template_kwargs": {"enable_thinking": False},
}


def made_up_tokenizer(size: int) -> tuple[PreTrainedTokenizerFast, list[str]]:
    """Returns a byte-level tokenizer of words, parts of words and punctuation, and the words that are one token."""
    rng, markers = random.Random(0), ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    pairs = map("".join, itertools.product('"{}[]:,.Ġ', repeat=2))
    pieces = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *pairs, '":Ġ"', '",Ġ"', "user", "assistant"])
    while len(pieces) < size - len(markers) - 2:
        pieces["Ġ" * (rng.random() < 0.6) + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9)))] = None
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(markers)
    words = [f" {piece[1:]}" for piece in pieces if piece[0] == "Ġ" and piece[1:].isascii() and piece[1:].isalpha()]
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, eos_token="<|im_end|>"), words


def tiny_model() -> PreTrainedModel:
    keys = {**config_keys(f"{MODEL}:2"), **TINY, "attn_layer_offset": 1}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys))


class Load:
    """Sends the mixed workload to the engine or to the server. No two prompts share a prefix."""

    def __init__(self, service: Service, words: list[str], port: int, shrink: int) -> None:
        self.service, self._words, self._port, self._shrink = service, words, port, shrink
        self._frame = len(service.tokenize(Chat([{"role": "user", "content": ""}])))

    def _chats(self, count: int) -> list[tuple[list[dict[str, str]], int]]:
        lengths = [(max(1, prompt // self._shrink - self._frame), out // self._shrink) for prompt, out in mixed(count)]
        return [([{"role": "user", "content": "".join(random.choices(self._words, k=n))}], out) for n, out in lengths]

    def engine(self, count: int = 256) -> float:
        """Returns the output tokens a second. An end token would change the work, so there is none."""
        requests = [(self.service.tokenize(Chat(messages)), length) for messages, length in self._chats(count)]
        seconds = seconds_for(self.service.manager, requests, eos_token_id=-1)
        return sum(length for _, length in requests) / seconds

    def server(self, count: int = 256, clients: int = AT_ONCE, hanging_up: int = 0, **fields: object) -> float:
        fields.update(stream=True, stream_options={"include_usage": True}, temperature=0, ignore_eos=True)
        doomed, chats = set(random.sample(range(count), hanging_up)), self._chats(count)
        requests = [({"messages": m, "max_tokens": n, **fields}, i in doomed) for i, (m, n) in enumerate(chats)]
        job = json.dumps({"port": self._port, "clients": clients, "requests": requests})
        command = [sys.executable, Path(__file__).with_name("serving_clients.py")]
        seconds, tokens = json.loads(subprocess.run(command, input=job, text=True, stdout=-1, check=True).stdout)
        assert tokens == sum(length for index, (_, length) in enumerate(chats) if index not in doomed)
        return tokens / seconds


def compare(load: Load, rounds: int) -> None:
    """The three take turns, and each figure is the best of its rounds."""
    load.engine(8), load.server(8), load.server(8, **WITH_SCHEMA)
    figures = []
    for _ in range(rounds):
        figures.append((load.engine(), load.server(), load.server(**WITH_SCHEMA)))
        print("a round:", *(f"{figure:,.0f}" for figure in figures[-1]), flush=True)
    engine, plain, constrained = map(max, zip(*figures))
    print(f"engine: {engine:,.0f} output tokens a second")
    print(f"server, {AT_ONCE} streaming clients: {plain:,.0f} ({plain / engine:.1%})")
    print(f"server, a schema on every request: {constrained:,.0f} ({constrained / engine:.1%})")


def soak(load: Load) -> None:
    """A tenth of the clients hang up. The rounds take turns with and without a schema."""
    manager = load.service.manager
    for number in range(1, SOAK_ROUNDS + 1):
        speed = load.server(SOAK_REQUESTS, SOAK_CLIENTS, SOAK_REQUESTS // 10, **(WITH_SCHEMA if number % 2 else {}))
        time.sleep(0.5)  # for the last cancellations
        held = manager.scheduler.pool.used - len(manager.scheduler.prefixes)
        host, device = psutil.Process().memory_info().rss / 2**20, torch.cuda.memory_allocated() / 2**20
        print(
            f"{number * SOAK_REQUESTS:,} requests: {speed:,.0f} tokens a second, {host:,.0f} MiB on the host, "
            f"{device:,.0f} MiB on the GPU, {held} slots held, {manager.running + manager.waiting} requests open",
            flush=True,
        )
        assert not (held or manager.running or manager.waiting)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soak", action="store_true", help="send 3,000 requests from 300 clients, and show the memory")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, with shorter requests")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    model = tiny_model() if arguments.tiny else build(MODEL, "cuda")
    tokenizer, words = made_up_tokenizer(model.config.vocab_size)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    options = launch.Options(MODEL, max_requests_per_batch=AT_ONCE)

    def measure(load: Load) -> None:
        try:
            soak(load) if arguments.soak else compare(load, arguments.rounds)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    with launch.running(model, tokenizer, options) as service, ThreadPoolExecutor(1) as driver:
        listener = socket.create_server(("127.0.0.1", 0), backlog=SOAK_CLIENTS)
        done = driver.submit(measure, Load(service, words, listener.getsockname()[1], TINY_SHRINKS**arguments.tiny))
        server.serve(service, listener, None, SOAK_CLIENTS, 0)
        done.result()


if __name__ == "__main__":
    main()
