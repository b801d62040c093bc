"""Puzzle and Bolt on the GPU's kernels, with Puzzle's state size, which is no power of two."""

import pytest
import torch

from modeling.runtime.resolved import resolve_model

from ..loading.checkpoints import load, with_unused
from ..ops.compare import DEVICE
from ..tiny import close, random_ids, tiny_model, using

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", ["puzzle", "bolt"])]
STATE = {"ssm_state_size": 96, "mamba_head_dim": 64}


@pytest.mark.parametrize("state_size", [96, 128])
@torch.no_grad()
def test_it_decodes_under_graphs_as_the_torch_back_end_reads(name, state_size):
    model = tiny_model(name, **STATE | {"ssm_state_size": state_size}).to(DEVICE)
    ids = random_ids(3, 170).to(DEVICE)
    with using("torch"):
        want = model(ids, use_cache=False).logits
    first = model(ids[:, :150], use_cache=True)
    steps = [model(token, past_key_values=first.past_key_values).logits for token in ids[:, 150:].split(1, dim=1)]
    close(torch.cat([first.logits, *steps], dim=1), want)
    resolved = resolve_model(model.base_model)
    assert resolved.graphs.kept and resolved.fallback_reason is None


def test_it_generates_batches_and_drafts_as_the_torch_back_end(name, tmp_path):
    with_unused(name, tmp_path, **STATE)
    model, ids = load(tmp_path).to(DEVICE), random_ids(2, 9).to(DEVICE)
    model.generation_config.eos_token_id = None
    with using("torch"):
        want = model.generate(ids, max_new_tokens=20, use_cache=False)
    for drafts in ({}, {"use_mtp": True}):
        assert torch.equal(model.generate(ids, max_new_tokens=20, **drafts), want)
        outputs = model.generate_batch(ids.tolist(), max_new_tokens=20, warmup=False, **drafts).values()
        assert [output.generated_tokens for output in outputs] == want[:, 9:].tolist()


def test_its_gradients_are_those_of_the_torch_back_end(name):
    model, ids = tiny_model(name, **STATE, mtp_loss_coef=0.5).to(DEVICE).train(), random_ids(2, 150).to(DEVICE)

    def gradients():
        return torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))

    with using("torch"):
        want = gradients()
    close(gradients(), want)
