"""Model cards. Text from outside enters only through the YAML writer, or as a validated repo id."""

import re
from typing import Any

import yaml

from modeling.loading.files import CheckpointError

SIGNATURE = "<!-- Written by hybridlm export. -->"
SOURCE_CARD = "README.source.md"
CODE_LICENCE = "LICENSE.hybridlm"
_REPO_LINE = 'repo = "."  # this folder, or its hub id'
_TASKS = {
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
}
_KEPT_METADATA = ("license", "language", "datasets", "base_model", "extra_gated")
_REQUIREMENTS = """\
It needs only `pip install torch "transformers>=5.17"`, and runs on the CPU and on GPUs. Keep `trust_remote_code=True`:
without it, transformers loads Jamba, Nemotron-H and Kimi Linear with its own classes, and cannot load the others."""


def _card(metadata: dict[str, Any], *paragraphs: str) -> str:
    header = yaml.safe_dump({"library_name": "transformers", **metadata}, allow_unicode=True, sort_keys=False)
    return f"---\n{header}---\n" + "\n\n".join([SIGNATURE, *filter(None, paragraphs)]) + "\n"


def _python(imports: str, *lines: str) -> str:
    return "\n".join(["```python", f"from transformers import {imports}", "", _REPO_LINE, *lines, "```"])


def kept_metadata(card: str, where: str) -> dict[str, Any]:
    """The licence, gating and provenance in the source's card."""
    header = re.match(r"\s*---[ \t]*\r?\n(.*?)^---", card, re.DOTALL | re.MULTILINE)
    try:
        metadata = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError as error:
        raise CheckpointError(f"The metadata at the top of {where} is not valid YAML. Mend it: {error}") from None
    entries = metadata.items() if isinstance(metadata, dict) else []
    return {key: value for key, value in entries if str(key).startswith(_KEPT_METADATA)}


def model_card(
    family: str, auto_class: str, metadata: dict[str, Any], files: set[str], chat: bool, code_repo: str | None
) -> str:
    """`files` are the names in the repo, which decide what can be shown to work."""
    task = _TASKS.get(auto_class, "feature-extraction")
    load = f"model = {auto_class}.from_pretrained(repo, trust_remote_code=True)"
    snippets = [_python(auto_class, load)]
    if any(name.startswith("tokenizer") for name in files):
        prompt = '[{"role": "user", "content": "Why is the sky blue?"}]' if chat else '"The sky is blue because"'
        arguments = f"{prompt}, max_new_tokens=32" if task == "text-generation" else '"The sky is blue."'
        build = f'run = pipeline("{task}", model=repo, trust_remote_code=True)'
        snippets.insert(0, _python("pipeline", build, f"print(run({arguments}))"))
    if not any(name.endswith((".safetensors", ".safetensors.index.json")) for name in files):
        snippets.insert(0, "The weights are not part of this export. Put their safetensors files beside it.")
    code = f"The code is in `{code_repo}`." if code_repo else f"The code is under Apache-2.0 (`{CODE_LICENCE}`)."
    return _card(
        {**metadata, "pipeline_tag": task, "tags": ["hybridlm", family]},
        f"# A `{family}` model",
        f"This checkpoint runs on hybridlm's code for the `{family}` family.\n{_REQUIREMENTS}",
        *snippets,
        "## Licence and origin",
        f"The weights and the tokenizer are under their source's terms, and its licence files are included. {code}",
        f"The source's own card is [{SOURCE_CARD}]({SOURCE_CARD})." if SOURCE_CARD in files else "",
    )


def code_card(family: str) -> str:
    return _card(
        {"license": "apache-2.0", "tags": ["hybridlm", family]},
        f"# hybridlm's code for the `{family}` family",
        f"This repo holds code and no weights. A checkpoint names it in its `auto_map`.\n{_REQUIREMENTS}",
        "```sh\nhybridlm export CHECKPOINT FOLDER --code-repo THIS/REPO\n```",
    )


def published(card: str, repo: str, revision: str | None) -> str:
    """Our card with the snippets pointed at the repo. Any other card is left as it is."""
    if SIGNATURE not in card:
        return card
    if revision:
        card = card.replace(", trust_remote_code=True)", f", revision={revision!r}, trust_remote_code=True)")
    return card.replace(_REPO_LINE, f'repo = "{repo}"')
