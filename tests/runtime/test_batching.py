"""Continuous batching: each request equals itself run alone without a cache, and nothing stays held."""

import asyncio
import copy
import queue
import random
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import ContinuousBatchingConfig, GenerationConfig

from modeling.runtime.batching.online import OnlineEngine
from modeling.runtime.request import Request, SamplingParams
from modeling.runtime.sampler import Sampler

from ..ops.compare import DEVICE
from ..tiny import TINY, random_ids, tiny_model, using

SCORED = SamplingParams(logprobs=0)


def prompt(length, seed=0):
    return random_ids(1, length, seed)[0].tolist()


@torch.no_grad()
def assert_greedy(model, ids, generated, logprobs=None, backend="torch"):
    """One forward without a cache confirms every token. Beside running requests, the back end must not change."""
    with using(backend) if backend else nullcontext():
        logits = model(torch.tensor([ids + generated[:-1]], device=DEVICE), use_cache=False).logits[0, len(ids) - 1 :]
    want = logits.log_softmax(-1).gather(1, torch.tensor(generated, device=DEVICE)[:, None])[:, 0]
    assert (logits.log_softmax(-1).amax(-1) - want).max() < 1e-4, "a token is not the best"
    if logprobs is not None:
        torch.testing.assert_close(torch.tensor(logprobs), want.cpu(), atol=3e-4, rtol=0)


def ended_into(ended):
    return lambda requests: ended.extend(request for request in requests if request.ended)


def assert_nothing_held(engine):
    engine.scheduler.prefixes.clear()
    pool = engine.scheduler.pool
    assert not pool.used and not any(table.used for table in pool.tables.values())
    assert all(table.capacity <= engine.budget.pages for table in pool.tables.values())


@torch.no_grad()
def play(model, seed, count, longest, most):
    """Random arrivals, cancellations, sizes of piece, shared prefixes and end tokens, in little memory."""
    rng, ended = random.Random(seed), []
    config = ContinuousBatchingConfig(
        num_blocks=1, max_batch_tokens=rng.choice([7, 24, 100]), max_requests_per_batch=rng.choice([2, 5]),
        use_async_batching=seed % 3 > 0, return_logprobs=True,
    )  # fmt: skip
    engine, stems = OnlineEngine(model, config, None, ended_into(ended)), [prompt(longest, stem) for stem in range(2)]
    requests = []
    for index in range(count):
        ids = rng.choice(stems)[: rng.choice([0, 20, 60, longest])] + prompt(rng.choice([0, 0, 1, 9]), index) or [5]
        requests.append(Request(str(index), ids, rng.randint(1, most), frozenset(rng.sample(range(96), 4)), SCORED))
    unsent, cancelled = list(requests), set()
    while unsent or engine.busy:
        for _ in range(min(rng.choice([0, 0, 1, 3]), len(unsent))):
            engine.scheduler.add(unsent.pop(0))
        open_ = [request for request in requests if request not in unsent and not request.ended]
        if open_ and rng.random() < 0.03:
            cancelled.add(victim := rng.choice(open_))
            engine.end(victim, "cancelled")
        engine.step()
    assert set(ended) == set(requests) - cancelled and len(ended) == len(set(ended))
    for request in ended:
        generated = request.generated
        assert request.error is None and not request.stop_token_ids & set(generated[:-1])
        assert len(generated) == request.max_tokens or generated[-1] in request.stop_token_ids
        assert_greedy(model, request.prompt, generated, request.logprobs)
    assert_nothing_held(engine)


@pytest.mark.once
@pytest.mark.parametrize("name", TINY)
def test_random_traffic(name):
    model = tiny_model(name).to(DEVICE)
    for seed in range(2):
        play(model, 2 * list(TINY).index(name) + seed, count=12, longest=115, most=14)


@pytest.mark.once
def test_random_traffic_through_the_kernels(passes, monkeypatch):
    for module in ("online", "scheduler"):  # the interpreter is slow on padding too
        monkeypatch.setattr(f"modeling.runtime.batching.{module}.MAX_CHUNKS", 2)
    with using("triton"):
        play(tiny_model("nemotron_h", hybrid_override_pattern="M*").to(DEVICE), 4, count=4, longest=22, most=2)
    assert any(shape.decodes and shape.prefills for shape in passes)


@pytest.mark.parametrize("name", ["jamba", "plamo2"])
def test_a_preempted_request_resumes_exactly_and_the_oldest_goes_on(name, read):
    model, prompts = tiny_model(name).to(DEVICE), [prompt(60, seed) for seed in range(4)]
    settings = {
        "max_new_tokens": 12,
        "do_sample": True,
        "seed": 1,
        "repetition_penalty": 1.3,
        "record_timestamps": True,
    }
    want = model.generate_batch(prompts, **settings)
    unhindered = sum(read)
    got = model.generate_batch(prompts, None, ContinuousBatchingConfig(num_blocks=1), **settings)
    assert [out.generated_tokens for out in got.values()] == [out.generated_tokens for out in want.values()]
    assert sum(read) > 2 * unhindered == 2 * 4 * 71
    assert got["req_0"].timestamps[-1] <= min(out.timestamps[-1] for out in got.values())


@pytest.mark.parametrize("name", ["nemotron_h", "phi4flash"])
def test_a_prompt_that_comes_eight_times_is_read_once(name, read):
    model, ids = tiny_model(name).to(DEVICE), prompt(90)
    config = ContinuousBatchingConfig(return_logprobs=True)
    outputs = model.generate_batch([ids] * 4, None, config, max_new_tokens=3, num_return_sequences=2)
    assert list(outputs)[:3] == ["req_0__child#0", "req_0", "req_1__child#0"] and sum(read) == 89 + 8 * 3
    for output in outputs.values():
        assert_greedy(model, ids, output.generated_tokens, output.logprobs)


def test_prompts_that_fork_share_their_stem_unless_sharing_is_off(read):
    model, prompts = tiny_model("kimi_linear").to(DEVICE), [prompt(100) + [3 + i] + prompt(29, i) for i in range(5)]
    for sharing, tokens in ((True, 100 + 5 * 30), (False, 5 * 130)):
        read.clear()
        outputs = model.generate_batch(
            prompts, None, ContinuousBatchingConfig(allow_block_sharing=sharing), max_new_tokens=1
        )
        assert sum(read) == tokens
        for ids, output in zip(prompts, outputs.values()):
            assert_greedy(model, ids, output.generated_tokens)


def ask(manager, ids, **options):
    *_, output = manager.request_id_iter(manager.add_request(ids, **{"max_new_tokens": 4, **options}))
    return output


def test_a_chat_resumes_from_its_last_turn_even_if_the_template_drops_the_reasoning(read):
    model, first = tiny_model("jamba").to(DEVICE), prompt(80) + [7, 8, 9]  # the last three open the reasoning
    with model.continuous_batching_context_manager() as manager:
        answer = ask(manager, first).generated_tokens
        for turn, tokens in ((first + answer + prompt(10, 1), 11), (first[:80] + prompt(10, 2), 24)):
            read.clear()
            assert_greedy(model, turn, ask(manager, turn, max_new_tokens=1).generated_tokens)
            assert sum(read) == tokens


def test_no_prefix_outlives_a_change_of_weights_or_adapter():
    model = get_peft_model(tiny_model("jamba"), LoraConfig(r=4, target_modules=["in_proj"], init_lora_weights=False))
    model, ids = model.to(DEVICE), prompt(40)
    weight = model.get_input_embeddings().weight
    changes = (lambda: weight.detach().neg_(), lambda: weight.data.mul_(2), model.base_model.disable_adapter_layers)
    with model.continuous_batching_context_manager(
        None, continuous_batching_config=ContinuousBatchingConfig(return_logprobs=True)
    ) as manager:
        ask(manager, ids)
        for change in changes:
            change()
            output = ask(manager, ids)
            assert_greedy(model, ids, output.generated_tokens, output.logprobs)


def test_a_pause_releases_the_memory_and_the_requests_go_on():
    model, ids = tiny_model("plamo2").to(DEVICE), prompt(30)
    with model.continuous_batching_context_manager() as manager:
        name = manager.add_request(ids, max_new_tokens=40, streaming=True)
        manager.get_result(name, timeout=60)
        with manager.pause(release_memory=True) as released:
            assert released > 0 and not manager.scheduler.pool.nbytes
        lengths = [output.generated_tokens for output in manager.request_id_iter(name)]
    assert [len(tokens) for tokens in lengths] == list(range(2, 41))
    assert_greedy(model, ids, lengths[-1])


@pytest.mark.once
def test_what_changes_within_a_pause_is_used_by_the_passes_after_it():
    """The changes are to the last layer, which has no state, so a forward without a cache is still the reference.

    The step kernels would pass a hook by, and on a GPU a graph would keep the old weight and adapter.
    """
    adapter = LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False)
    model, ids = get_peft_model(tiny_model("nemotron_h", hybrid_override_pattern="M-"), adapter).to(DEVICE), [5]
    last = model.get_decoder().layers[-1]
    down = last.mixer.down_proj
    changes = (
        lambda: down.weight.data.neg_(),
        lambda: setattr(down, "weight", torch.nn.Parameter(2 * down.weight)),
        model.base_model.disable_adapter_layers,
        lambda: last.register_forward_hook(lambda module, inputs, output: -output),
    )
    config = ContinuousBatchingConfig(return_logprobs=True)
    with using("triton"), model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        name = manager.add_request(ids, max_new_tokens=10**5, streaming=True)
        output = manager.get_result(name, timeout=60)
        checked = 0
        for change in (*changes, lambda: manager.cancel_request(name)):
            with manager.pause():
                while (later := manager.get_result(name, timeout=0)) is not None:
                    output = later
                tokens = output.generated_tokens
                assert_greedy(model, ids + tokens[:checked], tokens[checked:], output.logprobs[checked:])
                checked = len(tokens)
                change()
            output = next(manager.request_id_iter(name), None)


def test_a_seeded_request_depends_on_no_other():
    model, ids = tiny_model("jamba").to(DEVICE), prompt(9)
    settings = {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": 0.5, "seed": 5, "max_new_tokens": 12}
    with model.continuous_batching_context_manager() as manager:
        alone = ask(manager, ids, **settings).generated_tokens
        manager.add_requests([prompt(5, 1), prompt(30, 2)], max_new_tokens=30, top_k=3, repetition_penalty=2.0)
        assert (
            ask(manager, ids, **settings).generated_tokens
            == alone
            != ask(manager, ids, **settings | {"seed": 6}).generated_tokens
        )


def test_penalties_and_the_least_length_equal_generates():
    model, ids = tiny_model("jamba").to(DEVICE), prompt(9)
    end = model.generate(torch.tensor([ids], device=DEVICE), max_new_tokens=1, repetition_penalty=1.7)[0, -1].item()
    settings = {"max_new_tokens": 15, "repetition_penalty": 1.7, "eos_token_id": end, "min_new_tokens": 6}
    want = model.generate(torch.tensor([ids], device=DEVICE), **settings)[0, 9:].tolist()
    assert model.generate_batch([ids], **settings)["req_0"].generated_tokens == want and len(want) > 6


def test_a_bad_request_fails_alone_at_once_and_by_name():
    model, config = tiny_model("jamba").to(DEVICE), ContinuousBatchingConfig(num_blocks=1)
    manager = model.init_continuous_batching(continuous_batching_config=config)
    for message, ids, options in (
        ("is empty", [], {}),
        ("is the number 5", 5, {}),
        ("token id 96", [5, 96], {}),
        ("token id -1", [-1], {}),
        ("Tokenize the text", "text", {}),
        ("at most 256", prompt(300), {"eos_token_id": 2}),
        ("at most 256", [5], {"max_new_tokens": 300, "eos_token_id": -1}),
        ("`max_new_tokens`", [5], {"max_new_tokens": 0}),
        ("`temperature` is -1", [5], {"temperature": -1}),
        ("`top_p` is nan", [5], {"top_p": float("nan")}),
        ("`top_k` is too large", [5], {"top_k": 10**400}),
        ("`presence_penalty` is too large", [5], {"presence_penalty": -(10**400)}),
        ("at most 256", [5], {"max_new_tokens": 10**400, "eos_token_id": -1}),
        ("`beams` is not a setting", [5], {"beams": 2}),
    ):
        output = manager.get_result(manager.add_request(ids, **options), timeout=0)
        assert output.is_finished() and message in output.error
    good = manager.add_request(prompt(250), max_new_tokens=4)
    endless = manager.add_request(prompt(250, 1), max_new_tokens=100, eos_token_id=0)
    manager.start()
    manager.stop()
    assert_greedy(model, prompt(250), manager.get_result(good).generated_tokens)
    assert "at most 256" in manager.get_result(endless).error and manager.add_request([5]) is None


@pytest.mark.parametrize("name", ["nemotron_h-moe", "kimi_linear", "plamo2"])
def test_nan_reaches_no_other_request_nor_the_slots_next_owner(name):
    model = tiny_model(name, tie_word_embeddings=False).to(DEVICE)
    model.get_input_embeddings().weight.data[1] = torch.nan
    model.get_output_embeddings().weight.data[1] = 0
    prompts = [prompt(9), [1] * 70, prompt(20, 1), [5, 1], prompt(3, 2), [5]]
    config = ContinuousBatchingConfig(max_requests_per_batch=2, allow_block_sharing=False)
    for ids, output in zip(prompts, model.generate_batch(prompts, None, config, max_new_tokens=5).values()):
        if 1 in ids:
            assert "NaN" in output.error
        else:
            assert_greedy(model, ids, output.generated_tokens)


def test_a_full_queue_refuses_at_once_and_generate_batch_waits_its_turn():
    model, config = tiny_model("jamba").to(DEVICE), ContinuousBatchingConfig(max_queue_size=2, max_requests_per_batch=1)
    manager = model.init_continuous_batching(None, config)
    manager.add_requests([[5], [6]], 2)
    with pytest.raises(queue.Full, match="2 requests are waiting"):
        manager.add_request([7])
    assert len(model.generate_batch([[5]] * 6, None, config, max_new_tokens=2)) == 6


def test_if_the_loop_dies_every_caller_gets_the_error(monkeypatch):
    model = tiny_model("jamba").to(DEVICE)
    monkeypatch.setattr(Sampler, "__call__", lambda *_: 1 / 0)
    with model.continuous_batching_context_manager() as manager:
        names = manager.add_requests([[5], [6]])
        assert all("ZeroDivisionError" in manager.get_result(name, timeout=60).error for name in names)
        assert "ZeroDivisionError" in ask(manager, [7]).error and manager.get_result() is None
    with pytest.raises(ZeroDivisionError):
        model.generate_batch([[5]])


def test_cancelling_sends_nothing_more_and_a_hard_stop_fails_the_rest():
    model = tiny_model("jamba").to(DEVICE)
    with model.continuous_batching_context_manager() as manager:
        dropped, cut = (manager.add_request([5], max_new_tokens=10**5) for _ in range(2))
        manager.cancel_request(dropped)
        assert not list(manager.request_id_iter(dropped))
        manager.stop(hard_stop=True)
        assert [(output.request_id, "stopped" in output.error) for output in manager] == [(cut, True)]


def test_a_cancelled_requests_unread_outputs_do_not_reach_the_next_of_its_id():
    with tiny_model("jamba").to(DEVICE).continuous_batching_context_manager() as manager:
        manager.add_request([5], "chat", max_new_tokens=10**5, streaming=True)
        ask(manager, [7])  # meanwhile its outputs pile up
        manager.cancel_request("chat")
        assert manager.get_result(manager.add_request([6], "chat", max_new_tokens=1), timeout=60).prompt_ids == [6]


def test_a_handler_gets_the_stream_on_its_event_loop():
    async def main(manager):
        outputs = asyncio.Queue()
        manager.register_result_handler(manager.add_request([5], max_new_tokens=3, streaming=True), outputs.put_nowait)
        return [len((await asyncio.wait_for(outputs.get(), 60)).generated_tokens) for _ in range(3)]

    with tiny_model("jamba").to(DEVICE).continuous_batching_context_manager() as manager:
        assert asyncio.run(main(manager)) == [1, 2, 3]


def test_a_kept_manager_serves_the_next_call_and_progress_is_shown(capsys):
    model = tiny_model("jamba").to(DEVICE)
    model.generation_config.max_new_tokens = 3
    with model.continuous_batching_context_manager(persistent_manager=True) as kept:
        first = {"req_1": ask(kept, [6], max_new_tokens=3)}
    model.generate_batch([[5], [6]], persistent_manager=True, progress_bar=True)
    with model.continuous_batching_context_manager(persistent_manager=True) as again:
        assert "2/2" in capsys.readouterr().err and again is kept
    assert (
        model.generate_batch([[6]], persistent_manager=True)["req_0"].generated_tokens
        == first["req_1"].generated_tokens
    )
    model.destroy_cached_continuous_batching_manager()
    assert model.init_continuous_batching() is not kept


def test_a_kept_manager_passes_nothing_on_to_the_next_job_nor_to_a_copy_or_a_resized_model():
    model = tiny_model("jamba").to(DEVICE)
    model.generation_config.max_new_tokens = 3
    with model.continuous_batching_context_manager(persistent_manager=True) as manager:
        manager.add_request([9], "req_0", max_new_tokens=1)
    assert model.generate_batch([[5]], persistent_manager=True)["req_0"].prompt_ids == [5]
    assert copy.deepcopy(model).init_continuous_batching() is not manager is model.init_continuous_batching()
    manager.stop(keep_for_next_session=True)
    model.resize_token_embeddings(100, mean_resizing=False)
    assert model.generate_batch([[99]], persistent_manager=True)["req_0"].error is None


def test_a_job_runs_under_inference_mode():
    model = tiny_model("jamba").to(DEVICE)
    with torch.inference_mode():
        assert_greedy(model, prompt(9), model.generate_batch([prompt(9)], max_new_tokens=3)["req_0"].generated_tokens)


def test_generate_with_the_paged_cache_follows_the_mask():
    model, ids = tiny_model("plamo2").to(DEVICE), random_ids(2, 7).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    end = model.generate(ids, attention_mask=mask, max_new_tokens=2)[0, -1].item()
    settings = {"attention_mask": mask, "max_new_tokens": 6, "eos_token_id": end}
    assert torch.equal(
        model.generate(ids, cache_implementation="paged", **settings)[0], model.generate(ids, **settings)
    )


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_beams": 2}, "no beam search"),
        ({"beams": 2}, "does not know beams"),
        ({"continuous_batching_config": ContinuousBatchingConfig(max_queue_size=-1)}, "`max_queue_size` is -1"),
        ({"continuous_batching_config": ContinuousBatchingConfig(max_memory_percent=50)}, "a share of the free memory"),
        ({"continuous_batching_config": ContinuousBatchingConfig(max_memory_percent=1e-9)}, "do not hold one"),
        ({"token_healing": True}, "`token_healing`"),
        ({"output_scores": True}, "`output_scores`"),
        ({"stop_strings": ["a"]}, "tokenizer"),
        ({"temperature": -1}, "`temperature` is -1"),
        ({"bad_words_ids": [5]}, "`bad_words_ids`"),
    ],
)
def test_what_a_whole_job_cannot_have_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tiny_model("jamba").generate_batch([[5]], **options)


@pytest.mark.parametrize(
    ("adapter", "method"),
    [
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PROMPT_TUNING"),
        (LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[5]), "aLoRA"),
    ],
)
def test_an_adapter_that_only_pefts_wrapper_applies_is_refused(adapter, method):
    model = get_peft_model(tiny_model("jamba"), adapter)
    with pytest.raises(ValueError, match=method):
        model.generate_batch([[4, 5, 6]], max_new_tokens=2)
    with pytest.raises(ValueError, match=method):
        model.generate(input_ids=torch.tensor([[4, 5, 6]]), max_new_tokens=2, cache_implementation="paged")


def test_every_copy_of_a_request_reads_a_prompt_that_is_an_iterator():
    config = GenerationConfig(do_sample=True, num_return_sequences=3, max_new_tokens=2)
    outputs = tiny_model("jamba").generate_batch([iter([4, 5, 6])], config)
    assert [(output.prompt_ids, output.error) for output in outputs.values()] == [([4, 5, 6], None)] * 3
