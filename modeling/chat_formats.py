"""How each chat template marks reasoning and tool calls, and transformers' response template for that format.

The chat template decides, since Nemotron-H and Jamba each have two formats under one model type.
"""

import re
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class CallFormat:
    """begin, end: the markers around one call, or around all calls if `body` is "list".

    body: how the text between them is written: "xml", "json", "list", "kimi" or "k3".
    before, after: the markers around a turn's calls.
    """

    body: str
    begin: str
    end: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


@dataclass(frozen=True)
class ChatFormat:
    """reasons: whether the model is known to reason. Any other may still begin its answer with `think_begin`.

    call_ends_reasoning: whether a call may begin without `think_end` before it.
    padded: whether white space sets the markers apart from the text, and so is no part of the text.
    """

    calls: CallFormat | None = None
    reasons: bool = False
    think_begin: str = "<think>"
    think_end: str = "</think>"
    answer_begin: str = ""
    call_ends_reasoning: bool = False
    padded: bool = True

    @property
    def framing(self) -> tuple[str, ...]:
        """The markers that only frame the answer and the calls."""
        around = (*self.calls.before, *self.calls.after) if self.calls else ()
        return (*around, self.answer_begin) if self.answer_begin else around

    @property
    def markers(self) -> tuple[str, ...]:
        """All that an assistant's turn may hold."""
        calls = (self.calls.begin, self.calls.end) if self.calls else ()
        inner = (KIMI_ARGUMENTS,) if self.calls and self.calls.body == "kimi" else ()
        return (self.think_begin, self.think_end, *calls, *inner, *self.framing)


KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
NEMOTRON_3 = ChatFormat(CallFormat("xml", "<tool_call>", "</tool_call>"), call_ends_reasoning=True)
NEMOTRON_NANO_2 = ChatFormat(CallFormat("list", "<TOOLCALL>", "</TOOLCALL>"))
JAMBA_1_5 = ChatFormat(CallFormat("list", "<tool_calls>", "</tool_calls>"))
HERMES = ChatFormat(CallFormat("json", "<tool_call>", "</tool_call>"))
KIMI_LINEAR = ChatFormat(
    CallFormat(
        "kimi",
        "<|tool_call_begin|>",
        "<|tool_call_end|>",
        before=("<|tool_calls_section_begin|>",),
        after=("<|tool_calls_section_end|>",),
    ),
    padded=False,
)
KIMI_K3 = ChatFormat(
    CallFormat(
        "k3",
        "<|open|>call",
        "<|close|>call<|sep|>",
        before=("<|close|>response<|sep|>", "<|open|>tools<|sep|>"),
        after=("<|close|>tools<|sep|>", "<|close|>message<|sep|>"),
    ),
    reasons=True,
    think_begin="<|open|>think<|sep|>",
    think_end="<|close|>think<|sep|>",
    answer_begin="<|open|>response<|sep|>",
    padded=False,
)
# The first format whose signs all stand in a template is that template's.
_SIGNS = (
    (("<|open|>", "<|sep|>"), KIMI_K3),
    (("<|tool_call_begin|>",), KIMI_LINEAR),
    (("<TOOLCALL>",), NEMOTRON_NANO_2),
    (("<tool_call>", "<function="), NEMOTRON_3),
    (("<tool_calls>",), JAMBA_1_5),
    (("<tool_call>",), HERMES),
)
_SIGNATURE = "(?#hybridlm)"  # a comment in a pattern of each response template that we make
# A sign in the template, then what begins an assistant's turn and what ends it.
_TURNS = (
    ("<|open|>", '<|open|>message role="assistant"<|sep|>', "<|end_of_msg|>"),
    ("<|im_middle|>", "<|im_assistant|>assistant<|im_middle|>", "<|im_end|>"),
    ("<|im_start|>", "<|im_start|>assistant\n", "<|im_end|>"),
    ("<SPECIAL_11>", "<SPECIAL_11>Assistant\n", "<SPECIAL_12>"),
    ("<|bom|>", "<|assistant|>", "<|eom|>"),
    ("<|end|>", "<|assistant|>", "<|end|>"),
)


def template_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """The text of all its chat templates."""
    template = tokenizer.chat_template
    return "\n".join(template.values()) if isinstance(template, dict) else template or ""


def chat_format(template: str) -> ChatFormat:
    found = next((format for signs, format in _SIGNS if all(sign in template for sign in signs)), ChatFormat())
    is_phi = "<|assistant|>" in template and "<|end|>" in template  # its template leaves `<think>` to the model
    return replace(found, reasons=True) if "think>" in template or is_phi else found


def turn_markers(template: str) -> tuple[str, str] | None:
    """What begins an assistant's turn and what ends it, if they are known."""
    return next(((begin, end) for sign, begin, end in _TURNS if sign in template), None)


def end_of_turn(template: str) -> str:
    """The marker that ends an assistant's turn, or "" if it is unknown. A base model's config does not list it."""
    return (turn_markers(template) or ("", ""))[1]


def is_publishers(parsing: object) -> bool:
    """Whether a saved response template is to stay. One of ours is made anew, as the chat template may have changed."""
    return bool(parsing) and _SIGNATURE not in str(parsing)


def add_response_template(tokenizer: PreTrainedTokenizerBase) -> None:
    if not is_publishers(tokenizer.response_template):
        tokenizer.response_template = response_template(template_text(tokenizer), tokenizer.eos_token)


def response_template(template: str, eos_token: str | None) -> dict[str, object] | None:
    """What `tokenizer.parse_response` needs. None if the chat template has nothing to parse, or unknown turns."""
    format, turn = chat_format(template), turn_markers(template)
    if turn is None or not (format.calls or format.reasons):
        return None
    gap, lead = (r"\s*", r"(?:\s*\n| (?! ))?") if format.padded else ("", "")
    ends = [*format.framing, turn[1], *filter(None, [eos_token])]
    think_end = re.escape(format.think_end) + lead
    if format.calls and format.call_ends_reasoning:
        think_end += rf"|(?={re.escape(format.calls.begin)}\s*<function=)"
    text = {"content": "text", "content_args": {"strip": False}}
    fields: dict[str, object] = {
        "reasoning_content": {
            **text,
            "open_pattern": _SIGNATURE + gap + re.escape(format.think_begin) + lead,
            "close_pattern": f"{gap}(?:{think_end})|{re.escape(turn[1])}",
        },
        "content": {
            **text,
            "close_pattern": f"{gap}(?:{'|'.join(map(re.escape, ends))}){gap}" + r"|\A (?! )" * format.padded,
            "repeats": True,
            "join": "",
        },
    }
    if format.calls:
        fields["tool_calls"] = _calls_field(format.calls, gap)
    return {"defaults": {"role": "assistant", "content": ""}, "start_anchor": turn[0], "fields": fields}


def _calls_field(calls: CallFormat, gap: str) -> dict[str, object]:
    """A call opens only if its end is in sight, since transformers would also report one that was cut off."""
    end, head, name, arguments = re.escape(calls.end), "", "{name}", "{content}"
    field: dict[str, object] = {"content": "json", "repeats": True}
    if calls.body == "xml":
        head, end = r"\s*<function=(?P<name>[^>\n]+)>", rf"</function>\s*{end}"
        # The template sets one newline on each side of a value. Only the tool's schema can give the value a type.
        pattern = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
        field.update(content="xml-inline", content_args={"tag_pattern": pattern})
    elif calls.body == "k3":
        head = r' tool="(?P<name>[^"]+)"[^<]*<\|sep\|>'
        pattern = r'<\|open\|>argument key="(?P<key>[^"]*)" type="(?P<type>\w+)"<\|sep\|>(?P<value>.*?)'
        typed = {kind: {"name": "json"} for kind in ("number", "integer", "boolean", "null", "object", "array")}
        settings = {
            "tag_pattern": pattern + r"<\|close\|>argument<\|sep\|>",
            "value_parser_by": {"group": "type", "parsers": typed},
        }
        field.update(content="xml-inline", content_args=settings)
    elif calls.body == "kimi":
        head = rf"\s*(?P<id>functions\.(?P<name>[^\s<]+):\d+)\s*{re.escape(KIMI_ARGUMENTS)}"
    elif calls.body == "list":
        arguments = "{arguments}"
        field.update(repeats=False, transform_each=True)
    else:
        name, arguments = "{content.name}", "{content.arguments}"
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        **field,
        "open_pattern": f"{gap}{re.escape(calls.begin)}{head}(?=.*?{end})",
        "close_pattern": end + gap,
        "transform": {"id": "{id}", **call} if calls.body == "kimi" else call,
    }
