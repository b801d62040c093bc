"""The runner against an uncached forward: on the GPU if there is one, else in torch and in Triton's interpreter."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from modeling import HybridCache
from modeling.runtime.padded_pass import Wanted
from modeling.runtime.prefill import _read_chunk
from modeling.runtime.runner import ModelRunner
from modeling.state.flat_batch import ForwardBatch
from modeling.state.pool import StatePool

from ..loading.checkpoints import QUANTISED, load
from ..ops.compare import DEVICE
from ..tiny import TINY, close, random_ids, tiny_model, using

# The interpreter takes about a second for a pass, so these have each kind of layer once.
SHORT = {
    "phi4flash": {},
    "jamba": {"num_hidden_layers": 2},
    "nemotron_h": {"hybrid_override_pattern": "M*-"},
    "nemotron_h-moe": {"hybrid_override_pattern": "E*"},
    "kimi_linear": {},
    "kimi_k3": {},
    "plamo2": {},
}


@torch.no_grad()
def play(name, seed, turns, backends, longest, device=DEVICE, **changes):
    """Random arrivals, forks, drops and mixed passes on one pool. Returns the kinds of turn that it played."""
    model = tiny_model(name, **(changes or SHORT[name])).to(device).get_decoder()
    rng = random.Random(f"{name}{seed}")
    pool, texts, played = StatePool(ModelRunner(model).resolved.specs), {}, set()
    for turn in range(turns):
        if len(texts) > 3:
            pool.free([dropped := rng.choice(list(texts))])
            del texts[dropped]
        if texts and turn % 2:
            parent = rng.choice(list(texts))
            texts[pool.fork([parent])[0]] = list(texts[parent])
        else:
            texts[pool.add(1)[0]] = []
        sequences, backend = rng.sample(list(texts), min(len(texts), 3)), backends[turn % len(backends)]
        steps = rng.randint(len(sequences) > 1, len(sequences))
        counts = [1] * steps + [rng.choice([1, 2, 9, longest]) for _ in sequences[steps:]]
        new = [[rng.randrange(3, 96) for _ in range(count)] for count in counts]
        with using(backend):
            runner, kept = ModelRunner(model), rng.choice([0, 1, 2])
            if backend != "torch":
                embeddings = model.get_input_embeddings()(torch.tensor(sum(new, []), device=device))
                output = runner.execute(ForwardBatch(pool, sequences, counts, steps, kept), embeddings)
                runner.commit(output)
                got = output.hidden.split([min(count, kept or count) for count in counts])
            else:
                ids = torch.tensor([[0] * (max(counts) - len(row)) + row for row in new], device=device)
                hidden = _read_chunk(
                    runner, pool, sequences, model.get_input_embeddings()(ids), ids.cpu() > 0, None, Wanted(kept)
                )[0]
                got = [row[-min(count, kept or count) :] for row, count in zip(hidden, counts)]
        played.add((backend, steps > 0, steps < len(sequences)))
        for sequence, tokens, outputs in zip(sequences, new, got):
            texts[sequence] += tokens
            with using("torch"):
                want = model(torch.tensor([texts[sequence]], device=device), use_cache=False).last_hidden_state
            close(outputs, want[0, -len(outputs) :])
    pool.free(texts)
    assert not pool.used and not any(table.used for table in pool.tables.values())
    return played


@pytest.mark.once
@pytest.mark.parametrize("name", TINY)
def test_random_slots_forks_and_mixed_passes(name):
    assert ("torch", True, True) in play(name, 0, 24, ["torch"], 70)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("name", TINY)
def test_random_slots_forks_and_mixed_passes_through_the_kernels(name):
    """Every third pass is in torch, which has to read what the kernels left, and leave what they can read."""
    turns = 60 if DEVICE.type == "cuda" else 5
    played = play(name, 0, turns, ["triton", "triton", "torch"], 70 if DEVICE.type == "cuda" else 12)
    assert {(True, True), (True, False)} & {kinds[1:] for kinds in played if kinds[0] == "triton"}


@torch.no_grad()
def assert_steps_match(model, rows, prompt, steps):
    """Returns the cache's size before and after the steps."""
    ids = random_ids(rows, prompt + steps).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[1:, 1:4] = 0
    with using("torch"):
        want = model(ids, attention_mask=mask, use_cache=False).logits[:, prompt:]
        cache = model(ids[:, :prompt], attention_mask=mask[:, :prompt], use_cache=True).past_key_values
    sizes, got = [], []
    with using("triton"):
        for t in range(prompt, prompt + steps):
            got.append(model(ids[:, t : t + 1], past_key_values=cache).logits)
            sizes.append(cache.nbytes)
    close(torch.cat(got, 1), want)
    return sizes[0], sizes[-1]


@pytest.mark.once
@pytest.mark.parametrize("name", TINY)
def test_steps_across_a_growth_of_the_pool(name, passes):
    first, last = assert_steps_match(tiny_model(name, **SHORT[name]).to(DEVICE), rows=1, prompt=63, steps=2)
    assert last > first and len(passes) == 2


@pytest.mark.once
@pytest.mark.parametrize("name", ["jamba", "kimi_linear", "plamo2"])
def test_under_lora(name, passes):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_bias=name == "kimi_linear")
    model = get_peft_model(tiny_model(name, **SHORT[name]), config).eval().to(DEVICE)
    assert_steps_match(model, rows=2, prompt=5, steps=1)
    assert len(passes) == 1


@pytest.mark.once
@pytest.mark.parametrize("name, targets", [("nemotron_mixed", ["in_proj", "up_proj"]), ("k3_mxfp4", ["kv_b_proj"])])
def test_quantised_experts_under_lora_keep_the_graphs(name, targets, passes, tmp_path):
    QUANTISED[name](tmp_path)
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = get_peft_model(load(tmp_path), config).eval().to(DEVICE)
    assert_steps_match(model, rows=2, prompt=5, steps=1)
    assert len(passes) == 1 and ModelRunner(model.get_decoder()).resolved.graphs.enabled


@pytest.mark.once
@torch.no_grad()
def test_padding_and_kept_positions_through_the_kernels(passes):
    model, ids = tiny_model("nemotron_h", hybrid_override_pattern="M*").to(DEVICE), random_ids(3, 9).to(DEVICE)
    mask = torch.tensor(
        [[0, 0, 1, 1, 0, 1, 1, 0, 1], [1, 1, 1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 1, 0]], device=DEVICE
    )
    with using("torch"):
        want = model(ids, mask, use_cache=False).logits
    with using("triton"):
        close(model(ids, mask, use_cache=False, logits_to_keep=3).logits, want[:, -3:])
        cache = HybridCache()
        got = [model(ids[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in ((0, 5), (5, 8), (8, 9))]
    close(torch.cat(got, 1), want)
    assert len(passes) == 4


def test_a_hook_is_never_bypassed(passes):
    model = tiny_model("nemotron_h", hybrid_override_pattern="M-").to(DEVICE)
    assert_steps_match(model, rows=1, prompt=5, steps=1)
    model.backbone.layers[1].register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_steps_match(model, rows=1, prompt=5, steps=1)
    model.backbone.layers[0].mixer.conv1d.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_steps_match(model, rows=1, prompt=5, steps=1)
    assert len(passes) == 2


class Streamer(list):
    put = list.append

    def end(self):
        self.append(None)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_our_loop_equals_transformers_and_leaves_the_cache_exact(backend, passes):
    model, ids = tiny_model("nemotron_h", hybrid_override_pattern="M").to(DEVICE), random_ids(2, 3).to(DEVICE)
    detailed = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}

    def sample(**options):
        torch.manual_seed(3)
        streamer = Streamer()
        out = model.generate(ids, max_new_tokens=4, do_sample=True, top_p=0.9, streamer=streamer, **options)
        drawn = getattr(out, "sequences", out).tolist(), [x if x is None else x.tolist() for x in streamer]
        return (*drawn, torch.rand(1, device=DEVICE).item()), out

    with using("torch"):
        free = sample()[1].tolist()
        ends = [free[0][3], free[1][5]]  # row 0 ends at once, and row 1 before the limit
        want, stock = sample(eos_token_id=ends, output_attentions=True, **detailed)  # attentions take its loop
    assert want[0][0][4:] == [0, 0]
    with using(backend):
        assert sample(eos_token_id=ends)[0] == want
        got, ours = sample(eos_token_id=ends, **detailed)
    assert got == want and bool(passes) == (backend == "triton")
    close((ours.scores, ours.logits), (stock.scores, stock.logits))
    with torch.no_grad(), using("torch"):
        close(*(model(ids, past_key_values=copy.copy(out.past_key_values)).logits for out in (ours, stock)))
    assert ours.past_key_values.get_seq_length() == 5


def test_rows_that_have_ended_are_no_longer_computed(monkeypatch):
    model, ids, rows, forward = tiny_model("jamba"), random_ids(3, 4), [], ModelRunner.execute
    free = model.generate(ids, max_new_tokens=6)
    ends = [free[0, 4].item(), free[2, 6].item()]
    want = model.generate(ids, max_new_tokens=6, eos_token_id=ends, use_cache=False)
    monkeypatch.setattr(ModelRunner, "execute", lambda *args: rows.append(len(args[1].counts)) or forward(*args))
    assert torch.equal(model.generate(ids, max_new_tokens=6, eos_token_id=ends), want)
    assert rows in ([2, 2, 1, 1, 1], [3, 2, 2, 1, 1, 1])  # with kernels, the prompts are such a pass too
