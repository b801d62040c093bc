import json
import os
import re
import socket
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from examples import finetune
from tests.snippets import PYTHONPATH, run_python, snippets
from tests.tiny import random_ids, tiny_model

from .helpers import DOCS, assert_same, each_family, tokenizer, trainer

CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in [("w1 w2", "café w3"), ("w4", "w5\u2028w6 w7"), ("w8", "w9"), ("w1 w1 w1", "w2")]
]
LINES = [json.dumps({"messages": chat}, ensure_ascii=False) for chat in CHATS]
PARSED = [finetune.Chat(messages=chat) for chat in CHATS]


def arguments(name, folder):
    tiny_model(name).save_pretrained(folder / "base")
    tokenizer().save_pretrained(folder / "base")
    (folder / "chats.jsonl").write_text("\n".join(LINES), encoding="utf-8")
    return [str(folder / part) for part in ("base", "chats.jsonl", "out")] + ["--epochs=2", "--learning-rate=0.01"]


def loss_of(model):
    samples = finetune.encode(dict(enumerate(PARSED)), tokenizer(), 99)
    return model(**finetune.DataCollatorWithFlattening()(samples)).loss


@pytest.mark.once
@each_family
def test_an_adapter_learns_the_chats(name, tmp_path):
    finetune.main(arguments(name, tmp_path))
    model = tiny_model(name)
    before, model.config.model_type = loss_of(model), "renamed"
    assert loss_of(PeftModel.from_pretrained(model, tmp_path / "out")) < before - 0.3


@pytest.mark.slow
@pytest.mark.once
def test_two_processes_under_accelerate_launch_equal_one(tmp_path):
    common = [*arguments("jamba", tmp_path), "--full"]
    finetune.main(common)
    expected = loss_of(AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    assert expected < loss_of(tiny_model("jamba")) - 0.3
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    common[2] = str(tmp_path / "launched")
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        *launch,
        finetune.__file__,
        *common,
        "--batch-size=2",
    ]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "HF_HOME": str(tmp_path)}
    environment["PYTHONPATH"] = PYTHONPATH
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    assert_same(loss_of(AutoModelForCausalLM.from_pretrained(common[2])), expected, 1e-3)


def test_only_the_answer_is_learned():
    (sample,) = finetune.encode({1: PARSED[0]}, tokenizer(), 99)
    assert tokenizer().decode([token for token in sample["labels"] if token >= 0]) == "café w3 </s>"
    with pytest.raises(ValueError, match="line 7: .*--max-length"):
        finetune.encode({7: PARSED[0]}, tokenizer(), 5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n\n"])
def test_data_as_people_save_it(encoding, end, tmp_path):
    (path := tmp_path / "mes données.jsonl").write_bytes((end + end.join(LINES) + end).encode(encoding))
    assert list(finetune.read_chats(path, None).values()) == PARSED


def test_a_legacy_encoding_must_be_named(tmp_path):
    (path := tmp_path / "chats.jsonl").write_bytes(LINES[0].encode("cp1252"))
    with pytest.raises(ValueError, match="--encoding"):
        finetune.read_chats(path, None)
    assert finetune.read_chats(path, "cp1252") == {1: PARSED[0]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "holds no chats"),
        (f"{LINES[0]}\n\n{LINES[0][:-3]}", "line 3, which must be one JSON object"),
        ('{"text": "w1"}', "line 1, messages: Field required"),
        (LINES[0].replace('"content"', '"value"'), 'line 1, messages.0: .*needs "content"'),
        (LINES[0].replace('"user"', '"User "'), "line 1, messages.0.role: Input should be 'system'"),
    ],
)
def test_bad_data_stops_before_the_model_is_read(text, message, tmp_path):
    (path := tmp_path / "chats.jsonl").write_text(text, encoding="utf-8")
    with pytest.raises(SystemExit, match=message):
        finetune.main([str(tmp_path / "absent"), str(path), str(tmp_path / "out")])


def snippet(word):
    (code,) = (code for code in snippets(DOCS, "python") if word in code)
    return code


def test_the_documented_lora_snippet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, model, ids = snippet("all-linear"), tiny_model("nemotron_h-moe"), random_ids(1, 5)
    model.save_pretrained(re.search(r'"(nvidia/.+)"', code)[1])
    scope = run_python(code)
    assert b"out_proj.lora_A" in (tmp_path / "adapter" / "adapter_model.safetensors").read_bytes()
    assert_same(scope["model"](ids).logits, model(ids).logits)


@each_family
def test_the_documented_trainer_spares_the_recurrences_from_decay(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = run_python(snippet("get_decay_parameter_names"))
    for kind in (scope["HybridTrainer"], finetune.HybridTrainer):
        model = tiny_model(name)
        groups = trainer(model, tmp_path, kind, weight_decay=0.1).create_optimizer().param_groups
        decayed = {weight for group in groups if group["weight_decay"] for weight in group["params"]}
        spared = [p for key, p in model.named_parameters() if re.search(r"\.(A_log|D|dt_bias|dt_proj\.bias)$", key)]
        assert spared and decayed.isdisjoint(spared)
        assert {m.weight for m in model.modules() if isinstance(m, torch.nn.Linear)} <= decayed
