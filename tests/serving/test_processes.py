"""The server under torchrun, on two processes over gloo."""

import json
import signal
import socket

import pytest

from modeling.serving import launch

from ..hub.helpers import fails
from ..tiny import tiny_model
from .formats import end_of, tokenizer_for
from .helpers import ASK, complete, family, serving

pytestmark = pytest.mark.once
SCHEMA = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}
BODIES = [
    {"max_tokens": 8, "temperature": 0},
    {"max_tokens": 8, "temperature": 1.0, "seed": 3, "n": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "tide", "schema": SCHEMA}}, "temperature": 0},
]
QUICK = {"reasoning_effort": "none"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer, folder = tokenizer_for("nemotron_3"), tmp_path_factory.mktemp("experts")
    model = tiny_model("nemotron_h-moe", vocab_size=len(tokenizer), pad_token_id=None, max_position_embeddings=2**16)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(end_of("nemotron_3"))
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def answers(folder):
    with launch.running(*launch.load(options := launch.Options(str(folder))), options) as service:
        return [[c["message"]["content"] for c in complete(service, **body, **QUICK)["choices"]] for body in BODIES]


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    place = ("--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", port)
    return ("-m", "torch.distributed.run", "--nproc-per-node", "2", *place, "-m", "hub_upload")


@pytest.mark.slow
@pytest.mark.parametrize("size, killed", [("--tp-size", None), ("--pp-size", 1), ("--ep-size", 0)])
def test_two_processes_answer_as_one_and_end_together(size, killed, folder, answers, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with serving(folder, size, "2", "--drain-seconds", "20", program=torchrun()) as served:
        chat = served.client().chat.completions
        got = [chat.create(model="tiny", messages=ASK, **body, **QUICK) for body in BODIES]
        assert [[choice.message.content for choice in answer.choices] for answer in got] == answers
        assert "high" in json.loads(answers[2][0]) and got[1].usage.prompt_tokens_details.cached_tokens > 0
        workers = {int(member.environ()["RANK"]): member for member in family(served.process)[1:]}
        body = {"prompt": "a", "ignore_eos": True, "stream": True, "max_tokens": 20 if killed is None else None}
        stream = served.open("/v1/completions", body)
        if killed is None:
            served.process.send_signal(signal.SIGTERM)
            assert b'"finish_reason":"length"' in stream.read()
        else:
            workers[killed].kill()
            assert not killed or b"server_error" in stream.read()[-400:]
        assert served.process.wait(20) != 0 and not any(worker.is_running() for worker in workers.values())
    assert killed is not None or "has died" not in (folder / "log").read_text()


def test_sizes_that_do_not_fit_are_refused_at_once(folder, monkeypatch):
    fails("torchrun --nproc-per-node 4", "serve", folder, "--tp-size", 2, "--pp-size", 2)
    fails("must equal --tp-size 2", "serve", folder, "--tp-size", 2, "--ep-size", 4)
    fails("Leave one side out", "serve", folder, "--tp-size", 2, "--replicas", 2)
    fails("Pass --replicas too", "serve", folder, "--ray-address", "auto")
    monkeypatch.setenv("WORLD_SIZE", "2"), monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    fails("this is one of 2", "serve", folder)
