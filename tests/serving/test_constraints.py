"""Schemas, required calls and thinking budgets, on random models that would otherwise write noise."""

import json
import random

import jsonschema
import numpy as np
import pytest

from modeling.serving.limits import RequestError

from ..drafting.conftest import rounds  # noqa: F401
from .formats import FORMATS, WITHOUT_REASONING, end_of, tokenizer_for, tool, written
from .helpers import calls_of, complete, idle_service, replay, running, whole, writer_for

PROPERTIES = {
    "port": {"type": "string", "maxLength": 4},
    "kind": {"enum": ["high", "löw"]},
    "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
    "exact": {"type": ["boolean", "null"]},
}
DEFINITIONS = {"$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}}}
TOOLS = [tool("tide", PROPERTIES, strict=True, **DEFINITIONS), tool("wait", {}, strict=True)]
SCHEMAS = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}
FORMAT = {"type": "json_schema", "json_schema": {"name": "tide", "schema": SCHEMAS["tide"]}}
NAMED = {"type": "function", "function": {"name": "tide"}}


def allowed(mask, tokens):
    return np.flatnonzero(np.unpackbits(mask(tokens).view(np.uint8), bitorder="little")).tolist()


def accepts(name, answer, **body):
    mask = writer_for(idle_service(name), **body).choices[0].mask
    tokens = tokenizer_for(name).encode(answer + end_of(name), add_special_tokens=False)
    return all(token in allowed(mask, tokens[:place]) for place, token in enumerate(tokens))


def check(choice, body):
    calls = calls_of(choice["message"])
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop"), choice
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])
    if not calls:
        assert "tool_choice" not in body, choice
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMAS["tide"])
    assert body.get("tool_choice") != NAMED or [name for name, _ in calls] == ["tide"]


@pytest.mark.parametrize("name", FORMATS)
def test_any_walk_through_the_masks_gives_what_was_asked_for(name):
    """Like drafts, some tokens are taken back."""
    rng, both = random.Random(0), {"tools": TOOLS, "response_format": FORMAT}
    bodies = [{"response_format": FORMAT}, both, *({"tools": TOOLS, "tool_choice": c} for c in ("required", NAMED))]
    for body in bodies * 3:
        writer, tokens = writer_for(idle_service(name), thinking_token_budget=rng.randrange(4), **body), []
        (choice,) = writer.choices
        while not choice.end_tokens.intersection(tokens[-1:]):
            if rng.random() < 0.2:
                drafts = list(tokens)
                while len(drafts) < len(tokens) + 3 and not choice.end_tokens.intersection(drafts[-1:]):
                    drafts.append(rng.choice(allowed(choice.mask, drafts)))
            choice.mask.prepare([(choice.mask, tokens)])
            tokens.append(rng.choice(allowed(choice.mask, tokens)))
            assert len(tokens) < 3000
        check(whole(writer, replay(choice, [tokens]))["choices"][0], body)


@pytest.mark.parametrize("name", FORMATS)
def test_the_grammar_takes_a_call_as_the_model_writes_it_and_no_wrong_one(name):
    tools = [tool("tide", {"port": {"type": "string"}, "day": {"type": "integer"}, "all": {"type": "boolean"}}, True)]

    def answer(content="", **changes):
        text = written(name, "Hm <.", content, [("tide", {"port": "3\n 東", "day": 3, "all": True, **changes})] * 2)
        if name == "jamba_1_5":  # without the indentation, and so as in its template
            text = (
                f" {content}<tool_calls>[\n{json.dumps(json.loads(text[text.index('[') : -13]))[1:-1]}\n]</tool_calls>"
            )
        return text.replace("\\u6771", "東").replace("\n\n\n", "\n").replace("\n\n\n", "\n")

    assert accepts(name, answer("One moment."), tools=tools)
    assert accepts(name, answer(), tools=tools, tool_choice="required")
    assert not accepts(name, answer("One moment."), tools=tools, tool_choice="required")
    assert not accepts(name, answer(day="x"), tools=tools)
    assert not accepts(name, answer(), tools=tools, tool_choice="none")
    assert accepts(name, written(name, "Hm.", "At noon.", []), tools=tools, tool_choice="none")


def test_white_space_is_bounded():
    body = {"response_format": {"type": "json_object"}}
    assert accepts("nemotron_3", 'Hm.</think>\n\n{"a": [1, 2]}', **body)
    for answer in ('Hm.</think>{"a":    1}', "Hm.</think>\n\n\n\n{}", "Hm.</think>{}\n\n\n", "Hm."):
        assert not accepts("nemotron_3", answer, **body)


@pytest.mark.parametrize("name", ["nemotron_3", "kimi_k3", "plamo", "jamba_1_5"])
def test_drafts_change_no_constrained_answer(name, rounds):  # noqa: F811
    body = {"tools": TOOLS, "response_format": FORMAT, "parallel_tool_calls": False, "thinking_token_budget": 5}
    answers = []
    for drafter in (None, "lookup"):
        with running(name, drafter=drafter) as service:
            answer = complete(service, n=3, temperature=1, seed=1, max_tokens=400, **body)
        for choice in answer["choices"]:
            check(choice, body)
            assert bool(choice["message"].get("reasoning_content")) == (name not in WITHOUT_REASONING)
        answers.append([(choice["message"]["content"], calls_of(choice["message"])) for choice in answer["choices"]])
    assert answers[0] == answers[1] and rounds


@pytest.mark.parametrize("name", ["nemotron_3", "nano_2", "kimi_k3"])
def test_a_budget_closes_the_reasoning_and_the_answer_follows(name):
    letter = tokenizer_for(name).convert_tokens_to_ids("x")
    with running(name) as service:
        answer = complete(service, thinking_token_budget=4, max_tokens=30, logit_bias={letter: 100})
    message = answer["choices"][0]["message"]
    assert (message["reasoning_content"], set(message["content"])) == ("xxxx", {"x"})
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nothing"},
        {"$ref": "other.json"},
        {"type": "array", "uniqueItems": True},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"enum": [str(number) * 20 for number in range(10_000)]},
        {"properties": {str(number): {} for number in range(2001)}},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(RequestError, match="`response_format`"):
        writer_for(idle_service("nemotron_3"), response_format={**FORMAT, "json_schema": {"schema": schema}})
