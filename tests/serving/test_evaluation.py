"""lm-eval's `hf` model is the reference for ours, and for `local-completions` on the server."""

import json
import random
from functools import partialmethod

import pytest

from ..hub.helpers import command, write_files
from ..hub.vocabularies import write_tokenizer_json
from ..tiny import tiny_model
from .helpers import Served, serving

pytestmark = [pytest.mark.slow, pytest.mark.once]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["A", "B", "C", "D"],
        "doc_to_target": "label",
        "num_fewshot": 5,
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "metric_list": [{"metric": "acc"}],
    },
    "score": {"output_type": "loglikelihood", "doc_to_target": "text", "metric_list": [{"metric": "perplexity"}]},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text * 12}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["a", "B"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("evaluated"), random.Random(0)
    tiny_model("jamba", vocab_size=300, tie_word_embeddings=False).save_pretrained(folder)
    write_tokenizer_json(folder, "PreTrainedTokenizerFast")
    for split, count in (("train", 5), ("test", 24)):
        rows = [{"text": "".join(rng.choices("cdefg hij", k=30)) + "?", "label": i % 4} for i in range(count)]
        write_files(folder, {f"{split}.jsonl": "\n".join(map(json.dumps, rows))})
    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
    for name, keys in TASKS.items():
        task = {"task": name, **data, "test_split": "test", "doc_to_text": "text", **keys}
        write_files(folder, {f"tasks/{name}.yaml": json.dumps(task)})
    return folder


def responses(folder, model, names=TASKS):
    import lm_eval
    from lm_eval.tasks import TaskManager

    tasks = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
    samples = lm_eval.simple_evaluate(model, tasks=list(names), task_manager=tasks, bootstrap_iters=0)["samples"]
    return {name: flat([sample["resps"] for sample in samples[name]]) for name in names}


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


@pytest.fixture(scope="module")
def reference(folder):
    """Its responses, and the tokens that it reads for the multiple-choice task."""
    from lm_eval.models.huggingface import HFLM

    model, read = HFLM(str(folder), device="cpu", max_length=256), []
    hook = model.model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    chosen = responses(folder, model, ["choose"])
    hook.remove()
    return {**chosen, **responses(folder, model, list(TASKS)[1:])}, sum(read)


def test_our_model_gives_the_same_from_a_quarter_of_the_tokens(folder, reference, monkeypatch):
    from modeling.runtime.batching.scheduler import Scheduler
    from modeling.serving.evaluation import HybridLM

    model, read, update = HybridLM(str(folder), max_length=256), [], Scheduler.update
    monkeypatch.setattr(Scheduler, "update", lambda own, done: read.extend(done.counts) or update(own, done))
    chosen = responses(folder, model, ["choose"])
    assert 0 < sum(read) <= reference[1] / 4
    for name, got in {**chosen, **responses(folder, model, list(TASKS)[1:])}.items():
        assert got == pytest.approx(reference[0][name], abs=2e-3), name


def test_local_completions_gives_the_same(folder, reference, monkeypatch):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("OPENAI_API_KEY", Served.key)
    with serving(folder) as served:
        address, tokenizer = (
            f"{served.url}/v1/completions",
            {"tokenizer_backend": "huggingface", "tokenizer": str(folder)},
        )
        model = LocalCompletionsAPI(address, model="tiny", batch_size=8, max_length=257, **tokenizer)
        for name, got in responses(folder, model, ["choose", "score", "write"]).items():
            assert got == pytest.approx(reference[0][name], abs=2e-3), name


def test_the_command_line_of_lm_eval_has_our_model(folder, reference, tmp_path, monkeypatch):
    """Indexing the tasks that come with lm-eval would take most of the time."""
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr(
        "lm_eval.tasks.TaskManager.__init__", partialmethod(TaskManager.__init__, include_defaults=False)
    )
    options = ["--tasks", folder / "tasks/choose.yaml", "--device", "cpu", "--output_path", tmp_path, "--log_samples"]
    command("eval", "--model", "hybridlm", "--model_args", f"pretrained={folder}", *options)
    samples = map(json.loads, next(tmp_path.rglob("samples_*")).read_text().splitlines())
    got = [float(score) for sample in samples for score, _ in sample["filtered_resps"]]
    assert got == pytest.approx(reference[0]["choose"][::2], abs=2e-3)
