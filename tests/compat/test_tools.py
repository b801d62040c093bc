"""The recipes of docs/tools.md. Each needs an environment that has its tool, and is skipped elsewhere."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from ..hub.helpers import run, write_files
from ..hub.vocabularies import write_tokenizer_json
from ..snippets import ROOT, page, run_python, snippets
from ..tiny import random_ids, tiny_model

pytestmark = pytest.mark.once
DOCS = page("docs/tools.md")
TEXTS = [" ".join(["aab", "camelCase", "1234"][: 1 + i % 3] * (2 + i)) for i in range(16)]
WIDE = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 128}  # W4A16 has groups of 128
MODELS = {"jamba": WIDE, "phi4flash": WIDE}
TASK = """
task: my_task
dataset_path: json
dataset_kwargs: {data_files: {test: texts.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: text
doc_to_target: " a"
metric_list: [{metric: perplexity}]
"""


@pytest.fixture
def prepared(request, tmp_path, monkeypatch):
    """Writes the files that the recipes name, and returns the model."""
    monkeypatch.chdir(tmp_path)
    (model := tiny_model(request.param, **MODELS[request.param])).save_pretrained("my-finetune")
    write_tokenizer_json(Path("my-finetune"), "PreTrainedTokenizerFast")
    chats = ({"messages": [{"role": role, "content": text} for role in ("user", "assistant")]} for text in TEXTS)
    lines = {"texts.jsonl": ({"text": text} for text in TEXTS), "chats.jsonl": chats}
    write_files(tmp_path, {name: "\n".join(map(json.dumps, rows)) for name, rows in lines.items()})
    write_files(tmp_path, {"tasks/my_task.yaml": TASK})
    return model


def needs(tool):
    absent = pytest.mark.skipif(importlib.util.find_spec(tool) is None, reason=f"needs {tool}")
    return lambda test: absent(pytest.mark.parametrize("prepared", MODELS, indirect=True)(test))


def recipe(tool):
    return run_python(next(code for code in snippets(DOCS, "python") if tool in code))


@pytest.mark.slow
@needs("lm_eval")
def test_lm_eval_scores_a_batch_as_the_model_scores_each_text(prepared):
    made = recipe("lm_eval")
    assert type(made["model"].model) is type(prepared)
    samples = made["results"]["samples"]["my_task"]
    assert len(samples) == len(TEXTS)
    for sample in samples:
        context, whole = (made["model"].tok_encode(sample["doc"]["text"] + end) for end in ("", " a"))
        ids = torch.tensor(whole)
        scores = prepared(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
        assert sample["resps"][0][0][0] == pytest.approx(scores[len(context) - 1 :].sum().item(), abs=1e-3)


@needs("swift")
def test_ms_swift_trains_an_adapter_on_our_class(prepared, tmp_path):
    (commands,) = snippets(DOCS, "sh")
    printed = run("sh", "-ec", f"exec 2>&1\n{commands}", cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert f"(model): {type(prepared.base_model).__name__}(" in printed  # it prints the model that it trains
    (adapter,) = tmp_path.glob("output/*/checkpoint-*")
    ids = random_ids(2, 9)
    before = prepared(ids).logits
    prepared.load_adapter(str(adapter))
    assert not torch.allclose(prepared(ids).logits, before)


@needs("llmcompressor")
def test_llmcompressor_quantises_every_projection(prepared):
    assert type(recipe("llmcompressor")["model"]) is type(prepared)
    source = AutoModelForCausalLM.from_pretrained("my-finetune", stack_experts=False)
    model = AutoModelForCausalLM.from_pretrained("my-finetune-int4")
    linears = {name for name, module in source.named_modules() if isinstance(module, torch.nn.Linear)}
    quantised = {name.removesuffix(".weight_packed") for name in model.state_dict() if name.endswith("_packed")}
    assert quantised == {name for name in linears if not name.endswith(("lm_head", "dt_proj"))}
    assert model(random_ids(2, 9)).logits.isfinite().all()
    model.dequantize()
    for name in quantised:
        weight, wanted = (m.get_submodule(name).weight for m in (model, source))
        assert (weight - wanted).norm() < 0.3 * wanted.norm(), name
