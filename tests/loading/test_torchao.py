"""TorchAoConfig, whose quantised weights are tensor subclasses inside plain Linear modules."""

import re

import pytest
import torch
from transformers import TorchAoConfig

from hub_upload.verify import verify

from ..ops.compare import DEVICE
from ..tiny import TINY, random_ids, tiny_model, using
from .checkpoints import assert_same, load

quantization = pytest.importorskip("torchao.quantization")


def quantised_and_twin(name, folder, kind="Int8WeightOnlyConfig", **options):
    tiny_model(name).save_pretrained(folder)
    model = load(folder, quantization_config=TorchAoConfig(getattr(quantization, kind)(), **options))
    twin = load(folder, stack_experts=False)
    twin.load_state_dict(
        {key: t if type(t) is torch.Tensor else t.dequantize() for key, t in model.state_dict().items()}
    )
    return model, twin


def quantised_names(model):
    return {key for key, weight in model.named_parameters() if type(weight) is not torch.nn.Parameter}


@pytest.mark.parametrize("name", TINY)
def test_it_equals_its_dequantised_twin_and_loads_again(name, tmp_path):
    model, twin = quantised_and_twin(name, tmp_path)
    linears = {f"{path}.weight" for path, module in twin.named_modules() if type(module) is torch.nn.Linear}
    assert quantised_names(model) == {k for k in linears if not re.search("lm_head|dt_proj|f_b_proj", k)}
    assert_same(model, twin, 1e-3)
    model.save_pretrained(tmp_path / "saved")
    verify(tmp_path / "saved", headers_only=True)
    assert_same(load(tmp_path / "saved"), twin, 1e-3)


def test_the_head_is_quantised_on_request(tmp_path):
    model, twin = quantised_and_twin("nemotron_h", tmp_path, include_input_output_embeddings=True)
    assert "lm_head.weight" in quantised_names(model)
    assert_same(model, twin, 1e-3)


@pytest.mark.once
@pytest.mark.parametrize("name", ["phi4flash", "kimi_linear", "plamo2"])
def test_the_step_kernels_call_every_quantised_projection(name, tmp_path, passes):
    model, twin = quantised_and_twin(name, tmp_path, "Float8WeightOnlyConfig", modules_to_not_convert=["lm_head"])
    assert any(key.endswith(("dt_proj.weight", "f_b_proj.weight")) for key in quantised_names(model))
    model, ids = model.to(DEVICE), random_ids(1, 5)
    with torch.no_grad():
        with using("torch"):
            cache = model(ids[:, :4].to(DEVICE)).past_key_values
        with using("triton"):
            logits = model(ids[:, 4:].to(DEVICE), cache=cache).logits
    assert [(shape.decodes, shape.prefills) for shape in passes] == [(1, 0)]
    torch.testing.assert_close(logits.cpu(), twin(ids).logits[:, 4:], atol=1e-3, rtol=0)
