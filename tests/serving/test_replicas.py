"""`hybridlm serve --replicas` and the Ray Data example, on a Ray that stays on this machine."""

import json
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address
from itertools import takewhile

import psutil
import pytest

from examples import ray_prompts
from modeling.serving import launch
from modeling.serving.front import conversation_of

from ..hub.helpers import run
from ..snippets import PYTHONPATH, ROOT
from .formats import tokenizer_for
from .helpers import ASK, complete, family, random_model, serving

pytestmark = pytest.mark.once
CHATS = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Port {n}?"}] for n in range(16)]
SETTINGS = {"max_tokens": 4, "temperature": 0, "reasoning_effort": "none"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (model := random_model("nemotron_3")).config.max_position_embeddings = 2**16
    model.save_pretrained(folder := tmp_path_factory.mktemp("replicated"))
    tokenizer_for("nemotron_3").save_pretrained(folder)
    return folder


def until(condition, seconds=90):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.2)


def each_replica(served, name):
    return list(map(float, re.findall(rf'(?m)^hybridlm_{name}{{replica="\w+"}} (.*)', served.ask("/metrics")[1])))


def end_of(stream, enough):
    """Reads it to its end, or hangs up once that is enough."""
    with stream:
        return b"".join(takewhile(lambda _: not enough.is_set(), stream))[-400:]


def assert_on_loopback(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert "dashboard/dashboard.py" not in " ".join(process.cmdline())  # it would ask the clouds' metadata
            for address in (ip_address(a.ip) for c in process.net_connections() for a in (c.laddr, c.raddr) if a):
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process.cmdline()


@pytest.mark.slow
def test_two_replicas_answer_as_one_server_keep_conversations_and_survive_a_death(folder):
    with launch.running(*launch.load(options := launch.Options(str(folder))), options) as service:
        want = [complete(service, messages=chat, **SETTINGS)["choices"][0]["message"]["content"] for chat in CHATS]
    with serving(folder, "--replicas", "2", "--device", "cpu", "--drain-seconds", "1") as served:
        client, threads = served.client(), ThreadPoolExecutor(4)

        def ask(chat):
            return client.chat.completions.create(model="tiny", messages=chat, **SETTINGS)

        firsts = list(threads.map(ask, CHATS))
        assert [answer.choices[0].message.content for answer in firsts] == want
        for chat, first in zip(CHATS, firsts):  # the system message alone is fewer tokens than this asks for
            second = ask([*chat, {"role": "assistant", "content": "Noon."}, *ASK]).usage
            assert second.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1
        assert len(counts := each_replica(served, "generation_tokens_total")) == 2 and all(counts)
        assert [model.id for model in client.models.list()] == ["tiny"]
        assert served.ask("/v1/models", key="wrong")[0] == 401 and served.ask("/v1/completions", b"{")[0] == 400
        assert_on_loopback(members := family(served.process))

        endless = {"ignore_eos": True, "stream": True, "max_tokens": None}
        with served.open("/v1/completions", {"prompt": "a", **endless}):
            assert sum(each_replica(served, "num_requests_running")) == 1
        until(lambda: each_replica(served, "num_requests_running") == [0, 0], 20)

        streams, enough = [], threading.Event()
        while 0 in (running := each_replica(served, "num_requests_running")):
            streams.append(served.open("/v1/completions", {"prompt": [5 + len(streams)], **endless}))
        endings = [ThreadPoolExecutor(1).submit(end_of, stream, enough) for stream in streams]
        next(member for member in members if "ServeReplica" in " ".join(member.cmdline())).kill()
        until(lambda: sum(ending.done() for ending in endings) in running, 20)
        assert [answer.choices[0].message.content for answer in threads.map(ask, CHATS[:4])] == want[:4]
        failed = [ending.result() for ending in endings if ending.done()]
        assert sorted([len(failed), len(streams) - len(failed)]) == sorted(running)
        assert all(b"has died" in ending for ending in failed)
        enough.set()
        until(lambda: len(each_replica(served, "num_requests_running")) == 2)
        assert served.ask("/health") == (200, {"status": "ok", "replicas": 2})
        assert [answer.choices[0].message.content for answer in threads.map(ask, CHATS)] == want
        assert len(counts := each_replica(served, "generation_tokens_total")) == 2 and all(counts)

        last = served.open("/v1/completions", {"prompt": "a", **endless})
        members = family(served.process)
        served.process.send_signal(signal.SIGTERM)
        assert b"shutting down" in last.read()[-400:]
        assert served.process.wait(60) == 0
        until(lambda: not any(m.is_running() and m.status() != psutil.STATUS_ZOMBIE for m in members), 20)


def test_the_turns_of_a_conversation_have_one_name_in_every_protocol():
    def name(**body):
        return conversation_of(json.dumps(body).encode())

    later, parts = [{"role": "assistant", "content": "Noon."}, *ASK], [{"type": "text", "text": ASK[0]["content"]}]
    assert name(messages=CHATS[0]) == name(messages=CHATS[0] + later) != name(messages=CHATS[1])
    assert name(input=ASK[0]["content"]) == name(input=ASK + later) != name(input=ASK, instructions="Be brief.")
    assert name(messages=ASK) == name(messages=[{"role": "user", "content": [{**parts[0], "cache_control": {}}]}])
    assert name(prompt="a" * 1024) == name(prompt="a" * 2000) != name(prompt="b" * 1024)
    assert name(messages=CHATS[0], prompt_cache_key="k") == name(messages=CHATS[1], prompt_cache_key="k")
    assert name(messages=[1, {"content": 2}], prompt=3) and conversation_of(b"[]") is conversation_of(b"{") is None


@pytest.mark.slow
def test_the_ray_data_example_answers_every_line(folder, tmp_path):
    prompts = [f"Tide {n} in 東京, " * (1 + n) for n in range(9)] + [""]
    given = [{"id": n, "prompt": p, "day": "2024-01-01", "any": [2**70, "a"][n % 2]} for n, p in enumerate(prompts)]
    rows = [json.dumps(row, ensure_ascii=False) for row in given]
    (tmp_path / "in.jsonl").write_text("\n".join(rows) + "\n", encoding="utf-8")
    example = (sys.executable, ROOT / "examples" / "ray_prompts.py", folder, "in.jsonl", "out", "--max-new-tokens", 3)
    run(*example, cwd=tmp_path, PYTHONPATH=PYTHONPATH, CUDA_VISIBLE_DEVICES="")
    lines = [line for path in (tmp_path / "out").iterdir() for line in path.read_bytes().splitlines()]
    *got, empty = sorted(map(json.loads, lines), key=lambda row: row["id"])
    model, tokenizer = launch.load(launch.Options(str(folder), device="cpu"))
    want = model.generate_batch(tokenizer(prompts[:-1]).input_ids, max_new_tokens=3).values()
    texts = [tokenizer.decode(output.generated_tokens, skip_special_tokens=True) for output in want]
    assert got == [{**row, "answer": text, "error": ""} for row, text in zip(given, texts)]
    assert "is empty" in empty["error"]


def test_the_example_reads_prompts_as_windows_saves_them_and_names_a_bad_line(tmp_path):
    path, line = tmp_path / "in.jsonl", '{"prompt": "東京\u2028"}\n'
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(f"{line} \n{line}", encoding, newline="\r\n")
        assert ray_prompts.read_lines(path) == [line, line]
    for bad in ('{"prompt": "a",}', '{"text": "a"}', '{"prompt": 3}', '{"prompt": "\\ud83d"}', "[]"):
        path.write_text(f"{line}\n{bad}", "utf-8")
        with pytest.raises(ValueError, match="line 3 is not"):
            ray_prompts.read_lines(path)
