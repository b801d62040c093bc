"""After our import the ids are those of the tokenizer's own file."""

import json
import shutil

import pytest
import transformers
from transformers import AutoProcessor, AutoTokenizer, GPT2Tokenizer, TokenizersBackend, pipeline

from hub_upload.export import export
from modeling.compat.tokenizers import load_without_hybridlm
from modeling.plamo2.tokenization_plamo2 import Plamo2Tokenizer

from ..hub.helpers import edit_json, put_in_cache, write_files
from ..hub.test_tokenizers import plain_plamo, tiktoken_for
from ..hub.vocabularies import KIMI_K3_MARKERS, write_kimi, write_plamo, write_tokenizer_json
from ..tiny import tiny_config, tiny_model

TEXT = "aab 1234 camelCase'S 日本語の中文      😀"


def write_with_tokenizer_json(name, folder):
    """Returns the ids that the file gives."""
    tiny_config(name).save_pretrained(folder)
    return write_tokenizer_json(folder, "GPT2Tokenizer", own_pattern=True).encode(TEXT).ids


def write_with_own_file(name, folder):
    """Returns the ids by an outside reader of the file."""
    tiny_config(name).save_pretrained(folder)
    return plain_plamo(TEXT, write_plamo(folder)) if name == "plamo2" else tiktoken_for(write_kimi(folder)).encode(TEXT)


def ids(tokenizer):
    return tokenizer.encode(TEXT, add_special_tokens=False)


@pytest.mark.parametrize(
    ("write", "name", "declared"),
    [
        *((write_with_tokenizer_json, name, "GPT2Tokenizer") for name in ("phi4flash", "jamba", "kimi_linear")),
        *((write_with_tokenizer_json, "nemotron_h", name) for name in ("Qwen2TokenizerFast", "LlamaTokenizer", None)),
        *((write_with_tokenizer_json, "plamo2", name) for name in ("GPT2TokenizerFast", "Plamo2Tokenizer")),
        *((write_with_own_file, "plamo2", name) for name in ("PlamoTokenizer", "PreTrainedTokenizerFast", None)),
        (write_with_own_file, "kimi_linear", "PreTrainedTokenizerFast"),
        (write_with_own_file, "kimi_k3", None),
    ],
)
@pytest.mark.parametrize("where", ["tokenizer_config.json", "config.json"])
def test_the_file_decides_by_import_after_a_save_and_in_an_export(tmp_path, write, name, declared, where):
    source, saved, exported = (tmp_path / part for part in ("source", "saved", "exported"))
    want = write(name, source)
    edit_json(source / "tokenizer_config.json", tokenizer_class=None)
    edit_json(source / where, tokenizer_class=declared)
    tokenizer = AutoTokenizer.from_pretrained(source)
    assert ids(tokenizer) == ids(AutoProcessor.from_pretrained(source)) == want
    tokenizer.save_pretrained(saved)
    assert ids(AutoTokenizer.from_pretrained(saved)) == want
    export(str(source), exported, code_only=True, code_repo="org/code")
    assert ids(load_without_hybridlm(exported, trust_remote_code=False)) == want


def test_by_hub_id_in_a_subfolder_and_beside_an_adapter(tmp_path):
    want = write_with_tokenizer_json("phi4flash", tmp_path / "repo" / "model")
    assert ids(load_without_hybridlm(tmp_path / "repo" / "model")) != want, "the vocabulary no longer shows the fault"
    put_in_cache(tmp_path / "repo", tmp_path / "hub", "org/repo")
    options = {"subfolder": "model", "cache_dir": tmp_path / "hub", "local_files_only": True}
    assert ids(AutoTokenizer.from_pretrained("org/repo", **options)) == want
    adapter = shutil.copytree(tmp_path / "repo" / "model", tmp_path / "adapter", ignore=lambda *_: ["config.json"])
    write_files(adapter, {"adapter_config.json": json.dumps({"base_model_name_or_path": f"{tmp_path}/repo/model"})})
    assert ids(AutoTokenizer.from_pretrained(adapter)) == want


def test_without_a_tokenizer_config(tmp_path):
    want = write_with_own_file("plamo2", tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    assert ids(AutoTokenizer.from_pretrained(tmp_path)) == want


def test_plamos_older_name_without_a_config_and_in_the_first_plamo(tmp_path):
    write_plamo(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="PlamoTokenizer")
    assert type(AutoTokenizer.from_pretrained(tmp_path)) is Plamo2Tokenizer
    write_files(tmp_path, {"config.json": '{"model_type": "plamo"}'})
    with pytest.raises(ValueError, match="custom code"):
        AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)


def test_other_models_and_other_files_keep_their_declared_class(tmp_path):
    write_with_tokenizer_json("phi4flash", tmp_path)
    assert type(AutoTokenizer.from_pretrained(tmp_path, config=transformers.GPT2Config())) is GPT2Tokenizer
    assert type(AutoTokenizer.from_pretrained(tmp_path, tokenizer_type="gpt2")) is GPT2Tokenizer
    AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert type(AutoTokenizer.from_pretrained(tmp_path)) is GPT2Tokenizer


def test_a_users_own_class_runs_only_if_it_is_trusted(tmp_path):
    write_with_tokenizer_json("nemotron_h", tmp_path)
    write_files(tmp_path, {"mine.py": "import transformers\nclass Mine(transformers.TokenizersBackend): ...\n"})
    edit_json(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "mine.Mine"]})
    assert type(AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)).__name__ == "Mine"
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path / "saved")
    assert type(tokenizer) is TokenizersBackend
    assert "auto_map" not in (tmp_path / "saved" / "tokenizer_config.json").read_text()


def test_kimi_k3_with_the_publishers_vision_files_asks_nothing(tmp_path, monkeypatch):
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "no")
    tiny_model("kimi_k3", vocab_size=2048).save_pretrained(tmp_path)
    write_kimi(tmp_path, markers=KIMI_K3_MARKERS)
    auto_map = {"AutoProcessor": "processor.K3Processor", "AutoImageProcessor": "vision.K3VisionProcessor"}
    write_files(tmp_path, {"preprocessor_config.json": json.dumps({"auto_map": auto_map})})
    chat = [{"role": "user", "content": "aab"}]
    answer = pipeline("text-generation", str(tmp_path))(chat, max_new_tokens=2)[0]["generated_text"][-1]
    assert answer["role"] == "assistant" and AutoProcessor.from_pretrained(tmp_path).apply_chat_template(chat).input_ids
    assert not questions
