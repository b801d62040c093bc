import json
import shutil

import pytest

from hub_upload.export import export

from ..tiny import tiny_model
from .vocabularies import KIMI_K3_MARKERS, write_kimi, write_plamo, write_tokenizer_json

TOKENIZER_WRITERS = {
    "phi4flash": lambda folder: write_tokenizer_json(folder, "GPT2Tokenizer", own_pattern=True),
    "jamba": lambda folder: write_tokenizer_json(folder, "LlamaTokenizer", own_pattern=True),
    "nemotron_h-moe": lambda folder: write_tokenizer_json(folder, "PreTrainedTokenizerFast", own_pattern=True),
    "kimi_linear": write_kimi,
    "kimi_k3": lambda folder: write_kimi(folder, markers=KIMI_K3_MARKERS),
    "plamo2": write_plamo,
}
STALE_FILES = ["configuration_old.py", "modeling_old.py", "tokenization_plamo.py", "tokenization_kimi.py"]
SOURCE_CARD = "---\nlicense: other\nlicense_name: own-terms\ntags: [old]\n---\n# The publisher's card\n"


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """A publisher's repo of each model type, with code that must never run. Jamba's is in shards."""
    folders = {name: tmp_path_factory.mktemp("modèles publiés") / name for name in TOKENIZER_WRITERS}
    for name, folder in folders.items():
        tiny_model(name, vocab_size=2048).save_pretrained(folder, max_shard_size="300KB" if name == "jamba" else "1GB")
        TOKENIZER_WRITERS[name](folder)
        config = json.loads((folder / "config.json").read_text())
        config["auto_map"] = {"AutoConfig": "configuration_old.Config", "AutoModelForCausalLM": "modeling_old.Model"}
        config.get("text_config", {})["auto_map"] = config["auto_map"]
        (folder / "config.json").write_text(json.dumps(config))
        for stale in STALE_FILES:
            (folder / stale).write_text("raise SystemExit('stale code ran')")
        (folder / "LICENSE.txt").write_text("The publisher's terms")
        (folder / "README.md").write_text(SOURCE_CARD)
    return folders


@pytest.fixture(scope="session")
def exports(sources, tmp_path_factory):
    parent = tmp_path_factory.mktemp("exportés ici")
    for name, source in sources.items():
        export(str(source), parent / name)
    return {name: parent / name for name in sources}


@pytest.fixture
def source(sources, tmp_path):
    return shutil.copytree(sources["jamba"], tmp_path / "source")
