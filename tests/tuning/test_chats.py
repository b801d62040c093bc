"""Training on chats with reasoning and tool calls, by TRL and by the example. No template here is the publisher's."""

import json
import re

import pytest
import torch
from datasets import Dataset
from jinja2 import TemplateError
from transformers import AutoTokenizer
from transformers.trainer_callback import PrinterCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, chat_template_utils

from examples import finetune
from tests.serving import formats
from tests.tiny import tiny_config, tiny_model

from .helpers import logged
from .test_trl import SETTINGS

# It ends a turn only when the next begins, and has a macro.
JAMBA_1_5 = """\
{% macro begin(role) %}<|bom|><|{{ role }}|>{% endmacro %}
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}{{ "" if loop.first else "<|eom|>" }}{{ begin(m.role) }} {{ m.content }}
{%- if m.tool_calls %}<tool_calls>{{ m.tool_calls | map(attribute="function") | list | tojson }}</tool_calls>{% endif %}
{% endfor %}<|eom|>{{ begin("assistant") if add_generation_prompt }}
"""
# It drops the reasoning before the last question, and gives only the last turn an empty one.
JAMBA_REASONING = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% set is_recent = not messages[loop.index :] | selectattr("role", "eq", "user") | list %}
{% if m.role == "assistant" and is_recent and (loop.last or m.reasoning_content) %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}{{ "\n" }}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{{ "<|im_start|>assistant\n<think>\n" if add_generation_prompt }}"""
# Only a call's id names its tool.
KIMI_LINEAR = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}<|im_{{ "assistant" if m.role == "assistant" else "user" }}|>{{ m.name or m.role }}<|im_middle|>
{{- "## Return of " ~ m.tool_call_id ~ "\n" if m.role == "tool" }}{{ m.content }}
{%- if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id -}}
<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>
{%- endif %}<|im_end|>{% endfor %}{{ "<|im_assistant|>assistant<|im_middle|>" if add_generation_prompt }}"""
# From a chat format to its tiny model and its template.
FORMATS = {
    "jamba_1_5": ("jamba", JAMBA_1_5),
    "jamba_reasoning": ("jamba", JAMBA_REASONING),
    "kimi_linear": ("kimi_linear", KIMI_LINEAR),
    "kimi_k3": ("kimi_k3", None),
    "nemotron_3": ("nemotron_h", None),
}
each_format = pytest.mark.parametrize("name", FORMATS)


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def chat(name):
    """The assistant writes the words that begin with "own"."""
    first, second, third = (
        {} if name in formats.WITHOUT_REASONING else {"reasoning_content": f"own_{i}"} for i in "123"
    )
    call = {"type": "function", "function": {"name": "own_tool", "arguments": {"own_key": "own_value"}}}
    return [
        {"role": "system", "content": "given_system"},
        {"role": "user", "content": "given_question"},
        {"role": "assistant", "content": "", "tool_calls": [call], **first},
        {"role": "tool", "content": "given_result"},
        {"role": "assistant", "content": "own_answer", **second},
        {"role": "user", "content": "given_thanks"},
        {"role": "assistant", "content": "own_farewell", **third},
    ]


def words(text):
    return re.findall(r"(?:own|given)_[a-z0-9]+", text)


def learned(tokenizer, samples):
    return tokenizer.decode([token for sample in samples for token in sample["labels"] if token >= 0])


@pytest.fixture
def tokenizer(name, tmp_path):
    """As a user gets it."""
    (model, template), made = FORMATS[name], formats.build_tokenizer(name, tmp_path)
    made.chat_template, made.pad_token = template or made.chat_template, made.pad_token or made.eos_token
    for part in (made, tiny_config(model)):
        part.save_pretrained(tmp_path)
    return AutoTokenizer.from_pretrained(tmp_path)


def model_for(name, tokenizer):
    return tiny_model(FORMATS[name][0], vocab_size=len(tokenizer), max_position_embeddings=4096)


@each_format
def test_assistant_only_loss_learns_each_turn_of_the_assistant_to_its_end(name, tokenizer, tmp_path):
    template, records = tokenizer.chat_template, Dataset.from_list([{"messages": chat(name)}])
    settings = SFTConfig(tmp_path, assistant_only_loss=True, max_steps=2, learning_rate=1e-2, **SETTINGS)
    trainer = SFTTrainer(model_for(name, tokenizer), settings, train_dataset=records, processing_class=tokenizer)
    (sample,), whole = trainer.train_dataset, tokenizer.apply_chat_template(chat(name), tokenize=False)
    assert sample["input_ids"] == tokenizer.apply_chat_template(chat(name))["input_ids"]
    text = learned(tokenizer, [sample])
    own = [word for word in dict.fromkeys(words(whole)) if word.startswith("own")]  # a result repeats its tool's name
    assert words(text) == own and "own_tool" in own
    assert text.count(formats.end_of(name)) == 3 and "assistant" not in text and "<think>\n" not in text
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert logged(trainer)[1] < logged(trainer)[0] and tokenizer.chat_template == template


@each_format
def test_grpo_runs_the_tool_that_the_model_calls_and_trains_on_its_own_tokens(name, tokenizer, tmp_path, monkeypatch):
    """The model's two turns are scripted, since random weights call no tool."""
    model, seen, prompts = model_for(name, tokenizer), {}, []
    turns = [formats.written(name, "Hm.", *turn) for turn in (("", [("add", {"a": 40, "b": 2})]), ("Done.", []))]
    turns = [text + formats.end_of(name) for text in turns]

    def generate(input_ids, **_):
        ids = tokenizer(turns[len(prompts)], add_special_tokens=False, return_tensors="pt").input_ids
        prompts.append(tokenizer.decode(input_ids[0]))
        return torch.cat([input_ids, ids.expand(len(input_ids), -1).to(input_ids)], dim=1)

    def reward(completions, **_):
        seen["completion"] = completions[0]
        return [0.0, 1.0]

    monkeypatch.setattr(model, "generate", generate)
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 1000}
    records = Dataset.from_list([{"prompt": [{"role": "user", "content": "Add them."}]}])
    settings = GRPOConfig(tmp_path, max_steps=1, pad_to_multiple_of=128, **sizes, **SETTINGS)  # as on a GPU
    trainer = GRPOTrainer(model, reward, settings, records, processing_class=tokenizer, tools=[add])
    compute_loss = trainer.compute_loss
    trainer.compute_loss = lambda model, batch, **options: seen.update(batch) or compute_loss(model, batch, **options)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    call, result, answer = seen["completion"]
    assert call["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 40, "b": 2}}
    assert (result["content"], answer["content"]) == ("42", "Done.")
    expected = tokenizer.apply_chat_template(
        [*records[0]["prompt"], call, result], [add], add_generation_prompt=True, tokenize=False
    )
    assert prompts[1].partition(turns[0])[2] == expected.partition("40")[2].partition(formats.end_of(name))[2]
    own = tokenizer.decode(seen["completion_ids"][0][(seen["tool_mask"] * seen["completion_mask"])[0].bool()])
    assert own == "".join(turns).removeprefix(" ")


@pytest.mark.parametrize("name", ["jamba_1_5", "jamba_reasoning", "kimi_linear"])
def test_the_training_template_writes_prompts_as_the_publishers_does(name, tokenizer):
    template = chat_template_utils.get_training_chat_template(tokenizer)
    for count in (2, 4, 6):
        options = {"conversation": chat(name)[:count], "tools": [add], "add_generation_prompt": True}
        marked = tokenizer.apply_chat_template(**options, chat_template=template, return_assistant_tokens_mask=True)
        assert marked["input_ids"] == tokenizer.apply_chat_template(**options)["input_ids"]
        assert not marked["assistant_masks"][-1] and any(marked["assistant_masks"]) == (count > 2)


@pytest.mark.parametrize("name", ["kimi_linear"])
def test_a_turn_that_cannot_be_found_and_another_models_tokenizer_are_refused(name, tokenizer):
    template = chat_template_utils.get_training_chat_template(tokenizer)
    with pytest.raises(TemplateError, match="Remove its `name`"):
        tokenizer.apply_chat_template([{"role": "assistant", "name": "bot", "content": "a"}], chat_template=template)
    with pytest.raises(ValueError, match="not training-compatible"):
        chat_template_utils.get_training_chat_template(formats.byte_level(JAMBA_REASONING, ["<|im_end|>"]))


@pytest.mark.parametrize("name", ["kimi_linear"])
def test_kimis_calls_are_named_by_their_ids_whatever_ids_they_had(name, tokenizer):
    def calls(*pairs):
        made = [{"id": id, "function": {"name": tool, "arguments": {}}} for tool, id in pairs]
        return {"role": "assistant", "content": "", "tool_calls": made}

    def results(*ids):
        return [{"role": "tool", "content": "", "tool_call_id": id} for id in ids]

    messages = [calls(("a", "x"), ("b", "y")), *results("y", "x"), calls(("c", None), ("d", "functions.d:9"))]
    before = json.dumps(messages := messages + results(None, None))
    for text in (
        tokenizer.apply_chat_template(messages, tokenize=False),
        *tokenizer.apply_chat_template([messages], tokenize=False),
    ):
        assert re.findall(r"functions\.(\w:\d)", text) == ["a:0", "b:1", "b:1", "a:0", "c:2", "d:9", "c:2", "d:9"]
    assert json.dumps(messages) == before


@pytest.mark.parametrize("name", ["kimi_k3"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_k3s_masks_are_padded_and_cut_with_the_tokens(name, tokenizer, side):
    tokenizer.padding_side = tokenizer.truncation_side = side
    chats, options = [chat(name), chat(name)[:3]], {"return_assistant_tokens_mask": True, "thinking": False}
    alone = [tokenizer.apply_chat_template(one, **options)["assistant_masks"] for one in chats]
    length = len(alone[0]) - 5
    both = tokenizer.apply_chat_template(
        chats, padding=True, truncation=True, max_length=length, return_tensors="pt", **options
    )
    zeros = [0] * (length - len(alone[1]))
    expected = [alone[0][5:], zeros + alone[1]] if side == "left" else [alone[0][:-5], alone[1] + zeros]
    assert both["assistant_masks"].tolist() == expected and both["attention_mask"].sum() == length + len(alone[1])


@each_format
def test_the_example_learns_every_turn_once_with_its_reasoning_and_calls(name, tokenizer, tmp_path):
    messages = chat(name)
    expected = words(json.dumps([[m.get(k) for k in ("reasoning_content", "content", "tool_calls")] for m in messages]))
    function = messages[2]["tool_calls"][0]["function"]
    function["arguments"], messages[2]["content"] = json.dumps(function["arguments"]), None  # as OpenAI writes them
    line = json.dumps({"messages": messages, "tools": [formats.tool("given_tool", {})]})
    (tmp_path / "chats.jsonl").write_text(line)
    samples = finetune.encode(finetune.read_chats(tmp_path / "chats.jsonl", None), tokenizer, 4096)
    text = learned(tokenizer, samples)
    assert words(text) == [word for word in expected if word.startswith("own")] and '\\"' not in text
    assert text.count(formats.end_of(name)) == 3 and "given_tool" in tokenizer.decode(samples[0]["input_ids"])
    assert len(samples) == (2 if name in ("jamba_reasoning", "nemotron_3") else 1)


@pytest.mark.parametrize("name", ["jamba_1_5"])
def test_the_example_skips_weightless_answers_and_refuses_what_the_template_would_lose(name, tokenizer):
    def encode(messages):
        return finetune.encode({3: finetune.Chat(messages=messages)}, tokenizer, 4096)

    assert words(learned(tokenizer, encode([{**m, "weight": 0} for m in chat(name)[:6]] + chat(name)[6:]))) == [
        "own_farewell"
    ]
    with pytest.raises(ValueError, match="line 3: .*leaves out the reasoning"):
        encode(chat("jamba_reasoning"))
    with pytest.raises(ValueError, match='line 3: .*no message of the "assistant"'):
        encode(chat(name)[:2])
