"""`hybridlm serve` and `hybridlm chat` as processes and commands: their options, their queue and their ends."""

import io
import signal
import socket
import sys

import pytest
from transformers import AutoModelForCausalLM, GenerationConfig

from modeling.core import pretrained
from modeling.serving import launch, terminal

from ..drafting.conftest import rounds  # noqa: F401
from ..drafting.helpers import CONSTANT, block_drafter, with_head
from ..hub.helpers import command, fails, run
from ..snippets import PYTHONPATH
from .formats import tokenizer_for
from .helpers import ASK, complete, random_model, serving

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "ignore_eos": True, "stream": True}
# The server, with an engine that fails on a prompt of three tokens.
FRAGILE = """
from hub_upload.cli import main
from modeling.runtime.batching.scheduler import Scheduler
add = Scheduler.add
Scheduler.add = lambda self, request: 1 / 0 if len(request.prompt) == 3 else add(self, request)
main()
"""


@pytest.mark.slow
@pytest.mark.once
def test_a_full_queue_refuses_and_sigterm_drains(agent):
    with serving(agent, "--max-requests-per-batch", "2", "--max-queue-size", "1", "--drain-seconds", "6") as served:
        endless, short, waiting = (served.open(TEXT, {**ENDLESS, "max_tokens": n}) for n in (None, 300, 2))
        with served.open(TEXT, ENDLESS) as refused:
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        served.process.send_signal(signal.SIGTERM)
        assert all(b'"finish_reason":"length"' in stream.read() for stream in (short, waiting))
        assert b"shutting down" in endless.read()[-300:]
        assert served.process.wait(30) == 0


@pytest.mark.slow
@pytest.mark.once
def test_the_process_fails_with_its_engine(agent):
    with serving(agent, program=("-c", FRAGILE)) as served:
        stream = served.open(TEXT, ENDLESS)
        status, answer = served.ask(TEXT, {"prompt": [1, 2, 3]})
        assert status == 500 and "ZeroDivisionError" in answer["error"]["message"]
        assert served.ask("/health")[0] == 503 and b"server_error" in stream.read()[-300:]
        assert served.process.wait(30) == 1
    assert "The engine has died" in (agent / "log").read_text()


def test_bad_options_are_reported_before_the_weights_load(agent, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "_load_model", lambda *_, **__: pytest.fail("it loaded"))
    (tmp_path / "broken.jinja").write_text("{% if %}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        fails("another --host or --port", "serve", agent, "--port", taken.getsockname()[1])
    fails("is no folder", "serve", agent / "absent")
    fails("key is empty", "serve", agent, "--api-key", "")
    fails("does not render", "serve", agent, "--port", 0, "--chat-template", tmp_path / "broken.jinja")
    fails("absent.jinja", "chat", agent, "--chat-template", tmp_path / "absent.jinja")


def test_the_chat_keeps_its_prefix_and_dims_the_reasoning(agent, tmp_path, monkeypatch, capsys):
    """The template is saved as Windows saves it, and makes the model take each prompt for a tool's result."""
    template = "<tool_response>{% for m in messages %}{{ m.content }}\n\n{% endfor %}<think>"
    (tmp_path / "own.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{'x' * 40}\nAnd tomorrow?\n/reset\ny\n"))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    command("chat", agent, "--chat-template", tmp_path / "own.jinja")
    out, err = capsys.readouterr()
    assert out == "At noon, in 東京.\n" * 3 and err.count("\x1b[2mThe table knows.\x1b[0m") == 3
    assert "[44 tokens in, 0 of" in err and "[63 tokens in, 43 of" in err and "[5 tokens in, 0 of" in err


@pytest.mark.parametrize("name", ["plamo", "kimi_k3", "nano_2"])
def test_an_answer_is_that_of_generate(name):
    model, tokenizer = random_model(name), tokenizer_for(name)
    inputs = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=12, repetition_penalty=1.3)[0, inputs["input_ids"].shape[1] :]
    with launch.running(model, tokenizer, launch.Options(name)) as service:
        message = complete(service, max_tokens=12, repetition_penalty=1.3)["choices"][0]["message"]
    got, want = (
        message.get("reasoning_content") or message["content"],
        tokenizer.decode(tokens, skip_special_tokens=True),
    )
    assert [c for c in got.strip() if " " <= c <= "~"] == [c for c in want.strip() if " " <= c <= "~"] != []


@pytest.mark.parametrize("drafter", ["lookup", "mtp", "itself", "block"])
def test_the_engine_gets_its_drafter(drafter, tmp_path, rounds):  # noqa: F811
    (model := with_head()).generation_config = GenerationConfig(num_assistant_tokens=7, **CONSTANT)
    model.save_pretrained(tmp_path)
    block_drafter(model, block_size=8).save_pretrained(tmp_path / "block")
    folders = {"itself": str(tmp_path), "block": str(tmp_path / "block")}
    options = launch.Options("tiny", drafter=folders.get(drafter, drafter))
    with launch.running(AutoModelForCausalLM.from_pretrained(tmp_path), tokenizer_for("nano_2"), options) as service:
        service.manager.add_request([5, 6, 7], max_new_tokens=4)
        got = service.manager.get_result(timeout=60).generated_tokens
    assert rounds[0][0] == 7 and (drafter != "itself" or rounds == [(7, [3])])
    assert got == model.generate_batch([[5, 6, 7]], max_new_tokens=4)["req_0"].generated_tokens


@pytest.mark.parametrize("name", ["nemotron_3", "kimi_k3"])
def test_a_chat_ends_with_the_templates_turn_even_if_the_config_has_no_end_token(name):
    model, tokenizer = random_model(name), tokenizer_for(name)
    end, model.generation_config.eos_token_id = model.generation_config.eos_token_id, None
    with launch.running(model, tokenizer, launch.Options(name)) as service:
        answer = complete(service, max_tokens=5, logit_bias={end: 100})
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == ("stop", 1)


@pytest.mark.slow
@pytest.mark.once
def test_the_benchmark_runs_on_a_cpu(tmp_path):
    said = run(sys.executable, "-m", "benchmarks.serving", "--tiny", "--rounds", 1, cwd=tmp_path, PYTHONPATH=PYTHONPATH)
    assert "server, a schema on every request:" in said


def test_the_commands_take_narrow_caches(agent, monkeypatch):
    specs = []
    monkeypatch.setattr(
        terminal, "chat", lambda service, *_: specs.extend(service.manager.scheduler.pool.specs.values())
    )
    command("chat", agent, "--mamba-ssm-cache-dtype", "float16")
    command("chat", agent, "--kv-cache-dtype", "fp8")
    assert [spec.narrow for spec in specs] == [True, False, False, True]


def test_the_commands_can_keep_activations_wide(agent, monkeypatch, spy):
    monkeypatch.setattr(terminal, "chat", lambda *_: None)
    called = spy((pretrained, "keep_activations_wide"))
    command("chat", agent)
    command("chat", agent, "--no-fp8-activations")
    assert called == ["keep_activations_wide"]
