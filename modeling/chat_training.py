"""A chat template for training. It runs the publisher's own, and marks the assistant's turns in the result."""

import json

from transformers import PreTrainedTokenizerBase

from .chat_formats import turn_markers

# Some templates write an assistant's turn differently once a tool has answered it, but a rollout can only append. So a
# last turn with calls is rendered with a result after it, which is then cut off. The publisher's template follows.
_BEFORE = """\
{%- set awaits_result = messages[-1].tool_calls is defined and messages[-1].tool_calls and not add_generation_prompt %}
{%- set written %}
{%- set messages = messages + [{"role": "tool", "name": "tool", "content": ""}] if awaits_result else messages %}
"""
# What a generation prompt writes into a turn, such as `<think>`, is not the model's to learn.
_AFTER = """\
{%+ endset %}
{%- set parts = written.split(turn_begin) %}
{%- if parts | length <= messages | selectattr("role", "eq", "assistant") | list | length %}
    {{- raise_exception("An assistant's turn does not begin with " ~ turn_begin ~ ". Remove its `name`.") }}
{%- endif %}
{{- parts[0] }}
{%- for part in parts[1:] %}
    {%- set turn, end, after = part.partition(turn_end) %}
    {%- set given = turn if loop.last and add_generation_prompt else prefill if turn.startswith(prefill) else "" %}
    {{- turn_begin ~ given }}
    {%- if turn ~ end != given %}{% generation %}{{ turn[given | length :] ~ end }}{% endgeneration %}{% endif %}
    {{- after[: after | length - after.lstrip() | length] if loop.last and awaits_result else after }}
{%- endfor %}"""


def training_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Returns a template with `{% generation %}` markers, or None if we do not know how its turns begin and end."""
    template = tokenizer.get_chat_template()
    if (markers := turn_markers(template)) is None:
        return None
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "?"}], add_generation_prompt=True, tokenize=False
    )
    values = {"turn_begin": markers[0], "turn_end": markers[1], "prefill": prompt.rpartition(markers[0])[2]}
    header = "".join(
        f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n" for name, value in values.items()
    )
    return header + _BEFORE + template.removesuffix("\n") + _AFTER  # Jinja drops a template's last newline
