"""`hybridlm serve`, started by name and asked by the real openai client."""

import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import openai
import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from hub_upload.stop_strings import StopStrings

from ..core.test_generation import letter_tokenizer
from ..drafting.conftest import rounds  # noqa: F401
from ..drafting.helpers import CONSTANT, with_head
from ..tiny import tiny_model
from .helpers import edit_json, fails

pytestmark = pytest.mark.once
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "


@pytest.fixture(scope="module")
def folder(sources, tmp_path_factory):
    """PLaMo's tokenizer is the one that is written in Python."""
    folder, tokenizer = tmp_path_factory.mktemp("served") / "model", AutoTokenizer.from_pretrained(sources["plamo2"])
    model, tokenizer.chat_template = (
        tiny_model("plamo2", vocab_size=len(tokenizer), tie_word_embeddings=False),
        TEMPLATE,
    )
    model.generation_config.eos_token_id = 2
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    edit_json(folder / "generation_config.json", temperature=1.5)  # without do_sample, so it decodes greedily
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with (folder.parent / "log").open("w+") as log:
        server = subprocess.Popen(
            [Path(sys.executable).with_name("hybridlm"), "serve", str(folder), "--port", "0"],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            cwd=folder.parent,
        )
        try:
            ready = re.fullmatch(
                r"hybridlm: ready, serving .* at (http://127.0.0.1:\d+/v1)\n", server.stdout.readline()
            )
            assert ready, (folder.parent / "log").read_text()
            with ThreadPoolExecutor(1) as reader:
                reader.submit(server.stdout.read)  # the access log
                try:
                    yield openai.OpenAI(base_url=ready[1], api_key="unused", max_retries=0, timeout=60)
                finally:
                    server.terminate()
        finally:
            server.terminate()
            server.wait(30)


def chat(client, folder, text, **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model=str(folder), messages=messages, **{"max_tokens": 12, **options})


def streamed(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def readable(text):
    """Random tokens can be stray bytes, which two decoders replace in different ways."""
    return text.replace("\ufffd", "")


def test_concurrent_and_streamed_chats_equal_generate(client, folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    texts = ["Hello", "How are you today?", "こんにちは", "Hello"]
    with ThreadPoolExecutor(8) as pool:
        whole = pool.map(lambda text: chat(client, folder, text), texts)
        parts = pool.map(lambda text: streamed(chat(client, folder, text, stream=True)), texts)
        for text, answer, stream in zip(texts, whole, parts):
            inputs = tokenizer.apply_chat_template([{"role": "user", "content": text}], return_tensors="pt")
            length = inputs["input_ids"].shape[1]
            tokens = model.generate(**inputs, max_new_tokens=12)[0, length:]
            assert answer.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
            assert readable(stream) == readable(answer.choices[0].message.content)
            assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (length, len(tokens))


def test_stop_strings_seeds_and_temperatures(client, folder):
    def ask(**options):
        return chat(client, folder, "Hello", temperature=1.5, max_tokens=30, **{"seed": 1, **options})

    text = ask().choices[0].message.content
    assert text == ask().choices[0].message.content != ask(seed=2).choices[0].message.content
    greedy = ask(extra_body={"generation_config": '{"do_sample": false}'}).choices[0].message.content
    assert text != greedy == chat(client, folder, "Hello", max_tokens=30).choices[0].message.content
    stop = re.search(r"[^\ufffd]{3}", text[8:])[0]
    answer = ask(stop=["never said", stop]).choices[0]
    assert (answer.message.content, answer.finish_reason) == (text[: text.index(stop)], "stop")
    assert readable(streamed(ask(stop=stop, stream=True))) == readable(answer.message.content)


def test_a_client_that_hangs_up_stops_its_request(client, folder):
    """The answer would go on for hours, so the server falls idle only if it was cancelled."""
    endless = {"max_tokens": 10**6, "extra_body": {"generation_config": '{"eos_token_id": -1}'}}
    with chat(client, folder, "Hello", stream=True, **endless) as stream:
        assert streamed(islice(stream, 8))

    def work():
        return sum(sum(process.cpu_times()[:2]) for process in psutil.Process().children(recursive=True))

    for _ in range(40):
        before = work()
        time.sleep(0.5)
        if work() - before < 0.03:
            return
    pytest.fail("the server is still computing")


def test_bad_requests_are_refused_by_name(client, folder):
    with pytest.raises(
        openai.BadRequestError,
    ) as refusal:
        chat(client, folder, "Hello", top_p=7)
    assert "`top_p` is 7" in refusal.value.response.text
    with pytest.raises(
        openai.BadRequestError,
    ) as refusal:
        chat(client, "another/model", "Hello")
    assert "pinned" in refusal.value.response.text
    assert [model.id for model in client.models.list()] == [str(folder)]


def test_a_taken_port_and_a_missing_folder_are_reported_before_loading(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        fails("another --host or --port", "serve", folder, "--port", taken.getsockname()[1])
    fails("is no folder", "serve", folder / "absent")


@pytest.mark.parametrize("stop", ["lo wor", "にち", "d!", "H"])
def test_a_stop_string_is_never_sent_in_part(stop, folder):
    tokenizer, text = AutoTokenizer.from_pretrained(folder), "Hello world! こんにちは"
    tokens, stops = tokenizer.encode(text, add_special_tokens=False), StopStrings([stop, "lo x"], tokenizer)
    for count in range(1, len(tokens) + 1):
        if not stops.stopped:
            stops.take(tokens[:count], last=False)
        assert text[: text.index(stop)].startswith(tokenizer.decode(stops.tokens))
    assert stops.stopped and tokenizer.decode(stops.tokens) == text[: text.index(stop)]


@pytest.mark.parametrize("drafter", ["lookup", "mtp", "itself"])
def test_the_loader_gives_the_servers_manager_its_drafter(drafter, tmp_path, monkeypatch, rounds):  # noqa: F811
    from hub_upload import server

    model = with_head()
    model.generation_config.update(num_assistant_tokens=7, **CONSTANT)
    for part in (model, letter_tokenizer(32)):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(server.model_manager, "CBGenerateRunner", None)  # the loader replaces it
    loader = server.Loader(device="cpu")
    loader.drafter = str(tmp_path) if drafter == "itself" else drafter
    manager = loader.load_model_and_processor(str(tmp_path))[0].init_continuous_batching()
    manager.start()
    manager.add_request([5, 6, 7], max_new_tokens=4)
    manager.stop()
    assert rounds[0][0] == 7 and (drafter != "itself" or rounds == [(7, [3])])
    want = model.generate_batch([[5, 6, 7]], max_new_tokens=4)["req_0"]
    assert manager.get_result().generated_tokens == want.generated_tokens
