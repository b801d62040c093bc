"""From tokens to reasoning, content and calls, in each format, however the tokens arrive."""

import json
import random

import pytest

from modeling.chat_formats import response_template, template_text

from .formats import FORMATS, WITHOUT_REASONING, end_of, tokenizer_for, tool, written
from .helpers import ASK, calls_of, idle_service, replay, whole, writer_for

TYPES = {"code": "string", "count": "integer", "ratio": "number", "force": "boolean", "rows": "array", "map": "object"}
PROPERTIES = {**{key: {"type": kind} for key, kind in TYPES.items()}, "note": {"type": ["integer", "null"]}}
TOOLS = [tool("edit", PROPERTIES), tool("wait", {})]
WORDS = [
    "a",
    "tide",
    " ",
    "\n",
    "<",
    "</",
    "<b>",
    "東京",
    "😀",
    "é",
    '"',
    "\\",
    "{",
    "]",
    "</thin",
    "<tool",
    "3",
    "True",
]
STRINGS = ["3", "True", "None", "", "    indented\n\n", '{"a": 1}', "</tool_call>", "</TOOLCALL>", "</tool_calls>"]


def text(rng):
    return "x" + "".join(rng.choices(WORDS, k=rng.randrange(8))) + "."


def random_answer(rng, name, strings=STRINGS):
    def call():
        values = [rng.choice([text(rng), *strings]), 3, 0.5, rng.random() < 0.5, [1, text(rng)], {"k": None}, None]
        return rng.choice([("wait", {}), ("edit", dict(rng.sample(list(zip(PROPERTIES, values)), 4)))])

    calls = [call() for _ in range(rng.randrange(3))]
    return "" if name in WITHOUT_REASONING else text(rng), "" if calls and rng.random() < 0.5 else text(rng), calls


def encode(name, answer, end=True):
    return tokenizer_for(name).encode(answer + end_of(name) * end, add_special_tokens=False)


def cut(rng, tokens):
    cuts = sorted(rng.sample(range(1, len(tokens)), rng.randrange(len(tokens))))
    return [tokens[start:end] for start, end in zip([0, *cuts], [*cuts, None])]


def parsed(name, runs, reason="stop", **body):
    writer = writer_for(idle_service(name), **{"tools": TOOLS, **body})
    answer = whole(writer, replay(writer.choices[0], runs, reason))
    return {**answer["choices"][0], **answer["usage"]}


def streamed(name, runs, reason="stop", **body):
    writer = writer_for(idle_service(name), **{"tools": TOOLS, **body})
    lines = b"".join(map(writer.events, replay(writer.choices[0], runs, reason))).split(b"\n\n")[:-1]
    deltas = [json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"] for line in lines]
    texts = ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")]
    return (*texts, [call for delta in deltas for call in calls_of(delta)])


def parts_of(message):
    return message.get("reasoning_content", ""), message["content"] or "", calls_of(message)


@pytest.mark.parametrize("name", FORMATS)
def test_a_stream_cut_at_random_equals_the_whole_answer(name):
    rng = random.Random(0)
    for _ in range(25):
        want = random_answer(rng, name)
        tokens = encode(name, written(name, *want))
        choice = parsed(name, [tokens])
        assert parts_of(choice["message"]) == want == streamed(name, cut(rng, tokens))
        assert choice["finish_reason"] == ("tool_calls" if want[2] else "stop")
        assert parsed(name, cut(rng, tokens))["completion_tokens_details"] == choice["completion_tokens_details"]


@pytest.mark.parametrize("name", FORMATS)
def test_any_jumble_of_markers_streams_as_it_reads_whole(name):
    rng, markers = random.Random(1), idle_service(name).prompts.format.markers
    for _ in range(25):
        answer = list(written(name, *random_answer(rng, name)))
        for _ in range(3):
            answer[(at := rng.randrange(len(answer))) : at + rng.randrange(9)] = [rng.choice([*markers, *WORDS])]
        tokens, reason = encode(name, "".join(answer), end=False), rng.choice(["stop", "length"])
        body = rng.choice([{}, {"stop": ["東京", "e."]}, {"tools": None}])
        want = parts_of(parsed(name, [tokens], reason, **body)["message"])
        assert streamed(name, cut(rng, tokens), reason, **body) == want


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_off_is_neither_a_call_nor_content(name):
    answer, calls = (
        written(name, "Hm.", "One moment.", [("edit", {"count": 3})]),
        idle_service(name).prompts.format.calls,
    )
    for end in range(answer.index(calls.begin) + len(calls.begin), answer.index(calls.end) + len(calls.end) - 1, 3):
        choice = parsed(name, [encode(name, answer[:end], end=False)], "length")
        assert (choice["message"]["content"].strip(), calls_of(choice["message"])) == ("One moment.", [])
        assert choice["finish_reason"] == "length"


def test_nemotron_may_call_without_ending_its_reasoning_or_only_mention_a_call():
    answer = written("nemotron_3", "I write <tool_call> next.", "", [("wait", {})]).replace("\n</think>\n\n", "")
    message = parsed("nemotron_3", [encode("nemotron_3", answer)])["message"]
    assert parts_of(message) == ("I write <tool_call> next.", "", [("wait", {})])


def test_a_stray_end_of_reasoning_is_dropped_and_reasoning_can_stand_in_for_content():
    def message(answer, **switches):
        return parsed("nemotron_3", [encode("nemotron_3", answer)], chat_template_kwargs=switches)["message"]

    assert message("Noon.</think>", enable_thinking=False)["content"] == "Noon."
    assert (message("Hm.")["content"], message("Hm.", force_nonempty_content=True)["content"]) == ("", "Hm.")


def test_a_type_behind_a_reference_is_found():
    tools = [tool("edit", {"count": {"$ref": "#/$defs/n"}}, **{"$defs": {"n": {"anyOf": [{"type": "integer"}]}}})]
    tokens = encode("nemotron_3", written("nemotron_3", "Hm.", "", [("edit", {"count": 3})]))
    assert calls_of(parsed("nemotron_3", [tokens], tools=tools)["message"]) == [("edit", {"count": 3})]


@pytest.mark.parametrize("name", ["nemotron_3", "jamba_1_5", "kimi_linear", "plamo"])
def test_a_stop_string_cuts_the_text_and_changes_nothing_before_it(name):
    rng = random.Random(2)
    for _ in range(30):
        answer = text(rng) + text(rng)
        stop = answer[(start := rng.randrange(1, len(answer))) : start + rng.randint(1, 3)]
        body = {"stop": [stop, stop[0] + "\0"], "tools": None, "chat_template_kwargs": {"enable_thinking": False}}
        assert streamed(name, cut(rng, encode(name, answer)), **body)[1] == answer[: answer.index(stop)]


@pytest.mark.parametrize("name", FORMATS)
def test_transformers_parses_the_same_with_our_response_template(name):
    rng, tokenizer = random.Random(3), tokenizer_for(name)
    template = response_template(template_text(tokenizer), tokenizer.eos_token)
    prefix = tokenizer.apply_chat_template(ASK, TOOLS, add_generation_prompt=True, tokenize=False)
    for _ in range(25):
        want = random_answer(rng, name, STRINGS[:6])
        answer = written(name, *want)
        message = tokenizer.parse_response(answer + end_of(name), template, prefix=prefix, tools=TOOLS)
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        assert (message.get("reasoning_content", ""), message["content"], calls) == want
        if len(want[2]) == 1:
            short = answer[: answer.rindex(idle_service(name).prompts.format.calls.end)]
            assert "tool_calls" not in tokenizer.parse_response(short, template, prefix=prefix, tools=TOOLS)
