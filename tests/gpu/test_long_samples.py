"""Chunks on the GPU's kernels, and offloading through real streams."""

import pytest
import torch
import torch.nn.functional as F

from modeling.layers import checkpointing
from tests.tiny import random_ids, tiny_model
from tests.tuning.conftest import fresh_accelerate  # noqa: F401
from tests.tuning.helpers import QUIET, assert_same, each_family, gradients, logged, tokenizer

pytestmark = pytest.mark.gpu
CHUNK, TIME = 256, 1100


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(checkpointing, "CHUNK_BYTES", 0)
    monkeypatch.setattr(checkpointing, "MIN_CHUNK", CHUNK)


def joined_gradients(model, packed):
    ids = random_ids(2, TIME).cuda()
    positions = torch.cat([torch.arange(size) for size in (CHUNK, CHUNK - 2, TIME - 2 * CHUNK + 2)])[None]
    mask = (torch.arange(TIME) < torch.tensor([[TIME], [700]])).long()
    marks = {"position_ids": positions.cuda(), "attention_mask": mask.cuda()} if packed else {}
    found = gradients(model, model.train()(ids, labels=ids, **marks).loss)
    return torch.cat([gradient.flatten().float() for gradient in found.values()])


@each_family
@pytest.mark.parametrize("packed", [False, True])
def test_offloaded_chunks_give_the_whole_samples_gradients(name, packed):
    model = tiny_model(name).cuda()
    exact = joined_gradients(model, packed)
    model.gradient_checkpointing_enable(offload=True)
    assert_same(joined_gradients(model, packed), exact, 2e-4)
    # bfloat16 takes flash attention, and fla's kernels where they are installed.
    chunked = joined_gradients(model.bfloat16(), packed)
    model.gradient_checkpointing_disable()
    whole = joined_gradients(model, packed)
    assert F.mse_loss(chunked, exact) < 4 * F.mse_loss(whole, exact)


def test_offloading_frees_the_device_and_changes_no_bit_when_the_copies_lag(monkeypatch):
    """Each layer's work is far shorter than the copy of its input."""
    monkeypatch.setattr(checkpointing, "MIN_CHUNK", 4096)
    model = tiny_model("nemotron_h", hidden_size=2048, hybrid_override_pattern="-" * 24).cuda().train()
    embeddings = torch.randn(1, 16384, 2048, device="cuda", requires_grad=True)

    def run(offload):
        model.gradient_checkpointing_enable(offload=offload)
        torch.cuda.reset_peak_memory_stats()
        (found,) = torch.autograd.grad(model.model(inputs_embeds=embeddings)[0].sin().sum(), embeddings)
        return found.cpu(), torch.cuda.max_memory_allocated()

    (expected, peak), (found, offloaded_peak) = run(False), run(True)
    assert torch.equal(found, expected) and offloaded_peak < peak - 16 * embeddings.nbytes


@each_family
def test_trls_activation_offloading_changes_nothing(name, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    records = datasets.Dataset.from_dict({"input_ids": random_ids(2, TIME).tolist()})

    def norms(offload):
        options = {**QUIET, "use_cpu": False, "bf16": False, "max_length": None, "max_steps": 2, "optim": "sgd"}
        settings = trl.SFTConfig(tmp_path, gradient_checkpointing=True, activation_offloading=offload, **options)
        (trainer := trl.SFTTrainer(tiny_model(name), settings, None, records, processing_class=tokenizer())).train()
        return logged(trainer, "grad_norm")

    assert norms(True) == pytest.approx(norms(False), rel=1e-3)
