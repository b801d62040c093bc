"""The real server, asked by the publishers' clients, and by a fuzzer."""

import copy
import http.client
import json
import random
import time

import pytest
from pydantic import BaseModel

from modeling.serving import limits

from ..snippets import page, run_python, snippets
from .helpers import ASK, TIDE

CHAT, TEXT, RESPONSES, MESSAGES = (
    f"/v1/{path}" for path in ("chat/completions", "completions", "responses", "messages")
)
ANSWER, ARGUMENTS = "At noon, in 東京.", '{"port": "Brest"}'
FLAT_TIDE = {"type": "function", **TIDE["function"]}
ANTHROPIC_TIDE = {"name": "tide", "input_schema": TIDE["function"]["parameters"]}
pytestmark = pytest.mark.once


class Tide(BaseModel):
    high: bool


@pytest.fixture(scope="module")
def gpt(served):
    from openai import OpenAI

    return OpenAI(base_url=f"{served.url}/v1", api_key=served.key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def claude(served):
    from anthropic import Anthropic

    return Anthropic(base_url=served.url, api_key=served.key, max_retries=0, _strict_response_validation=True)


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_round_over_chat(gpt, streams):
    def ask(messages, **options):
        options.update(
            model="tiny", messages=messages, tools=[{**TIDE, "function": {**TIDE["function"], "strict": True}}]
        )
        if not streams:
            return gpt.chat.completions.create(**options)
        with gpt.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    (choice,) = (first := ask(ASK)).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, call.function.arguments) == ("tool_calls", "tide", ARGUMENTS)
    assert (choice.message.reasoning_content, choice.message.content or None) == ("Look it up.", None)
    second = ask([*ASK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "12"}], logprobs=True)
    (choice,), usage = second.choices, second.usage
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    assert "".join(entry.token for entry in choice.logprobs.content) == f"The table knows.</think>{ANSWER}"
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (5, 1)
    assert usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_round_over_responses(gpt, streams):
    def ask(items, **options):
        options.update(model="tiny", input=items, tools=[FLAT_TIDE], include=["reasoning.encrypted_content"])
        if not streams:
            return gpt.responses.create(**options)
        with gpt.responses.stream(**options) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        said = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert said == events[-1].response.output_text
        return events[-1].response

    thought, call = ask(ASK).output
    assert (thought.content[0].text, call.name, call.arguments) == ("Look it up.", "tide", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "12"}
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    answers = [ask([*ASK, *reasoning, call, result]) for reasoning in ([thought], [opaque], [])]
    assert {(answer.output_text, answer.status) for answer in answers} == {(ANSWER, "completed")}
    assert answers[0].usage.input_tokens == answers[1].usage.input_tokens > answers[2].usage.input_tokens
    scores = ask([*ASK, call, result], top_logprobs=2).output[1].content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in scores] == [("At noon", 2), (", in 東京.", 2)]
    cut = ask(ASK, max_output_tokens=4)
    assert (cut.incomplete_details.reason, [item.type for item in cut.output]) == ("max_output_tokens", ["reasoning"])


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_round_over_messages(claude, streams):
    def ask(messages, **options):
        options = {"model": "tiny", "max_tokens": 50, "messages": messages, "tools": [ANTHROPIC_TIDE], **options}
        if not streams:
            return claude.messages.create(**options)
        with claude.messages.stream(**options) as stream:
            return stream.get_final_message()

    thought, call = (first := ask(ASK)).content
    assert (thought.thinking, call.input, first.stop_reason) == ("Look it up.", {"port": "Brest"}, "tool_use")
    count = claude.messages.count_tokens(model="tiny", messages=ASK, tools=[ANTHROPIC_TIDE]).input_tokens
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == count
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "12"}]}
    chat = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    answer, stopped = ask(chat), ask(chat, stop_sequences=["京"])
    assert (answer.content[1].text, answer.stop_reason, answer.usage.output_tokens) == (ANSWER, "end_turn", 5)
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (ANSWER[:-2], "stop_sequence", "京")
    assert ask(chat, max_tokens=1).stop_reason == "max_tokens"
    assert ask([*chat, {"role": "assistant", "content": "At noon"}]).content[0].text == ", in 東京."


def test_each_client_parses_a_structured_answer(gpt, claude):
    common = {"model": "tiny", "extra_body": {"thinking_token_budget": 1}}
    answers = [
        gpt.chat.completions.parse(messages=ASK, response_format=Tide, **common).choices[0].message.parsed,
        gpt.responses.parse(input="When?", text_format=Tide, **common).output_parsed,
        claude.messages.parse(messages=ASK, max_tokens=99, output_format=Tide, **common).parsed_output,
    ]
    assert all(isinstance(answer, Tide) for answer in answers)


def test_the_agent_of_the_docs_runs_its_tool_over_both_apis(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = snippets(page("docs/server.md"), "python")
    code = (
        code.replace("http://127.0.0.1:8000", served.url).replace("my-finetune", "tiny").replace("unused", served.key)
    )
    assert "OpenAIResponsesModel" in code
    for model in ("OpenAIResponsesModel", "OpenAIChatCompletionsModel"):
        result = run_python(code.replace("OpenAIResponsesModel", model))["result"]
        outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
        assert (outputs, result.final_output) == (["High tide in Brest is at 12:04."], ANSWER)


def test_completions_take_lists_and_echo_their_scores(served):
    ids = served.ask("/tokenize", {"prompt": "a東At noon"})[1]["tokens"]
    body = {"prompt": [ids, "a東At noon"], "n": 2, "echo": True, "logprobs": 2, "max_tokens": 1}
    answer = served.ask(TEXT, body)[1]
    assert [(c["index"], c["text"]) for c in answer["choices"]] == [(i, "a東At noon, in 東京.") for i in range(4)]
    scores = answer["choices"][3]["logprobs"]
    assert scores["text_offset"] == [0, 1, 2, 2, 2, 9] and scores["tokens"][1] == "bytes:\\xe6"
    assert scores["token_logprobs"][0] is None and scores["token_logprobs"][-1] == max(
        scores["top_logprobs"][-1].values()
    )
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (10, 4)
    alone = served.ask(TEXT, {**body, "max_tokens": 0})[1]["choices"][0]
    assert (alone["text"], len(alone["logprobs"]["tokens"]), alone["finish_reason"]) == ("a東At noon", 5, "length")
    assert served.ask("/detokenize", {"tokens": ids})[1] == {"prompt": "a東At noon"}


def test_each_setting_has_its_effect(served):
    def texts(**body):
        return [c["text"] for c in served.ask(TEXT, {"prompt": "</think>", "max_tokens": 6, **body})[1]["choices"]]

    _, tokyo, letter = served.ask("/tokenize", {"prompt": f"{ANSWER}x"})[1]["tokens"]
    assert texts() == [ANSWER] and texts(stop_token_ids=[tokyo]) == ["At noon"]
    assert texts(ignore_eos=True)[0].startswith(f"{ANSWER}Look") and texts(min_tokens=3)[0].startswith(f"{ANSWER}Look")
    assert texts(ignore_eos=True, stop="<|im_end|>") == [ANSWER]
    assert texts(logit_bias={letter: 100}) == ["x" * 6]
    flat = {"prompt": "x", "logit_bias": {served.ask("/tokenize", {"prompt": "Look it up."})[1]["tokens"][0]: -100}}
    drawn = texts(**flat, temperature=1, seed=1, n=3)
    assert len(set(drawn)) == 3 and drawn == texts(**flat, temperature=1, seed=1, n=3) != texts(
        **flat, temperature=1, n=3
    )
    flat["logit_bias"][letter] = 1
    for cut in ({"top_k": 1}, {"top_p": 0}, {"min_p": 0.9}):
        assert texts(**flat, **cut, temperature=1) == ["x" * 6]
    for penalty in ({"presence_penalty": 2}, {"frequency_penalty": 2}):
        assert texts(**flat, **penalty)[0].count("x") == 1


@pytest.mark.parametrize("length", [{}, {"max_tokens": 10**9}])
def test_an_answer_ends_with_the_context(served, length):
    answer = served.ask(TEXT, {"prompt": [5] * 1995, "ignore_eos": True, **length})[1]
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (2000, "length")


def test_the_key_guards_all_but_health(served, gpt, claude):
    assert [model.id for client in (gpt, claude) for model in client.models.list()] == ["tiny", "tiny"]
    assert served.ask("/health", key="")[0] == 200
    for path, body in [("/metrics", None), ("/v1/models", None), ("/tokenize", {"prompt": "a"}), (CHAT, {})]:
        assert served.ask(path, body, key="sesam")[1]["error"]["code"] == "invalid_api_key"
    assert served.ask(MESSAGES, {}, key="")[1]["error"]["type"] == "authentication_error"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = [
    (CHAT, {"messages": IMAGE}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": "x" * 4_000_000}]}, "maximum context length is 2000"),
    (CHAT, {"messages": ASK * (limits.MAX_MESSAGES + 1)}, "limit is 16,384"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"n": limits.MAX_N + 1}, "`n`"),
    (CHAT, {"temperature": True}, "temperature"),
    (CHAT, {"stop": ["a"] * (limits.MAX_STOPS + 1)}, "stop"),
    (CHAT, {"stop": ""}, "stop"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"store": True}, "store"),
    (CHAT, {"metadata": nested(limits.MAX_DEPTH)}, "nested"),
    (TEXT, {"prompt": [10**30]}, "prompt"),
    (TEXT, {"prompt": "", "stream": True}, "prompt"),
    (TEXT, {"suffix": "a"}, "suffix"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "media"),
    (MESSAGES, {"thinking": {"type": "enabled", "display": "omitted"}}, "thinking.display"),
]


@pytest.mark.parametrize(("path", "fields", "named"), REFUSED, ids=[named for *_, named in REFUSED])
def test_a_bad_field_is_named(served, path, fields, named):
    status, answer = served.ask(
        path, {**{TEXT: {"prompt": "a"}, RESPONSES: {"input": "a"}}.get(path, {"messages": ASK}), **fields}
    )
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error") and named in answer["error"]["message"]


def test_bodies_that_are_no_request(served):
    bodies = [b"", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 10**6, b" " * (limits.MAX_BODY_BYTES + 1)]
    assert [served.ask(TEXT, body)[0] for body in bodies] == [400] * 5 + [413]
    assert served.ask(TEXT, {"model": "other", "prompt": "a"})[1]["error"]["code"] == "model_not_found"
    assert served.ask("/reset", {})[0] == 404
    assert served.ask(TEXT, b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 1}')[0] == 200


def test_a_long_chain_of_references_does_not_overflow_the_stack(served):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(8000)}
    schema = {"$ref": "#/$defs/0", "$defs": {**links, "8000": {"const": 7}}}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    answer = served.ask(CHAT, {"messages": ASK, "reasoning_effort": "none", "response_format": wanted})[1]
    assert answer["choices"][0]["message"]["content"] == "7"


def test_a_client_that_hangs_up_frees_its_slots(served):
    names = ['finished_total{reason="abort"}', "num_requests_running", "num_requests_waiting"]
    before = served.metric(names[0])
    with served.open(TEXT, {"prompt": "a", "ignore_eos": True, "stream": True, "n": 3}) as stream:
        assert stream.readline().startswith(b"data: ")
    for streams in (True, False):  # these hang up before any answer
        body = json.dumps({"prompt": "a", "ignore_eos": True, "stream": streams})
        connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
        connection.request("POST", TEXT, body, {"x-api-key": served.key})
        connection.close()
    deadline = time.time() + 30
    while time.time() < deadline and (state := [served.metric(name) for name in names]) != [before + 5, 0, 0]:
        time.sleep(0.02)
    assert state == [before + 5, 0, 0]


CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
SCHEMA = {"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}, {"enum": ["b", 1]}]}}, "required": ["a"]}
SHARED = {
    "temperature": 1,
    "top_p": 0.9,
    "top_k": 3,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "stream": False,
    "seed": 1,
}
SHARED.update(
    logit_bias={"5": 1}, stop_token_ids=[7], ignore_eos=False, min_tokens=0, model="tiny", frequency_penalty=1
)
CHATTY = {**SHARED, "chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 1}
SEEDS = {
    TEXT: {**SHARED, "prompt": ["a", [1, 2]], "max_tokens": 2, "echo": True, "logprobs": 1, "stop": ["b"], "n": 2},
    CHAT: {
        **CHATTY, "max_tokens": 3, "logprobs": True, "top_logprobs": 1, "reasoning_effort": "low",
        "messages": [*ASK, {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [CALL]},
                     {"role": "tool", "tool_call_id": "a", "content": "b"}],
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA, "strict": True}}],
        "tool_choice": "auto", "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "continue_final_message": False, "stream_options": {"include_usage": True},
    },
    RESPONSES: {
        **CHATTY, "max_output_tokens": 3, "instructions": "a", "include": ["message.output_text.logprobs"],
        "input": [*ASK, {"type": "reasoning", "encrypted_content": "YQ=="},
                  {"type": "function_call", "call_id": "a", **CALL["function"]},
                  {"type": "function_call_output", "call_id": "a", "output": "b"}],
        "tools": [{**FLAT_TIDE, "parameters": SCHEMA}], "tool_choice": {"type": "function", "name": "tide"},
    },
    MESSAGES: {
        **CHATTY, "max_tokens": 3, "system": [{"type": "text", "text": "a"}], "stop_sequences": ["b"],
        "messages": [*ASK,
                     {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "b", "input": {}}]},
                     {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]}],
        "tools": [ANTHROPIC_TIDE], "tool_choice": {"type": "any"}, "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/tokenize": {"messages": ASK, "tools": [TIDE], "add_generation_prompt": False, "return_token_strs": True},
}  # fmt: skip
ODD = [None, True, False, 0, -1, 1, 1e-40, 1e308, "", "assistant", "<|im_end|>", "\0東", "#", [], [[]], [None], {}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if not str(key).startswith("max_"):  # an answer without a length would take too long
            yield value, key
            yield from places(value[key])


def mutated(rng, seed):
    body = json.loads(json.dumps(seed))
    for _ in range(rng.choice([1, 1, 2])):
        owner, key = rng.choice(list(places(body)))
        owner[key] = copy.deepcopy(rng.choice([*ODD, SCHEMA, 2**70, "string", "object"]))
        if rng.random() < 0.1:
            del owner[key]
    return {**body, "stream": True} if "stream" in body and rng.random() < 0.3 else body


@pytest.mark.parametrize("path", SEEDS)
def test_no_mutation_of_a_request_gives_status_500(served, path):
    rng, statuses = random.Random(0), set()
    assert served.ask(path, SEEDS[path])[0] == 200
    for _ in range(120):
        status, answer = served.ask(path, body := mutated(rng, SEEDS[path]))
        assert status in (200, 400, 404) and "server_error" not in str(answer), (body, answer)
        statuses.add(status)
    assert statuses >= {200, 400}
