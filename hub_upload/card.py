"""Our part of a model card: one marked block. Text from outside enters it only as a validated repo id.

The closing mark holds a checksum of each paragraph, so a later export can tell what a user wrote into the block.
"""

import hashlib
import re
from dataclasses import dataclass

SIGNATURE = "<!-- Written by hybridlm export. -->"
SOURCE_CARD = "README.source.md"
CODE_LICENCE = "LICENSE.hybridlm"
TASKS = {
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
    "AutoModel": "feature-extraction",
}

_REPO_LINE = 'repo = "."  # this folder, or its hub id'
_LOAD_ARGUMENTS = "repo, trust_remote_code=True)"
_CLOSING = "<!-- End of what hybridlm export wrote:"
_BLOCK = re.compile(rf"{SIGNATURE}((?:(?!{SIGNATURE}).)*?){_CLOSING}([0-9a-f ]*)-->", re.DOTALL)
_PARAGRAPH = re.compile(r"```.*?```|\S.*?(?=\n\s*\n|\Z)", re.DOTALL)
_COPIED = re.compile(r"\s*<!-- Checksums of what came from the source:([0-9a-f ]*) -->")
_REQUIREMENTS = """\
It needs only `pip install torch "transformers>=5.17"`, and runs on the CPU and on GPUs. On a CPU it is several times
faster after `pip install numba`. Keep `trust_remote_code=True`: without it, transformers loads Jamba, Nemotron-H and
Kimi Linear with its own classes, and cannot load the others."""
_TOOLS_BY_CLASS = """\
`architectures` in `config.json` names the model's class, as vLLM and converters expect. `transformers serve`, and TRL's
trainers when they are given a name, look that class up in transformers, so they may take transformers' own class or
fail. To make them run this repo's code, export it again with `hybridlm export --auto-architecture`."""
_TOOLS_BY_AUTO = """\
`architectures` in `config.json` names an Auto class. So `transformers serve --trust-remote-code` runs this repo's code,
and so do TRL's trainers when they are given its name and `trust_remote_code=True`. vLLM and converters need the model's
own class there, which `hybridlm export --no-auto-architecture` puts back."""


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


def model_paragraphs(export: Contents) -> list[str]:
    task = TASKS[export.auto_class]
    prompt = '[{"role": "user", "content": "Why is the sky blue?"}]' if export.chat else '"The sky is blue because"'
    arguments = f"{prompt}, max_new_tokens=32" if task == "text-generation" else '"The sky is blue."'
    pipeline = _python("pipeline", f'run = pipeline("{task}", model={_LOAD_ARGUMENTS}', f"print(run({arguments}))")
    no_weights = "The weights are not part of this export. Put their safetensors files beside it."
    code = f"in `{export.code_repo}`" if export.code_repo else f"under Apache-2.0 (`{CODE_LICENCE}`)"
    paragraphs = [
        f"# A `{export.family}` model",
        f"This checkpoint runs on hybridlm's code for the `{export.family}` family.\n{_REQUIREMENTS}",
        "" if export.weights else no_weights,
        pipeline if export.tokenizer else "",
        _python(export.auto_class, f"model = {export.auto_class}.from_pretrained({_LOAD_ARGUMENTS}"),
        "## Serving and training",
        _TOOLS_BY_AUTO if export.auto_architecture else _TOOLS_BY_CLASS,
        "## Licence and origin",
        "The weights and the tokenizer are under their source's terms, and its licence files are included. "
        f"The code is {code}.",
        f"The source's own card is [{SOURCE_CARD}]({SOURCE_CARD})." if export.source_card else "",
    ]
    return list(filter(None, paragraphs))


def code_paragraphs(family: str) -> list[str]:
    return [
        f"# hybridlm's code for the `{family}` family",
        f"This repo holds code and no weights. A checkpoint names it in its `auto_map`.\n{_REQUIREMENTS}",
        "```sh\nhybridlm export CHECKPOINT FOLDER --code-repo THIS/REPO\n```",
    ]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _text_checksum(paragraph: str) -> str:
    """Editors change line ends and trailing spaces."""
    return checksum(" ".join(paragraph.split()).encode())


def _closing(paragraphs: list[str]) -> str:
    return f"{_CLOSING} {' '.join(map(_text_checksum, paragraphs))} -->"


def _paragraphs(block: re.Match[str]) -> tuple[list[str], list[str]]:
    """The block's paragraphs that are as we wrote them, and the user's."""
    paragraphs, known = _PARAGRAPH.findall(_COPIED.sub("", block[1]).strip()), block[2].split()
    ours = [paragraph for paragraph in paragraphs if _text_checksum(paragraph) in known]
    return ours, [paragraph for paragraph in paragraphs if paragraph not in ours]


def with_block(body: str, paragraphs: list[str], copied: set[str]) -> str:
    """The card's text with a new block. What the user wrote into the old one moves in front of it.

    `copied` are the checksums of what came from the source, by which a later export tells that from the user's.
    """
    record = [f"<!-- Checksums of what came from the source: {' '.join(sorted(copied))} -->"] if copied else []
    block = "\n\n".join([SIGNATURE, *record, *paragraphs, _closing(paragraphs)])
    if (old := _BLOCK.search(body)) is None:
        return f"{body.rstrip()}\n\n{block}\n" if body.strip() else f"{block}\n"
    return body[: old.start()] + "\n\n".join([*_paragraphs(old)[1], block]) + body[old.end() :]


def users_lines(body: str) -> set[str]:
    text = _BLOCK.sub(lambda block: "\n".join(["", *_paragraphs(block)[1], ""]), body)
    return {line.strip() for line in text.splitlines()} - {""}


def recorded_checksums(body: str) -> set[str]:
    return {checksum for record in _COPIED.findall(body) for checksum in record.split()}


def published(card: str, repo: str, revision: str | None) -> str:
    """Our card with the snippets pointed at the repo. Any other card is left as it is."""

    def pointed(text: str) -> str:
        if revision:
            text = text.replace(_LOAD_ARGUMENTS, f"repo, revision={revision!r}, trust_remote_code=True)")
        return text.replace(_REPO_LINE, f'repo = "{repo}"')

    if SIGNATURE not in card:
        return card
    return pointed(_BLOCK.sub(lambda b: SIGNATURE + b[1] + _closing(list(map(pointed, _paragraphs(b)[0]))), card))
