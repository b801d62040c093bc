"""The docs against the code and the benchmarks' results."""

import json
import math
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from benchmarks import report
from benchmarks.figures import gpu_results
from benchmarks.models import SHAPES, config_keys
from benchmarks.tables import CPU_TABLES, GPU_TABLES
from hub_upload.cli import main
from modeling.runtime.resolved import resolve_model
from modeling.state.specs import KeyValueSpec, slot_bytes

from .drafting.helpers import block_drafter
from .hub.vocabularies import write_tokenizer_json
from .snippets import ROOT, page, run_python, snippets
from .tiny import tiny_model

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
# In loading/test_gguf.py, tuning/test_example.py, hub/test_as_a_user.py, compat/test_tools.py and
# serving/test_clients.py.
RUN_ELSEWHERE = ("docs/gguf.md", "docs/fine-tuning.md", "docs/publishing.md", "docs/tools.md", "docs/server.md")
STAND_INS = {
    "ai21labs/AI21-Jamba-Reasoning-3B": "jamba",
    "nvidia/Nemotron-H-4B-Base-8K": "nemotron_h",
    "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16": "nemotron_h-moe",
    "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4-DSpark": "nemotron_h-moe",
    "pfnet/plamo-2-1b": "plamo2",
    "my-finetune": "jamba",
}


@pytest.mark.parametrize("path", [path for path in PAGES if path not in RUN_ELSEWHERE and "```" in page(path)])
def test_the_snippets_run(path, tmp_path, monkeypatch):
    """A folder that is named as a hub id takes that repo's place."""
    monkeypatch.chdir(tmp_path)
    code, shell = ("\n".join(snippets(page(path), language)) for language in ("python", "sh"))
    assert set(re.findall(r'"([\w-]+/[\w.-]+)"', code)) <= STAND_INS.keys(), "it would reach for the hub"
    for name, family in STAND_INS.items():
        if name in code + shell and name.endswith("DSpark"):
            block_drafter(tiny_model(family, vocab_size=320)).save_pretrained(name)
        elif name in code + shell:
            head = {"num_nextn_predict_layers": 1, "mtp_loss_coef": 0.1} if "Lightning" in name else {}
            tiny_model(family, vocab_size=320, **head).save_pretrained(name)
            write_tokenizer_json(Path(name), "PreTrainedTokenizerFast")
    for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in shell.splitlines())):
        if program == "hybridlm":
            main(arguments)
        else:
            assert program in ("pip", "make"), "CI runs no other"
    with mock.patch.dict(os.environ):
        made = [getattr(value, "model", value) for value in run_python(code).values()]
    models = [value for value in made if isinstance(value, PreTrainedModel)]
    assert models and not any(type(model).__module__.startswith("transformers") for model in models)


@pytest.mark.parametrize("path", PAGES)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([\w./-]+)(?:#([\w-]+))?\)", page(path)):
        file = (ROOT / path).parent / target
        assert file.exists(), target
        if anchor:
            assert anchor in [title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", page(file))]


def test_every_page_and_switch_is_listed():
    assert all(f"({path})" in page("README.md") for path in PAGES[1:])
    source = "".join(page(path) for folder in ("modeling", "hub_upload") for path in (ROOT / folder).rglob("*.py"))
    assert set(re.findall(r"HYBRIDLM_\w+", source)) == set(re.findall(r"HYBRIDLM_\w+", page("docs/architecture.md")))


def test_the_tables_and_the_chart_are_those_of_the_results():
    remedy = "Run python -m benchmarks.report"
    for path in report.PAGES:
        assert page(path) == report.filled(page(path)), remedy
    assert set(re.findall(r"<!-- table: (\w+)", "".join(map(page, report.PAGES)))) == {*GPU_TABLES, *CPU_TABLES}
    assert json.dumps(report.bars(gpu_results()[0])).encode() in report.CHART.read_bytes(), remedy


@pytest.mark.once
@pytest.mark.parametrize("name", SHAPES)
def test_the_memory_of_a_published_model(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_keys(name)), dtype=torch.bfloat16)
    specs, weights = resolve_model(model.base_model).specs, model.get_memory_footprint() / 2**30
    own = [spec for spec in specs.values() if isinstance(spec, KeyValueSpec) and spec.source is None]
    sequence = slot_bytes(specs, torch.bfloat16) + sum(2 * spec.width * spec.window for spec in own if spec.window)
    token = sum(2 * spec.width for spec in own if not spec.window)
    figures = f"{weights:.{int(weights < 10)}f} | {sequence / 2**20:,.0f} | {token / 2**10:.0f}"
    short = re.sub(r"(-120B)?-A\d+B$", "", name)
    row = re.search(rf"(?m)^\| {short}(?:,.*?)? \| (.*) \|$", page("docs/large-models.md"))
    assert row[1] == f"{figures} | {math.ceil(weights / 78)}"
