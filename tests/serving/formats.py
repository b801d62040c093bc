"""A tokenizer for each chat format, and answers as each model writes them. Only Nemotron-3's template is a real one."""

import json
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from modeling.kimi_linear.tokenization_kimi_linear import TikTokenTokenizer
from modeling.plamo2.tokenization_plamo2 import Plamo2Tokenizer

from ..hub.vocabularies import KIMI_K3_MARKERS, KIMI_LINEAR_MARKERS, write_kimi, write_plamo

NEMOTRON_3 = (Path(find_spec("trl").origin).parent / "chat_templates/nemotron_3_nano.jinja").read_text()
KIMI_CALLS = ["calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end"]


def _template(begin, end, calls, prompt):
    """`calls` writes the list `m.tool_calls`."""
    return (
        f"{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}{{% for m in messages %}}{begin}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


_LIST = "{{ m.tool_calls | map(attribute='function') | list | tojson }}"
_EACH = "{%% for c in m.tool_calls %%}%s{%% endfor %%}"
_THINK = "{{ '<think>\\n' }}"
TEMPLATES = {
    "nemotron_3": NEMOTRON_3,
    "nano_2": _template(
        "<SPECIAL_11>{{ m.role | title }}{{ '\\n' }}",
        "<SPECIAL_12>",
        f"<TOOLCALL>{_LIST}</TOOLCALL>",
        "<SPECIAL_11>Assistant\n{{ '<think></think>' if '/no_think' in messages[-1].content else '<think>\\n' }}",
    ),
    "jamba_1_5": _template(
        "<|bom|><|{{ m.role }}|> ", "<|eom|>", f"<tool_calls>{_LIST}</tool_calls>", "<|bom|><|assistant|>"
    ),
    "jamba_reasoning": _template(
        "<|im_start|>{{ m.role }}{{ '\\n' }}",
        "<|im_end|>",
        _EACH % "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
        f"<|im_start|>assistant\n{_THINK}",
    ),
    "kimi_linear": _template(
        "<|im_user|>{{ m.role }}<|im_middle|>",
        "<|im_end|>",
        _EACH % "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}",
        "<|im_assistant|>assistant<|im_middle|>",
    ),
}
FORMATS = [*TEMPLATES, "kimi_k3", "plamo"]  # PLaMo's tokenizer has no template of its own, and gets Nemotron-3's
ENDS = {"nano_2": "<SPECIAL_12>", "jamba_1_5": "<|eom|>", "kimi_k3": "<|end_of_msg|>", "plamo": "<|plamo:eos|>"}
WITHOUT_REASONING = ("jamba_1_5", "kimi_linear")


def end_of(name):
    return ENDS.get(name, "<|im_end|>")


def byte_level(template, special, added=()):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), '":', '",', '"}', "Ġa", ">Ċ", "</", "Ã©"]
    merges = [tuple(piece) for piece in pieces[256:]]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, eos_token=special[0])


def sentence_piece(template, special):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127)), "▁", "▁a"]
    backend = Tokenizer(models.BPE({p: index for index, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(special)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, eos_token=special[0])


def build_tokenizer(name, folder):
    """The markers of calls are special tokens in some, plain added tokens in others, and several tokens in the rest."""
    if name == "plamo":
        write_plamo(folder)
        tokenizer = Plamo2Tokenizer.from_pretrained(folder)
        tokenizer.chat_template = NEMOTRON_3
    elif name == "kimi_k3":
        write_kimi(folder, markers=KIMI_K3_MARKERS)
        tokenizer = TikTokenTokenizer.from_pretrained(folder)
    elif name == "kimi_linear":
        calls = {11 + index: f"<|tool_{marker}|>" for index, marker in enumerate(KIMI_CALLS)}
        write_kimi(folder, markers={**KIMI_LINEAR_MARKERS, 4: "<|im_assistant|>", **calls})
        tokenizer = TikTokenTokenizer.from_pretrained(folder)
        tokenizer.chat_template = TEMPLATES[name]
    elif name == "jamba_1_5":
        markers = ["<|eom|>", "<|bom|>", "<|user|>", "<|assistant|>", "<tool_calls>", "</tool_calls>"]
        tokenizer = sentence_piece(TEMPLATES[name], markers)
    elif name == "nano_2":
        tokenizer = byte_level(TEMPLATES[name], ["<SPECIAL_12>", "<SPECIAL_11>"])
    else:
        added = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]
        tokenizer = byte_level(TEMPLATES[name], ["<|im_end|>", "<|im_start|>"], added)
    return tokenizer


@cache
def tokenizer_for(name):
    with tempfile.TemporaryDirectory() as folder:
        return build_tokenizer(name, Path(folder))


def _k3(tag, inside, attributes=""):
    return f"<|open|>{tag}{attributes}<|sep|>{inside}<|close|>{tag}<|sep|>"


def _k3_argument(key, value):
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    text = value if isinstance(value, str) else json.dumps(value)
    return _k3("argument", text, f' key="{key}" type="{kinds.get(type(value), "null")}"')


def _xml_parameter(key, value):
    return f"<parameter={key}>\n{json.dumps(value) if isinstance(value, list | dict) else value}\n</parameter>\n"


def written(name, reasoning, content, calls):
    """What the model writes after its prompt, without the end token. `calls` are pairs of a name and arguments."""
    objects = [{"name": tool, "arguments": arguments} for tool, arguments in calls]
    if name == "kimi_k3":
        parts = "".join(
            _k3("call", "".join(_k3_argument(*pair) for pair in arguments.items()), f' tool="{tool}" index="{index}"')
            for index, (tool, arguments) in enumerate(calls, 1)
        )
        rest = _k3("response", content) + _k3("tools", parts) * bool(calls)
        return f"{reasoning}<|close|>think<|sep|>{rest}<|close|>message<|sep|>"
    if name == "kimi_linear":
        parts = "".join(
            f"<|tool_call_begin|>functions.{tool}:{i}<|tool_call_argument_begin|>{json.dumps(given)}<|tool_call_end|>"
            for i, (tool, given) in enumerate(calls)
        )
        return content + f"<|tool_calls_section_begin|>{parts}<|tool_calls_section_end|>" * bool(calls)
    if name == "jamba_1_5":
        return f" {content}" + f"<tool_calls>{json.dumps(objects, indent=2)}</tool_calls>" * bool(calls)
    if name == "nano_2":
        parts = f"\n\n<TOOLCALL>{json.dumps(objects)}</TOOLCALL>" * bool(calls)
    elif name == "jamba_reasoning":
        parts = "".join(f"\n<tool_call>\n{json.dumps(one, ensure_ascii=False)}\n</tool_call>" for one in objects)
    else:
        bodies = [(tool, "".join(_xml_parameter(*pair) for pair in given.items())) for tool, given in calls]
        parts = "".join(f"\n<tool_call>\n<function={tool}>\n{body}</function>\n</tool_call>" for tool, body in bodies)
    return f"{reasoning}\n</think>\n\n{content}{parts}"


def tool(name, properties, strict=False, **more):
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": {**schema, **more}, "strict": strict}}
