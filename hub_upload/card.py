"""The text of our model cards. Text from outside enters it only as a validated repo id.

A later export knows our paragraphs by their wording, and takes all others for the user's. So a wording that was once
released must stay among those that `_patterns` finds.
"""

import functools
import itertools
import re
from dataclasses import dataclass

from .checkpoint import FAMILY_NAMES

SIGNATURE = "<!-- Written by hybridlm export. -->"
SOURCE_CARD = "README.source.md"
CODE_LICENCE = "LICENSE.hybridlm"
TASKS = {
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
    "AutoModel": "feature-extraction",
}
Paragraphs = dict[str, str]  # by their role, in order; empty where a role does not apply

_REPO_LINE = 'repo = "."  # this folder, or its hub id'
_LOAD_ARGUMENTS = "repo, trust_remote_code=True)"
_ANY_REPO = "ORG/NAME"
_COPIED = re.compile(r"\s*<!-- Checksums of what came from the source:([0-9a-f ]*) -->")
_REQUIREMENTS = """\
It needs only `pip install torch "transformers>=5.17"`, and runs on the CPU and on GPUs. Keep `trust_remote_code=True`:
without it, transformers loads Jamba, Nemotron-H and Kimi Linear with its own classes, and cannot load the others."""
_TOOLS_HEADING = "## Serving and training"
_TOOLS_BY_CLASS = """\
`architectures` in `config.json` names the model's class, as vLLM and converters expect. `transformers serve`, and TRL's
trainers when they are given a name, look that class up in transformers, so they may take transformers' own class or
fail. To make them run this repo's code, export it again with `hybridlm export --auto-architecture`."""
_TOOLS_BY_AUTO = """\
`architectures` in `config.json` names an Auto class. So `transformers serve --trust-remote-code` runs this repo's code,
and so do TRL's trainers when they are given its name and `trust_remote_code=True`. vLLM and converters need the model's
own class there, which `hybridlm export --no-auto-architecture` puts back."""
# An earlier card may lack these paragraphs. Each is added to a card in which the given words do not appear.
_ADDED_UNLESS = {
    "no weights": "The weights are not part",
    "pipeline": "pipeline(",
    "tools heading": _TOOLS_HEADING,
    "tools": _TOOLS_HEADING,
    "source card": SOURCE_CARD,
}


@dataclass(frozen=True)
class Contents:
    """What an export holds, which decides what its card can show to work."""

    family: str
    auto_class: str
    code_repo: str | None
    auto_architecture: bool
    weights: bool
    tokenizer: bool
    chat: bool
    source_card: bool


def _python(imports: str, *lines: str) -> str:
    return "\n".join(["```python", f"from transformers import {imports}", "", _REPO_LINE, *lines, "```"])


def model_paragraphs(export: Contents) -> Paragraphs:
    task = TASKS[export.auto_class]
    prompt = '[{"role": "user", "content": "Why is the sky blue?"}]' if export.chat else '"The sky is blue because"'
    arguments = f"{prompt}, max_new_tokens=32" if task == "text-generation" else '"The sky is blue."'
    pipeline = _python("pipeline", f'run = pipeline("{task}", model={_LOAD_ARGUMENTS}', f"print(run({arguments}))")
    no_weights = "The weights are not part of this export. Put their safetensors files beside it."
    code = f"in `{export.code_repo}`" if export.code_repo else f"under Apache-2.0 (`{CODE_LICENCE}`)"
    return {
        "title": f"# A `{export.family}` model",
        "summary": f"This checkpoint runs on hybridlm's code for the `{export.family}` family.\n{_REQUIREMENTS}",
        "no weights": "" if export.weights else no_weights,
        "pipeline": pipeline if export.tokenizer else "",
        "use": _python(export.auto_class, f"model = {export.auto_class}.from_pretrained({_LOAD_ARGUMENTS}"),
        "tools heading": _TOOLS_HEADING,
        "tools": _TOOLS_BY_AUTO if export.auto_architecture else _TOOLS_BY_CLASS,
        "licence heading": "## Licence and origin",
        "licence": "The weights and the tokenizer are under their source's terms, and its licence files are included. "
        f"The code is {code}.",
        "source card": f"The source's own card is [{SOURCE_CARD}]({SOURCE_CARD})." if export.source_card else "",
    }


def code_paragraphs(family: str) -> Paragraphs:
    return {
        "title": f"# hybridlm's code for the `{family}` family",
        "summary": f"This repo holds code and no weights. A checkpoint names it in its `auto_map`.\n{_REQUIREMENTS}",
        "use": "```sh\nhybridlm export CHECKPOINT FOLDER --code-repo THIS/REPO\n```",
    }


def _pattern(paragraph: str) -> str:
    """A regular expression for the paragraph, also with any code repo, trailing spaces or `published`'s edits."""
    loose = {
        "\n": " *\n",
        f"`{_ANY_REPO}`": r"`[\w./-]+`",
        _REPO_LINE: rf'(?:{re.escape(_REPO_LINE)}|repo = "[\w./-]+")',
        _LOAD_ARGUMENTS: r"repo, (?:revision='[^'\n]*', )?trust_remote_code=True\)",
    }
    pattern = re.escape(paragraph)
    for text, alternatives in loose.items():
        pattern = pattern.replace(re.escape(text), alternatives)
    return pattern


@functools.cache
def _patterns() -> dict[str, re.Pattern[str]]:
    """For each role, a pattern that matches every wording of our paragraph, and the blank line after it."""
    choices = itertools.product(FAMILY_NAMES, TASKS, (None, _ANY_REPO), (False, True), (False, True))
    cards = [
        model_paragraphs(Contents(family, auto, code_repo, flag, flag, True, chat, flag))
        for family, auto, code_repo, flag, chat in choices
    ]
    cards += map(code_paragraphs, FAMILY_NAMES)
    wordings = {role: sorted({text for card in cards if (text := card.get(role))}) for role in cards[0]}
    return {
        role: re.compile(rf"^(?:{'|'.join(map(_pattern, texts))}) *$(\n{{0,2}})", re.MULTILINE)
        for role, texts in wordings.items()
    }


def new_body(paragraphs: Paragraphs) -> str:
    return "\n\n".join([SIGNATURE, *filter(None, paragraphs.values())]) + "\n"


def refreshed(body: str, paragraphs: Paragraphs) -> str:
    """An earlier card with our paragraphs brought up to date. What the user added or reworded stays where it is."""
    text = body.rstrip("\n") + "\n\n"
    position = len(text)
    for role, pattern in reversed(_patterns().items()):
        paragraph = paragraphs.get(role)
        if found := pattern.search(text):
            position = found.start()
            text = text[:position] + (paragraph + found[1] if paragraph else "") + text[found.end() :]
        elif paragraph and role in _ADDED_UNLESS and _ADDED_UNLESS[role] not in body:
            text = f"{text[:position]}{paragraph}\n\n{text[position:]}"
    return text.rstrip("\n") + "\n"


def users_lines(body: str) -> set[str]:
    for pattern in (_COPIED, *_patterns().values()):
        body = pattern.sub("", body)
    return {line.strip() for line in body.splitlines()} - {"", SIGNATURE}


def with_checksums(body: str, checksums: set[str]) -> str:
    """Records what came from the source, so that an export over this one can tell it from the user's."""
    record = f"\n\n<!-- Checksums of what came from the source: {' '.join(sorted(checksums))} -->"
    return _COPIED.sub("", body).replace(SIGNATURE, SIGNATURE + record * bool(checksums), 1)


def recorded_checksums(body: str) -> set[str]:
    return {checksum for record in _COPIED.findall(body) for checksum in record.split()}


def published(card: str, repo: str, revision: str | None) -> str:
    """Our card with the snippets pointed at the repo. Any other card is left as it is."""
    if SIGNATURE not in card:
        return card
    if revision:
        card = card.replace(_LOAD_ARGUMENTS, f"repo, revision={revision!r}, trust_remote_code=True)")
    return card.replace(_REPO_LINE, f'repo = "{repo}"')
