"""Which checkpoints get FP8 activations, and that a whole model then rounds each of them once, in the kernel before."""

import pytest
import torch
from transformers import FineGrainedFP8Config

from modeling.ops.activation import kernels
from modeling.ops.norm import kernels as norms

from ..hub.helpers import command
from ..ops.compare import DEVICE
from ..tiny import random_ids, tiny_model, using
from . import checkpoints
from .checkpoints import load, packed


def rounding(model):
    return {path for path, layer in packed(model).items() if layer.rounds_inputs}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    tiny_model("nemotron_h").save_pretrained(folder / "source")
    command("quantize", folder / "source", folder / "fp8", "--format", "fp8")
    return folder


def test_our_own_copies_declare_them_and_one_argument_keeps_them_wide(copies, tmp_path):
    for model in (load(copies / "fp8"), load(copies / "source", quantization_config=FineGrainedFP8Config())):
        assert rounding(model) == packed(model).keys() != set()
    wide = load(copies / "fp8", fp8_activations=False)
    wide.save_pretrained(tmp_path)
    assert not rounding(wide) and rounding(load(tmp_path))


def test_in_a_mixed_checkpoint_only_the_fp8_layers_round(tmp_path):
    checkpoints.nemotron_mixed(tmp_path)
    assert {path.rpartition(".")[2] for path in rounding(load(tmp_path))} == {"in_proj", "out_proj"}


@torch.no_grad()
def test_a_model_rounds_in_its_norms_unless_a_hook_may_change_their_output(copies, spy):
    narrow, wide = (load(copies / "fp8", dtype=torch.bfloat16, fp8_activations=on).to(DEVICE) for on in (True, False))
    ids = random_ids(1, 20).to(DEVICE)
    with using("triton"):
        want, got = wide(ids).logits.float(), narrow(ids).logits.float()
        assert 0.02 < (got - want).norm() / want.norm() < 0.15

        calls = spy((kernels, "activate_rounded"), (norms, "norm_rounding"))
        narrow(random_ids(1, 40).to(DEVICE))
        # Each MLP's activation and the attention's output are left. The norms are six of the stream and two gated ones.
        assert (calls.count("activate_rounded"), calls.count("norm_rounding")) == (3, 8)

        for model in (narrow, wide):
            model.backbone.layers[1].mixer.register_forward_pre_hook(lambda _, inputs: inputs[0].neg_())
        want, got = wide(ids).logits.float(), narrow(ids).logits.float()
        assert (got - want).norm() / want.norm() < 0.15
