"""The fused decode step against an uncached forward: on the GPU if there is one, else through Triton's interpreter."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from modeling.runtime import stage as decode

from ..ops.compare import DEVICE
from ..tiny import TINY, random_ids, tiny_model, using


@pytest.fixture
def fused_steps(monkeypatch):
    """Counts the steps that took the fused path."""
    calls, run = [], decode.Plan.run
    monkeypatch.setattr(decode.Plan, "run", lambda *args: calls.append(1) or run(*args))
    return calls


@torch.no_grad()
def assert_steps_match(model, rows, prompt, steps):
    ids = random_ids(rows, prompt + steps).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[1:, 1:4] = 0
    with using("torch"):
        want = model(ids, attention_mask=mask, use_cache=False).logits[:, prompt:]
        cache = model(ids[:, :prompt], attention_mask=mask[:, :prompt], use_cache=True).past_key_values
    with using("triton"):
        got = [model(ids[:, t : t + 1], past_key_values=cache).logits for t in range(prompt, prompt + steps)]
    torch.testing.assert_close(torch.cat(got, 1), want, atol=3e-4, rtol=0)


@pytest.mark.once
@pytest.mark.parametrize("name", TINY)
def test_one_row_across_a_growth_of_the_cache(name, fused_steps):
    model = tiny_model(name).to(DEVICE)
    assert_steps_match(model, rows=1, prompt=60, steps=6 if DEVICE.type == "cuda" or name == "plamo2" else 1)
    assert_steps_match(model, rows=1, prompt=130, steps=1)
    assert len(fused_steps) >= 2


@pytest.mark.once
@pytest.mark.parametrize("name", TINY)
def test_rows_of_different_lengths_across_a_window(name, fused_steps):
    assert_steps_match(tiny_model(name).to(DEVICE), rows=2, prompt=7, steps=2)
    assert len(fused_steps) == 2


@pytest.mark.once
@pytest.mark.parametrize("name", ["jamba", "kimi_linear", "plamo2"])
def test_under_lora(name, fused_steps):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    assert_steps_match(get_peft_model(tiny_model(name), config).eval().to(DEVICE), rows=1, prompt=5, steps=2)
    assert len(fused_steps) == 2


def test_a_hook_is_never_bypassed(fused_steps):
    model = tiny_model("nemotron_h").to(DEVICE)
    model.backbone.layers[1].register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_steps_match(model, rows=1, prompt=5, steps=1)
    assert not fused_steps


def test_the_run_ahead_loop_equals_the_stock_one(fused_steps):
    model, ids = tiny_model("nemotron_h", hybrid_override_pattern="M-").to(DEVICE), random_ids(2, 3).to(DEVICE)

    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    def sample(**options):
        torch.manual_seed(3)
        streamer = Streamer()
        out = model.generate(ids, max_new_tokens=4, do_sample=True, top_p=0.9, streamer=streamer, **options)
        return out.tolist(), [x if x is None else x.tolist() for x in streamer], torch.rand(1, device=DEVICE).item()

    with using("torch"):
        free = sample()[0]
        ends = [free[0][3], free[1][5]]  # row 0 ends at once, and row 1 before the limit
        want = sample(eos_token_id=ends)
    assert want[0][0][4:] == [0, 0] and not fused_steps
    with using("triton"):
        assert sample(eos_token_id=ends) == want
    assert len(fused_steps) == 3
