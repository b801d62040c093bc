"""transformers' own ModelTesterMixin. It is only in the source distribution, which pip fetches once."""

import functools
import importlib.util
import random
import subprocess
import sys
import tarfile
import tempfile
import types
import unittest
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from modeling.families import FAMILIES
from tests.snippets import ROOT
from tests.tiny import TINY, random_ids, tiny_config

pytest.importorskip("parameterized")
pytestmark = [pytest.mark.once, pytest.mark.slow]


def fetch_source():
    version = transformers.__version__
    source = ROOT / ".pytest_cache" / f"transformers-{version}" / "test_modeling_common.py"
    if source.exists():
        return source
    source.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        options = ["--no-deps", "--no-binary=transformers", "--no-build-isolation", "--retries=1", "--dest", scratch]
        command = [sys.executable, "-m", "pip", "download", f"transformers=={version}", *options]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip(f"pip cannot download the source of transformers {version}", allow_module_level=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            code = archive.extractfile(f"transformers-{version}/tests/{source.name}").read()
        Path(scratch, source.name).write_bytes(code)
        return Path(scratch, source.name).replace(source)


def load_mixin():
    """The source distribution lacks two mixins that the file imports. Empty classes stand in for them."""
    package = "transformers_tests"
    for name, mixin in {"exporters.test_export": "Export", "generation.test_utils": "Generation"}.items():
        module = sys.modules[f"{package}.{name}"] = types.ModuleType(name)
        setattr(module, f"{mixin}TesterMixin", type(mixin, (), {}))
    spec = importlib.util.spec_from_file_location(f"{package}.test_modeling_common", fetch_source())
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.global_rng = random  # its own generator has no seed
    return module.ModelTesterMixin


class Inputs:
    """What the mixin calls its model tester."""

    batch_size, seq_length, is_training = 2, 7, True

    def __init__(self, name):
        self.name, config = name, tiny_config(name)
        for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"):
            setattr(self, key, getattr(config, key))

    def get_config(self):
        return tiny_config(self.name)

    def prepare_config_and_inputs_for_common(self):
        ids = random_ids(self.batch_size, self.seq_length).to(transformers.testing_utils.torch_device)
        return self.get_config(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


SKIPPED = {
    "test_num_layers_is_small": "a rule for transformers' own CI; it takes up to 8 layers to have one of each kind",
    "test_generation_tester_mixin_inheritance": "GenerationTesterMixin is not in the source distribution",
}
# These take most of the time, and what they vary lies below the heads.
ONE_HEAD = ("test_eager_matches_sdpa_inference", "test_bc_torch_dtype")
NAME_TABLES = {
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}


class Common(load_mixin()):
    def __init_subclass__(cls, name, **options):
        cls.name, cls.classes = name, FAMILIES[TINY[name]["model_type"]].models
        cls.all_model_classes = tuple(cls.classes.values())
        super().__init_subclass__(**options)

    def setUp(self):
        if self._testMethodName in SKIPPED:
            self.skipTest(SKIPPED[self._testMethodName])
        if "pad_right_no_attn_mask" in self._testMethodName:
            self.skipTest("without a mask nothing is padded, so it repeats the test that pads on the left")
        if self._testMethodName.startswith(ONE_HEAD):
            self.all_model_classes = (self.classes["AutoModelForCausalLM"],)
        self.model_tester = Inputs(self.name)
        for auto, table in NAME_TABLES.items():  # the mixin tells a class's task by them
            self.apply(mock.patch.dict(table, under_test=self.classes[auto].__name__))

    def apply(self, patch):
        patch.start()
        self.addCleanup(patch.stop)

    def test_attention_outputs(self):
        """Only attention layers have weights."""
        kinds = self.model_tester.get_config().layer_types
        self.model_tester.num_hidden_layers = kinds.count("full_attention") + kinds.count("sliding_attention")
        super().test_attention_outputs()

    def test_retain_grad_hidden_states_attentions(self):
        """Attention weights are computed beside the output, so no gradient passes through them."""
        self.has_attentions = False
        super().test_retain_grad_hidden_states_attentions()

    def test_model_weights_reload_no_missing_tied_weights(self):
        """It loads an empty checkpoint, which we refuse unless asked."""
        for model_class in self.all_model_classes:
            lenient = functools.partial(model_class.from_pretrained, allow_missing_weights=True)
            self.apply(mock.patch.object(model_class, "from_pretrained", lenient))
        super().test_model_weights_reload_no_missing_tied_weights()


class TestPhi4Flash(Common, unittest.TestCase, name="phi4flash"):
    pass


class TestJamba(Common, unittest.TestCase, name="jamba"):
    pass


class TestNemotronH(Common, unittest.TestCase, name="nemotron_h-moe"):
    pass


class TestKimiLinear(Common, unittest.TestCase, name="kimi_linear"):
    pass


class TestPlamo2(Common, unittest.TestCase, name="plamo2"):
    def test_resize_embeddings_untied(self):
        self.skipTest("an untied head keeps the published layout, with rows rounded up to 16: see test_families.py")
