"""A checkpoint without a head is exported as one, whichever class saved it."""

import json

import pytest
from transformers import AutoModel

from ..tiny import tiny_model
from .helpers import command, edit_json


@pytest.mark.parametrize("saved_as", ["HybridJambaModel", "JambaModel"])
def test_an_inner_model_is_exported_under_either_name_of_its_class(saved_as, tmp_path):
    source, export = tmp_path / "source", tmp_path / "export"
    tiny_model("jamba", AutoModel, tie_word_embeddings=False).save_pretrained(source)
    edit_json(source / "config.json", architectures=[saved_as])
    command("export", source, export, "--auto-architecture")
    assert json.loads((export / "config.json").read_text())["architectures"] == ["AutoModel"]
