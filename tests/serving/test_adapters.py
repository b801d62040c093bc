"""`hybridlm serve --adapter`, and an adapter's folder as the model."""

import asyncio
import json
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from modeling.serving import launch
from modeling.serving.app import Server

from ..hub.helpers import edit_json, fails, put_in_cache
from .formats import tokenizer_for
from .helpers import random_model

PROMPT = [5, 6, 7, 8]
CONFIGS = {
    "first": {"target_modules": ["in_proj", "q_proj"], "init_lora_weights": False},
    "second": {"target_modules": ["o_proj"], "init_lora_weights": False, "modules_to_save": ["norm_f"]},
    "pissa": {"target_modules": ["q_proj"], "init_lora_weights": "pissa"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    random_model("nemotron_3").save_pretrained(folder / "base")
    tokenizer_for("nemotron_3").save_pretrained(folder / "base")
    for name, config in CONFIGS.items():
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), LoraConfig(r=2, **config))
        for key, weight in model.named_parameters():
            if "modules_to_save" in key:
                weight.data.mul_(1.5)
        model.save_pretrained(folder / name)
    return folder


async def ask(server, path, body=None):
    sent, incoming = [], asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "headers": [], "query_string": b""}
    await server.app(scope, incoming.get, lambda message: asyncio.sleep(0, sent.append(message)))
    return json.loads(sent[1]["body"])


def alone(source):
    model = AutoModelForCausalLM.from_pretrained(source)
    return model.generate_batch([PROMPT], max_new_tokens=4, logprobs=0)["req_0"].logprobs


def served(*options):
    model, _ = launch.load(launch.Options(*map(str, options)))
    return model.generate_batch([PROMPT], max_new_tokens=4, logprobs=0)["req_0"].logprobs


@pytest.mark.parametrize("own, drafter", [("base", "lookup"), ("first", None)])
def test_each_adapter_is_a_model_and_answers_as_it_does_alone(own, drafter, folder):
    sources = {"tiny": own, "org/sql-v1.5": "first", "sql": "second"}
    adapters = [(name, str(folder / source)) for name, source in list(sources.items())[1:]]
    options = launch.Options(str(folder / own), served_model_name="tiny", adapters=adapters, drafter=drafter)

    async def talk(server):
        body = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 0}
        asked = [ask(server, "/v1/completions", {**body, "model": name}) for name in (*sources, "other")]
        return await asyncio.gather(ask(server, "/v1/models"), ask(server, "/v1/models/org/sql-v1.5"), *asked)

    with launch.running(*launch.load(options), options) as service:
        listed, one, *answers, unknown = asyncio.run(talk(Server(service, 16, None)))
    assert [model["id"] for model in listed["data"]] == [answer["model"] for answer in answers] == list(sources)
    assert one == listed["data"][1] and "only 'tiny', 'org/sql-v1.5', 'sql'" in unknown["error"]["message"]
    want = {source: alone(folder / source) for source in ("base", "first", "second")}
    assert want["base"] != pytest.approx(want["first"], abs=1e-3) and want["base"] != pytest.approx(
        want["second"], abs=1e-3
    )
    for answer, source in zip(answers, sources.values()):
        assert answer["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(want[source], abs=1e-4)


def test_a_bad_adapter_is_refused_by_name(folder, tmp_path):
    serve, first = ("serve", folder / "base", "--port", 0, "--adapter"), f"a={folder / 'first'}"
    fails("has no adapter_config.json", *serve, f"a={folder / 'base'}")
    fails("Two models are named a", *serve, first, "--adapter", first)
    fails("--adapter b=.* changes weights that all models", *serve, first, "--adapter", f"b={folder / 'pissa'}")
    (tmp_path / "adapter_config.json").write_bytes((folder / "first" / "adapter_config.json").read_bytes())
    fails("The adapter .* does not load", *serve, f"a={tmp_path}")


def test_an_adapter_that_has_lost_its_base_is_given_one(folder, tmp_path):
    moved = shutil.copytree(folder / "first", tmp_path / "moved")
    fails("--base is for an adapter", "chat", folder / "base", "--base", folder / "base")
    for base, words in ((None, "names no base model"), (str(tmp_path / "gone"), "base model of .* was not found")):
        edit_json(moved / "adapter_config.json", base_model_name_or_path=base)
        fails(f"{words}.* --base", "chat", moved)
    assert served(moved, folder / "base") == alone(folder / "first")


def test_an_adapter_is_served_with_its_bases_config_beside_it_and_as_windows_saves_it(folder, tmp_path):
    own = shutil.copytree(folder / "first", tmp_path / "own")
    shutil.copy(folder / "base/config.json", own)
    (config := own / "adapter_config.json").write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    assert served(own) == alone(folder / "first")


def test_an_adapter_and_its_base_come_from_the_hub(folder, tmp_path, monkeypatch):
    own = shutil.copytree(folder / "first", tmp_path / "own")
    edit_json(own / "adapter_config.json", base_model_name_or_path="org/base")
    put_in_cache(folder / "base", tmp_path / "hub", "org/base"), put_in_cache(own, tmp_path / "hub", "org/adapter")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert served("org/adapter") == alone(folder / "first")


@pytest.mark.parametrize(
    "key, value",
    [
        *(("peft_type", "lora"), ("r", 2.0), ("rank_pattern", {"q_proj": "2"}), ("lora_dropout", None)),
        *(("lora_alpha", float("nan")), ("alpha_pattern", {"q_proj": float("inf")}), ("use_rslora", "false")),
    ],
)
def test_every_command_refuses_a_bad_value_by_its_key(key, value, folder, tmp_path):
    own = shutil.copytree(folder / "first", tmp_path / "own")
    edit_json(own / "adapter_config.json", **{key: value})
    beside = ("serve", folder / "base", "--port", 0, "--adapter", f"a={own}")
    for arguments in (("export", own, tmp_path / "out"), ("chat", own), beside):
        fails(f"adapter_config.json has `{key}`", *arguments)
