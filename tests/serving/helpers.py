"""Services without a socket, a model that calls a tool, and the real server in a process of its own."""

import asyncio
import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from functools import cache

import openai
import psutil
import torch
from transformers.generation.continuous_batching.requests import RequestStatus

from modeling.runtime.batching.outbox import RequestOutput
from modeling.serving import launch
from modeling.serving.api.chat import read_chat_completion
from modeling.serving.api.fields import Fields
from modeling.serving.choice import Delta, merged
from modeling.serving.generation import Generation
from modeling.serving.service import Service

from ..snippets import PYTHONPATH
from ..tiny import tiny_model
from .formats import NEMOTRON_3, byte_level, end_of, tokenizer_for, tool

ASK = [{"role": "user", "content": "When is high tide?"}]
TIDE = tool("tide", {"port": {"type": "string"}})
CALLING = ["Look it up.", "<tool_call>", "\n<function=tide>\n<parameter=port>\n", "Brest"]
CALLING += ["\n</parameter>\n</function>\n", "</tool_call>", "<|im_end|>"]
ANSWERING = ["The table knows.", "</think>", "At noon", ", in 東京.", "<|im_end|>"]


def random_model(name):
    tokenizer = tokenizer_for(name)
    model = tiny_model("nemotron_h", vocab_size=len(tokenizer) + 3, hybrid_override_pattern="M*", pad_token_id=None)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(end_of(name))
    return model


@cache
def idle_service(name):
    """Its engine never runs."""
    return Service(random_model(name).init_continuous_batching(), tokenizer_for(name), name)


def running(name, **options):
    return launch.running(random_model(name), tokenizer_for(name), launch.Options(name, **options))


def writer_for(service, **body):
    return read_chat_completion(Fields(json.loads(json.dumps({"messages": ASK, **body}))), service)


def whole(writer, deltas):
    answers = [Delta(choice, [], []) for choice in writer.choices]
    for choice, parts, scores in deltas:
        answers[choice.index].parts.extend(parts)
        answers[choice.index].scores.extend(scores)
    return writer.whole([answer._replace(parts=merged(answer.parts)) for answer in answers])


def complete(service, **body):
    async def collect():
        return [delta async for deltas in Generation(service.manager, writer.choices) for delta in deltas]

    writer = writer_for(service, **body)
    return whole(writer, asyncio.run(collect()))


def replay(choice, runs, reason="stop"):
    """Gives a choice runs of tokens, as the engine would."""
    for index, run in enumerate(runs, 1):
        if choice.finish_reason is None:
            status = RequestStatus.FINISHED if index == len(runs) else RequestStatus.DECODING
            yield choice.read([RequestOutput("", [], run, status=status, finish_reason=reason)])


def calls_of(message):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", ())]


@torch.no_grad()
def write_agent(folder):
    """A model that recites CALLING, or ANSWERING once its attention finds a tool's result in the prompt.

    CALLING has Nemotron's habit of calling without `</think>`. After an end token, the recital begins again.
    """
    words = list(dict.fromkeys(["<think>", "<tool_response>", *CALLING[:-1], *ANSWERING[:-1]]))
    tokenizer = byte_level(NEMOTRON_3, ["<|im_end|>", "<|im_start|>"], words)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2**16, "tie_word_embeddings": False}
    model = tiny_model("nemotron_h", hybrid_override_pattern="M*", pad_token_id=None, **sizes)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    attention = next(module for module in model.modules() if hasattr(module, "q_proj"))
    into, out = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    always, result, seen = 0, 1, 2  # features
    into[:, always] = into[tokenizer.convert_tokens_to_ids("<tool_response>"), result] = 1
    attention.q_proj.weight[0, always], attention.k_proj.weight[0, result] = 3, 3
    attention.v_proj.weight[0, result], attention.o_proj.weight[seen, 0] = 0.25, 1
    calling, answering = map(tokenizer.convert_tokens_to_ids, (CALLING, ANSWERING))
    out[calling[0], always], out[answering[0], seen] = 3, 5
    for feature, (token, following) in enumerate([*zip(calling, calling[1:]), *zip(answering, answering[1:])], 3):
        into[token, feature], out[following, feature] = 1, 9
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder


class Served:
    key = "sesame"

    def __init__(self, process, url):
        self.process, self.url = process, url

    def open(self, path, body=None, key=key):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}"})
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
        except urllib.error.HTTPError as error:
            return error

    def ask(self, path, body=None, **options):
        with self.open(path, body, **options) as reply:
            text = reply.read().decode()
        return reply.status, json.loads(text) if "json" in reply.headers["content-type"] else text

    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=120)

    def metric(self, name):
        return float(
            re.search(rf"(?m)^hybridlm_{re.escape(name)} (.*)", self.ask("/metrics")[1] + f"hybridlm_{name} 0")[1]
        )


@contextmanager
def serving(folder, *options, program=("-m", "hub_upload")):
    command = [sys.executable, *program, "serve", folder, "--port", "0", "--served-model-name", "tiny", *options]
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "HYBRIDLM_API_KEY": Served.key, "OMP_NUM_THREADS": "1"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment)
    with process:
        try:
            line = process.stdout.readline()
            ready = re.fullmatch(r"hybridlm: ready, serving tiny at (http://127.0.0.1:\d+)/v1\n", line)
            assert ready, line + (folder / "log").read_text()
            yield Served(process, ready[1])
        finally:
            for member in family(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def family(process):
    """A process that has not ended, and all that it has started."""
    return [] if process.poll() is not None else [own := psutil.Process(process.pid), *own.children(recursive=True)]
