"""No prefix, cache or manager carries anything over from another model, text or caller."""

import _thread
import copy
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig

from modeling import HybridCache
from modeling.runtime.batching import guard
from modeling.runtime.batching.outbox import Outbox, Report
from modeling.runtime.request import Request

from ..ops.compare import DEVICE
from ..tiny import close, lengths_at, random_ids, tiny_model
from . import test_batching
from .test_batching import ask, prompt

IDS, ENDLESS = prompt(40), {"max_new_tokens": 10**5}
assert_greedy = partial(test_batching.assert_greedy, backend=None)


def small(**changes):
    return tiny_model("nemotron_h", **{"hybrid_override_pattern": "M*", **changes}).to(DEVICE)


def assert_answers(manager, model, cached):
    output = ask(manager, IDS, max_new_tokens=2, logprobs=0)
    assert (output.error, output.cached_tokens) == (None, cached)
    assert_greedy(model, IDS, output.generated_tokens, output.logprobs)


def swap_rows(model):
    table = model.get_input_embeddings().weight.data
    table[IDS[-3:-1]] = table[IDS[-2:-4:-1]]


EDITS = {
    "an embedding row": lambda model: model.get_input_embeddings().weight.data[IDS[-2]].neg_(),
    "two rows swapped": swap_rows,
    "one number": lambda model: model.backbone.layers[0].mixer.A_log.data[1].add_(3),
    "a late expert": lambda model: list(model.backbone.layers[1].mixer.experts.parameters())[-1].data[-1].mul_(9),
    "a state dict": lambda model: model.load_state_dict({key: 1.1 * x for key, x in model.state_dict().items()}),
    "a new module": lambda model: model.set_input_embeddings(nn.Embedding(96, 32, device=DEVICE).eval()),
}


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_a_prefix_serves_until_a_weight_changes(edit, busy):
    model = tiny_model("nemotron_h-moe").to(DEVICE)
    with model.continuous_batching_context_manager() as manager:
        other = manager.add_request([5], **ENDLESS) if busy else None
        assert_answers(manager, model, 0)
        assert_answers(manager, model, 39)
        EDITS[edit](model)
        assert_answers(manager, model, 0)
        assert not busy or "The model changed" in manager.get_result(other, timeout=60).error
        assert_answers(manager, model, 39)


class Shifted(nn.Module):
    def __init__(self, inner, shift):
        super().__init__()
        self.inner, self.shift = inner, shift

    def forward(self, *arguments):
        return self.inner(*arguments) + self.shift


def steer(parent, name, how, shift):
    module = parent.get_submodule(name)
    if how == "hook":
        module.register_forward_hook(lambda _, __, output: output + shift)
    elif how == "forward":
        module.forward = lambda *arguments, inner=module.forward: inner(*arguments) + shift
    else:
        parent.set_submodule(name, Shifted(module, shift).eval())


@pytest.mark.parametrize("how", ["hook", "forward", "wrapper"])
@pytest.mark.parametrize("name", ["embeddings", "layers.0", "layers.0.mixer.out_proj"])
def test_no_prefix_outlives_a_steering_vector_that_is_no_weight(name, how):
    model, shift = small(), torch.zeros(32, device=DEVICE)
    steer(model.backbone, name, how, shift)
    with model.continuous_batching_context_manager() as manager:
        assert_answers(manager, model, 0)
        shift.normal_()
        assert_answers(manager, model, 0)
        together = manager.add_requests([IDS, IDS], max_new_tokens=1)
        assert [manager.get_result(name, timeout=60).cached_tokens for name in together] == [0, 39]


@pytest.mark.parametrize("how", ["hook", "forward"])
def test_steering_the_whole_inner_model_is_reported_since_batching_calls_only_its_parts(how, said):
    model = small()
    model.generate_batch([[5]], max_new_tokens=1)
    assert not said("does not call")
    steer(model, "backbone", how, 0)
    model.generate_batch([[5]], max_new_tokens=1)
    assert said("does not call") == 1


@pytest.mark.parametrize(
    "cause, change",
    [
        ("an adapter", lambda model, undo: undo.enter_context(model.disable_adapter())),
        ("an adapter", lambda model, _: model.set_adapter("other")),
        ("a weight", lambda model, _: model.get_input_embeddings().weight.detach().neg_()),
        ("a hook", lambda model, _: model.get_decoder().layers[0].register_forward_hook(lambda *call: -call[2])),
        ("the training mode", lambda model, _: model.train()),
    ],
)
def test_a_change_under_running_requests_fails_them_by_name_and_spares_those_that_wait(cause, change):
    config = LoraConfig(r=2, target_modules=["in_proj"], init_lora_weights=False)
    model, batching = get_peft_model(small(), config), ContinuousBatchingConfig(max_requests_per_batch=1)
    model.add_adapter("other", copy.deepcopy(config))
    with model.continuous_batching_context_manager(None, continuous_batching_config=batching) as manager:
        reached, changed = threading.Event(), threading.Event()

        def hold(generated):
            """Keeps the change from falling into the middle of a pass."""
            if len(generated) == 2:
                reached.set()
                changed.wait(60)

        running = manager.add_request(IDS, token_mask=hold, **ENDLESS)
        waiting = manager.add_request(IDS, max_new_tokens=2, logprobs=0)
        with ExitStack() as undo:
            reached.wait(60)
            change(model, undo)
            changed.set()
            assert f"{cause} is no longer the same" in manager.get_result(running, timeout=60).error
            output = manager.get_result(waiting, timeout=60)
            assert_greedy(model, IDS, output.generated_tokens, output.logprobs)


CHANGES = {
    "one token": lambda talk: talk.index_fill(1, talk.new_tensor([7]), 1),
    "one row": lambda talk: torch.stack([talk[0], talk[1].roll(1)]),
    "a generated token": lambda talk: talk.index_fill(1, talk.new_tensor([14]), 1),
    "rows swapped": lambda talk: talk.flip(0),
    "reasoning dropped": lambda talk: torch.cat([talk[:, :8], talk[:, -3:]], dim=1),
    "nothing": lambda talk: talk,
}


@pytest.mark.parametrize("embedded", [(), (0,), (1,), (0, 1)], ids="embeddings in turns {}".format)
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_kept_cache_reads_the_text_again_only_if_it_has_changed(change, embedded, monkeypatch, said, without_numba):
    model, cache, ids = small(), HybridCache(), random_ids(2, 12).to(DEVICE)
    options = {"past_key_values": cache, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}

    def turn(number, ids):
        inputs = {"inputs_embeds": model.get_input_embeddings()(ids)} if number in embedded else {"input_ids": ids}
        return model.generate(**inputs, attention_mask=torch.ones_like(ids), **options)

    talk = CHANGES[change](torch.cat([ids, turn(0, ids).sequences[:, -4:], ids[:, :5]], dim=1))
    want, lengths = model(talk).logits[:, -1], lengths_at(model.backbone.layers[0], monkeypatch)
    close(turn(1, talk).logits[0], want)
    assert said("reads the whole input again") == (change != "nothing")
    assert DEVICE.type != "cpu" or lengths[0] == (6 if change == "nothing" else talk.shape[1])


@pytest.mark.parametrize("edit", [lambda x: x[1].neg_(), lambda x: x.copy_(x.roll(2))], ids=["a sign", "the order"])
@torch.no_grad()
def test_a_kept_cache_notices_a_small_change_within_an_embedding(edit):
    model, cache = small(), HybridCache()
    embeddings = model.get_input_embeddings()(random_ids(1, 9).to(DEVICE))
    model(inputs_embeds=embeddings[:, :8], past_key_values=cache)
    edit(embeddings[0, 7])
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    got = model.generate(inputs_embeds=embeddings, attention_mask=torch.ones(1, 9), past_key_values=cache, **options)
    close(got.logits[0], model(inputs_embeds=embeddings).logits[:, -1])


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_a_kept_cache_notices_changed_text_in_other_modes(options):
    model, cache, ids = small(), HybridCache(), random_ids(2, 12).to(DEVICE)
    talk = model.generate(ids, past_key_values=cache, max_new_tokens=4, prompt_lookup_num_tokens=2)
    talk[1, 13] = 1
    options = {**options, "attention_mask": torch.ones_like(talk), "max_new_tokens": 5}
    assert model.generate(talk, past_key_values=cache, **options).tolist() == model.generate(talk, **options).tolist()


def assert_own_outputs(model, seed):
    prompts = [prompt(4, 10 * seed + row) for row in range(2)]
    outputs = model.generate_batch(prompts, max_new_tokens=3, persistent_manager=True)
    for ids, output in zip(prompts, outputs.values(), strict=True):
        assert (output.prompt_ids, output.error) == (ids, None)
        assert_greedy(model, ids, output.generated_tokens)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_interrupt_leaves_no_thread_no_output_and_no_other_training_mode(persistent, monkeypatch, request):
    def interrupt(generated):
        if len(generated) == 2 and not sent:
            sent.append(_thread.interrupt_main())

    # A process that a shell has started in the background ignores the signal.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    monkeypatch.setattr(tqdm, "monitor", None)  # as if no progress bar had started its thread yet
    model, sent, threads = small().train(), [], set(threading.enumerate())
    model.backbone.layers[1].eval()
    modes = [module.training for module in model.modules()]
    with pytest.raises(KeyboardInterrupt):
        model.generate_batch([[5], [6]], token_mask=interrupt, persistent_manager=persistent, max_new_tokens=300)
    assert set(threading.enumerate()) <= threads
    assert_own_outputs(model, 0)
    assert [module.training for module in model.modules()] == modes


def test_an_interrupt_while_the_thread_starts_leaves_none(monkeypatch):
    def interrupted(thread):
        late.append(threading.Timer(0.05, start, [thread]))
        start(late[0])
        raise KeyboardInterrupt

    model, start, late = small().train(), threading.Thread.start, []
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate_batch([[5]], max_new_tokens=1)
    (thread,) = late[0].args
    assert thread.ident is not None and not thread.is_alive() and model.training


def test_a_session_follows_a_vocabulary_that_grows():
    model = small()
    with model.continuous_batching_context_manager() as manager:
        running = manager.add_request(IDS, streaming=True, logit_bias={7: 99}, presence_penalty=0.1, **ENDLESS)
        manager.get_result(running, timeout=60)
        with manager.pause():
            model.resize_token_embeddings(120, mean_resizing=False)
        assert ask(manager, [110], logit_bias={119: 99}, presence_penalty=0.1).generated_tokens == [119] * 4
        manager.stop(hard_stop=True)
    *_, last = manager.request_id_iter(running)
    assert set(last.generated_tokens) == {7} and "stopped" in last.error


def test_two_threads_with_a_kept_manager_get_their_own_outputs():
    model = small().train()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda seed: assert_own_outputs(model, seed), range(8)))
    assert all(module.training for module in model.modules())


def test_another_thread_leaves_a_sessions_unread_outputs_alone():
    model = small()
    with model.continuous_batching_context_manager(persistent_manager=True) as manager:
        manager.add_request([9], "req_0", max_new_tokens=1)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(assert_own_outputs, model, 0).result()
    assert [output.prompt_ids for output in manager] == [[9]]


def test_a_job_inside_a_session_takes_nothing_from_it():
    model = small().train()
    assert_own_outputs(model, 0)
    with model.continuous_batching_context_manager(persistent_manager=True) as manager:
        manager.add_request([9], "req_0", max_new_tokens=30)
        assert_own_outputs(model, 1)
        assert not model.training
        assert_greedy(model, [9], manager.get_result("req_0", timeout=60).generated_tokens)
        assert ask(manager, [8]).error is None
    assert model.training


def test_a_kept_manager_follows_torchs_seed_and_a_changed_config():
    model, batching = small(), ContinuousBatchingConfig()

    def job():
        torch.manual_seed(3)
        return model.generate_batch([[5]], None, batching, persistent_manager=True, max_new_tokens=6, temperature=9.0)

    assert job()["req_0"].generated_tokens == job()["req_0"].generated_tokens
    batching.return_logprobs = True
    assert len(job()["req_0"].logprobs) == 6


def test_a_refused_job_leaves_the_training_mode_as_it_was():
    model = small().train()
    for refused in ({"temperature": -1}, {"generation_config": GenerationConfig(num_beams=2)}):
        with pytest.raises(ValueError, match="temperature|beam"):
            model.generate_batch([[5]], **refused)
    assert all(module.training for module in model.modules())


@pytest.mark.once
def test_an_unread_streams_memory_grows_linearly():
    def held(length):
        outbox, request = Outbox(), Request("stream", [5], streaming=True)
        tracemalloc.start()
        for _ in range(length):
            request.generated.append(5)
            outbox.put([Report.of(request)])
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert [len(outbox.take("stream", 0).generated_tokens) for _ in range(length)] == [*range(1, length + 1)]
        return size

    assert held(2000) < 6 * held(500)


@pytest.mark.once
def test_fetching_a_result_by_id_looks_at_no_other():
    class Id(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(other)
            return str.__eq__(self, other)

    outbox, compared = Outbox(), []
    outbox.put([Report.of(Request(Id(number))) for number in range(200)])
    taken = [outbox.take(str(number), 0).request_id for number in reversed(range(200))]
    assert len(compared) < 10 * 200 and list(map(int, taken)) == [*reversed(range(200))]


def test_a_stream_of_deltas_holds_each_token_once():
    with small().continuous_batching_context_manager(GenerationConfig(prompt_lookup_num_tokens=3)) as manager:
        whole = ask(manager, IDS, max_new_tokens=9, logprobs=0)
        name = manager.add_request(IDS, max_new_tokens=9, logprobs=0, streaming=True, deltas=True)
        parts = list(manager.request_id_iter(name))
    assert [token for part in parts for token in part.generated_tokens] == whole.generated_tokens and len(parts) > 1
    assert [value for part in parts for value in part.logprobs] == pytest.approx(whole.logprobs, abs=1e-3)


@pytest.mark.parametrize(("look", "period"), [(0.001, 0.2), (0.02, 1.0)])
def test_under_graphs_a_slow_look_at_the_modules_comes_less_often_but_for_each_new_request(look, period, monkeypatch):
    clock, looks = SimpleNamespace(now=100.0), []
    monkeypatch.setattr(guard, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    own = guard.Guard(tiny_model("jamba"), False)

    def changed(_):
        looks.append(clock.now)
        clock.now += look

    monkeypatch.setattr(own._watch, "changed", changed)
    for share, newest in ((0, 0), (0.9, 0), (1.1, 0), (1.3, 100 + 1.2 * period)):
        clock.now = 100 + share * period
        assert own.change(0, newest) is None
    assert looks == [100 + share * period for share in (0, 1.1, 1.3)]


def test_a_look_at_the_modules_that_was_held_up_does_not_delay_the_next(monkeypatch):
    clock, durations = SimpleNamespace(now=100.0), [0.001, 2.0, 0.001]
    monkeypatch.setattr(guard, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    own = guard.Guard(tiny_model("jamba"), False)
    monkeypatch.setattr(own._watch, "changed", lambda _: setattr(clock, "now", clock.now + durations.pop(0)))
    for _ in range(3):
        own.change(0, 0)
        clock.now += 0.3
    assert not durations
