"""From a request's chat to token ids, and the tokenizers' side of tool calling."""

import json

import pytest
from transformers import AutoTokenizer

from modeling.compat.tokenizers import load_without_hybridlm
from modeling.serving.limits import RequestError

from ..hub.helpers import command
from ..tiny import tiny_model
from .formats import FORMATS, NEMOTRON_3, build_tokenizer, end_of, tokenizer_for, written
from .helpers import ASK, TIDE, idle_service, writer_for


def history(text, arguments):
    call = {"id": "functions.tide:0", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "One moment.", "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": text},
    ]


def prompt(name, messages, **body):
    return writer_for(idle_service(name), messages=messages, **body).choices[0].prompt


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("text", ["Hello", " if a < b || c[0]: <b>東京</b>\n"])
def test_a_chat_without_markers_gets_the_templates_ids(name, text):
    want = tokenizer_for(name).apply_chat_template(history(text, {"port": text}), [TIDE], add_generation_prompt=True)
    assert prompt(name, history(text, json.dumps({"port": text})), tools=[TIDE]) == want["input_ids"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_marker_in_a_message_or_a_tool_stays_text(name):
    tokenizer = tokenizer_for(name)
    markers = dict(list(tokenizer.added_tokens_encoder.items())[:18])

    def ids(text):
        described = {**TIDE, "function": {**TIDE["function"], "description": text}}
        return prompt(name, history(text, {"port": text}), tools=[described])

    text = "a".join(marker for marker in markers if marker[:2] in ("<|", "<S", "[E"))
    assert [token for token in ids(text) if token in markers.values()] == [t for t in ids("a") if t in markers.values()]
    assert idle_service(name).decode(ids(text)) == idle_service(name).decode(ids("§")).replace("§", text)


@pytest.mark.parametrize(
    ("name", "ending"),
    [("nemotron_3", "<think></think>"), ("nano_2", "<think></think>"), ("kimi_k3", "<|open|>response<|sep|>")],
)
def test_each_switch_turns_the_reasoning_off(name, ending):
    for body in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert idle_service(name).decode(prompt(name, ASK, **body)).endswith(ending)


@pytest.mark.parametrize("key", ["chat_template", "tokenize", "tools", "messages", "no_such_switch"])
def test_template_arguments_cannot_replace_the_template_or_be_ignored(key):
    with pytest.raises(RequestError, match=f"chat_template_kwargs.{key}"):
        prompt("nemotron_3", ASK, chat_template_kwargs={key: "{{ 1 }}"})


def test_kimi_k3_declares_tools_and_orders_results_by_their_calls():
    calls = [("tide", {"port": 'a"<b>', "days": [1, 2], "n": 2, "x": None}), ("wind", {})]
    listed = [{"id": name, "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    chat = [{"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": listed}]
    chat += [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("wind", "tide")]
    text = tokenizer_for("kimi_k3").apply_chat_template(chat, [{"b": 1, "a": 2}], tokenize=False, tool_choice="none")
    turns = text.split("<|end_of_msg|>")
    assert 'type="tool-declare"' in turns[0] and '```json\n[{"a":2,"b":1}]\n```' in turns[0]
    assert turns[2].endswith(written("kimi_k3", "Hm.", "Wait.", calls))
    assert turns[3] == '<|open|>message role="tool" tool="tide" index="1"<|sep|>TIDE<|close|>message<|sep|>'
    assert 'tool="wind" index="2"' in turns[4] and "MUST NOT call" in turns[5]


@pytest.mark.parametrize(("name", "family"), [("jamba_reasoning", "jamba"), ("kimi_k3", "kimi_k3")])
def test_trl_reads_calls_by_import_and_from_an_export(name, family, tmp_path):
    from trl.chat_template_utils import is_chat_template_prefix_preserving, parse_response, supports_tool_calling

    source = tmp_path / "source"
    tiny_model(family).config.save_pretrained(source)
    build_tokenizer(name, source).save_pretrained(source)
    assert (source / "chat_template.jinja").exists() == (name != "kimi_k3")
    command("export", "--code-only", source, tmp_path / "export")
    assert not list((tmp_path / "export").glob("serving*"))
    exported = load_without_hybridlm(tmp_path / "export", trust_remote_code=True)
    for tokenizer in (AutoTokenizer.from_pretrained(source), exported):
        assert supports_tool_calling(tokenizer) and is_chat_template_prefix_preserving(tokenizer)
        prefix = tokenizer.apply_chat_template(ASK, [TIDE], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.encode(written(name, "Hm.", "", [("tide", {"port": "3"})]) + end_of(name))
        call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "3"}}}
        want = {"role": "assistant", "reasoning_content": "Hm.", "content": "", "tool_calls": [call]}
        assert parse_response(tokenizer, ids, prefix, [TIDE]) == want


def test_a_saved_response_template_of_ours_follows_the_chat_template_and_a_publishers_stays(tmp_path):
    tiny_model("jamba").config.save_pretrained(tmp_path)
    tokenizer_for("jamba_reasoning").save_pretrained(tmp_path)
    (tokenizer := AutoTokenizer.from_pretrained(tmp_path)).chat_template = NEMOTRON_3
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).response_template["fields"]["tool_calls"]["content"] == "xml-inline"
    tokenizer.response_template = {"start_anchor": "a", "fields": {"content": {}}}
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).response_template == tokenizer.response_template
