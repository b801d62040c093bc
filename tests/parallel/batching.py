"""What test_batching.py runs in groups of processes, and alone for comparison: `batching FOLDER`."""

import contextlib
import functools
import gc
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import ContinuousBatchingConfig

from modeling.parallel import link
from modeling.runtime import graphs, precompile, resolved
from modeling.runtime.batching import budget
from modeling.runtime.batching.scheduler import Scheduler
from modeling.runtime.runner import ModelRunner
from tests import conftest
from tests.loading.checkpoints import QUANTISED, load
from tests.tiny import TINY, WITH_EXPERTS, random_ids, tiny_model, using

from ..drafting.helpers import CONSTANT, LOOKUP, block_drafter, perturbed, with_head
from . import gloo
from .splits import IN_FOUR_BITS, MODELS, noting_refusal, processes, split

SILENCE = 3  # seconds, in place of the minute


def prompt(length, seed=0):
    return random_ids(1, length, seed)[0].tolist()


def write_models(folder):
    for name in TINY:
        tiny_model(name, **MODELS[name][1]).save_pretrained(folder / name)
    tiny_model("nemotron_h", hybrid_override_pattern="M*").save_pretrained(folder / "late attention")
    with_head().save_pretrained(folder / "head")
    QUANTISED[IN_FOUR_BITS](folder / IN_FOUR_BITS)


def told(output):
    return output.generated_tokens, output.logprobs, output.finish_reason, output.error


def traffic(model):
    """Random arrivals, cancellations, sizes of pass, shared prefixes, settings and end tokens, in little memory.

    Returns the first process's outputs. Every process checks that it has pre-empted, and holds nothing at the end.
    """
    rng, outputs = random.Random(Path(model.name_or_path).name), {}
    config = ContinuousBatchingConfig(
        num_blocks=1, max_batch_tokens=rng.choice([24, 100]), max_requests_per_batch=5,
        use_async_batching=rng.random() < 0.7, return_logprobs=True,
    )  # fmt: skip
    stems = [prompt(90, stem) for stem in range(2)]
    preempted = mock.patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt)
    with preempted as preempt, model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        engine = manager.engine
        if manager.leads:
            with manager.together():  # these four fit at first, and then each needs a second page
                names = [manager.add_request(prompt(60, 9 + seed), max_new_tokens=9) for seed in range(4)]
            for index in range(8):
                ids = rng.choice(stems)[: rng.choice([0, 20, 60, 90])] + prompt(rng.choice([0, 1, 9]), index) or [5]
                settings = rng.choice([{}, {"temperature": 1.0, "seed": index}, {"no_repeat_ngram_size": 1}])
                ends = rng.sample(range(96), 4)
                names.append(manager.add_request(ids, None, rng.randint(1, 10), eos_token_id=ends, **settings))
                if index % 4 == 1:
                    victim = manager.add_request(stems[0][:30], max_new_tokens=200, streaming=True)
                    assert index > 1 or not manager.get_result(victim).is_finished()
                    manager.cancel_request(victim)
            outputs = {name: told(manager.get_result(name)) for name in names}
            first = manager.get_result(manager.add_request(stems[1], max_new_tokens=3))
            second = manager.get_result(manager.add_request([*stems[1], *first.generated_tokens, 7], max_new_tokens=3))
            outputs["second turn"] = told(second)
            assert second.cached_tokens == 92
    engine.scheduler.prefixes.clear()
    pool = engine.scheduler.pool
    assert preempt.called and not pool.used and not any(table.used for table in pool.tables.values())
    return outputs


def job(model):
    """The masks are of the first process alone, and one of them fails."""

    def mask(generated):
        assert not (dist.is_initialized() and dist.get_rank())
        if generated[:1] == [4]:
            raise ValueError("no grammar follows 4")
        return np.arange(96) % 2 == 0

    prompts, results = [prompt(9), prompt(70, 1), [], [96]], []
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    for settings in ({"do_sample": True, "n": 2}, {"token_mask": mask}, {"token_mask": mask, "logit_bias": {4: 99}}):
        outputs = model.generate_batch(prompts, max_new_tokens=5, logprobs=1, persistent_manager=True, **settings)
        results.append({name: told(output) for name, output in outputs.items()})
    assert results[-1]["req_0"][::3] == ([4], "no grammar follows 4")
    scored = model.generate_batch(prompts[:2], max_new_tokens=1, prompt_logprobs=0)
    return results, [output.prompt_logprobs[1:] for output in scored.values()]


def drafts(model):
    def mask(generated):
        if len(generated) > 5 and generated[0] % 2:
            raise ValueError("too long")

    prompts, assistant = [prompt(6) * 3, prompt(40, 1), prompt(3, 2)], perturbed(load(model.name_or_path))
    assistant.generation_config.update(num_assistant_tokens=3, **CONSTANT)
    ways, results = [LOOKUP, {"use_mtp": True}, {"assistant_model": assistant, "token_mask": mask}], []
    divided = getattr(model.base_model.peers, "pipeline", None) is not None  # its stages keep their hidden states
    ways.append(LOOKUP if divided else {"assistant_model": block_drafter(model), **CONSTANT})
    with mock.patch.object(
        ModelRunner, "commit_drafts", autospec=True, side_effect=ModelRunner.commit_drafts
    ) as rounds:
        for settings in ways:
            rounds.reset_mock()
            outputs = model.generate_batch(prompts, max_new_tokens=12, **settings).values()
            results.append([output.error or output.generated_tokens for output in outputs])
            assert rounds.called
    return results


def kernels(model):
    """By the step kernels, padded to buckets as under a graph."""
    peers, config = model.base_model.peers, ContinuousBatchingConfig(max_requests_per_batch=2, return_logprobs=True)
    if peers is not None:
        peers.capturable = True
    with (
        using("torch" if peers is None else "triton"),
        mock.patch("modeling.runtime.batching.online.MAX_CHUNKS", 2),
        mock.patch.object(ModelRunner, "run", autospec=True, side_effect=ModelRunner.run) as passes,
    ):
        outputs = model.generate_batch([[5], prompt(4)], None, config, max_new_tokens=2)
    assert peers is None or any(call.args[2].tokens == 64 for call in passes.call_args_list)
    return [told(output) for output in outputs.values()]


CASES = [
    *((mode, name, traffic) for mode in ("tp", "pp") for name in TINY),
    *((mode, name, traffic) for mode, names in (("ep", WITH_EXPERTS), ("ep tp", ["jamba"])) for name in names),
    ("ep", IN_FOUR_BITS, traffic),
    ("ep tp all-to-all", "kimi_linear", traffic),
    ("pp", "late attention", traffic),
    ("pp tp", "phi4flash", traffic),
    ("pp tp", "jamba", job),
    *((mode, "jamba", job) for mode in ("tp", "pp", "ep")),
    *((mode, "head", drafts) for mode in ("tp", "pp")),
    *((mode, "late attention", kernels) for mode in ("tp", "pp")),
]


def refusals(folder):
    """What each misuse raised in this process. The model still serves afterwards."""
    model, rank, found = split(folder / "jamba", "tp"), dist.get_rank(), {}
    aside = dist.new_group()  # the default group is the model's
    refused = functools.partial(noting_refusal, found)
    with refused("prompts"):
        model.generate_batch([[5, 6 + rank]], max_new_tokens=1)
    with refused("keyword"):
        model.generate_batch([[5, 6]], top_p=2)
    with refused("config"):
        model.init_continuous_batching(None, ContinuousBatchingConfig(allow_block_sharing=bool(rank)))
    with refused("calls"):
        model.generate_batch([[5, 6]], max_new_tokens=1, warmup=bool(rank))
    with refused("memory"), mock.patch.object(budget, "free_bytes", return_value=100 if rank else 10**9):
        model.init_continuous_batching()
    with refused("assistant"):
        model.init_continuous_batching(assistant_model=model)
    with model.continuous_batching_context_manager() as manager:
        with refused("forward"):
            model(random_ids(1, 3))
        with refused("generate"):
            model.generate(random_ids(1, 3), max_new_tokens=1)
        with refused("second manager"):
            model.init_continuous_batching()
        with refused("pause"), manager.pause():
            pass
        if manager.leads:
            found["guidance"] = manager.get_result(manager.add_request([5], None, 2, guidance_scale=2.0)).error
            found["adapter"] = manager.get_result(manager.add_request([5], None, 2, adapter="__base__")).error
        else:
            with refused("follower"):
                manager.add_request([5])
        dist.barrier(aside)
    with contextlib.suppress(ZeroDivisionError), model.continuous_batching_context_manager() as manager:
        found["left"] = manager.get_result(manager.add_request([5], None, 10**6)).error if manager.leads else 1 / 0
    with mock.patch.object(budget, "free_bytes", return_value=10**6 * (1 + rank)):
        found["budget"] = tuple(model.init_continuous_batching().engine.budget)
    found["afterwards"] = model.generate_batch([[5, 6]], max_new_tokens=4)["req_0"].generated_tokens
    return found


def precompiles_together(folder):
    """The first process has compiled for an equal model, and the second later changes its own. Neither may skip."""
    with (
        using("triton"),
        mock.patch.object(precompile, "has_kernels", return_value=True),
        mock.patch.object(precompile, "launch_every_kernel", side_effect=lambda *_: dist.barrier()) as launches,
    ):
        for _ in range(2):
            model = split(folder / "late attention", "tp")
            for _ in range(2):
                model.generate(random_ids(1, 1), max_new_tokens=1)
                if dist.get_rank():
                    precompile._COMPILED.clear()
                    resolved._RESOLVED.clear()
    return launches.call_count


def member(rank, size, folder):
    gloo.join(folder / f"store-{size}", rank, size)
    results = {}
    for mode, name, work in CASES:
        if processes(mode) == size:
            results[mode, name, work.__name__] = work(split(folder / name, mode))
    if size == 2:
        results.update(refusals=refusals(folder), precompilations=precompiles_together(folder))
    held = graphs.Graphs(1, in_step=True), graphs.Graphs(1)
    for own in held:
        own.kept["step"] = print
    gloo.leave()
    results["graphs after the shutdown"] = [len(own.kept) for own in held]
    torch.save(results, folder / f"{size}-{rank}.pt")


def _raise(model):
    raise OverflowError("out of memory")


FAULTS = {
    "killed": lambda model: os.kill(os.getpid(), signal.SIGKILL),
    "silent": lambda model: os.kill(os.getpid(), signal.SIGSTOP),
    "raises": _raise,
    "changes": lambda model: model.get_input_embeddings().weight.neg_(),
}


def suffers(rank, folder, fault, victim):
    """The victim's third pass has the fault. Each process that can notes its error, and how long that took."""
    link.SILENCE_SECONDS = SILENCE
    gloo.join(folder / f"store-{fault}-{victim}", rank, 2)
    model, execute, begun = split(folder / "jamba", "tp"), ModelRunner.execute, []

    def faulty(*arguments):
        begun.append(time.monotonic())
        if len(begun) == 3 and rank == victim:
            FAULTS[fault](model)
        return execute(*arguments)

    with mock.patch.object(ModelRunner, "execute", faulty), pytest.raises(Exception) as caught:
        model.generate_batch([[5, 6]], max_new_tokens=10**6)
    seconds = time.monotonic() - begun[1]
    with pytest.raises(RuntimeError, match="have to be started again"):
        model.generate(random_ids(1, 3), max_new_tokens=1)
    torch.save((str(caught.value), seconds), folder / f"{fault}-{victim}-{rank}.pt")
    while fault in ("raises", "changes") and not (folder / f"{fault}-{victim}-{1 - rank}.pt").exists():
        time.sleep(0.05)  # the other must not depend on this one's exit


def with_fault(folder, fault, victim):
    fork = multiprocessing.get_context("fork")
    pair = [fork.Process(target=suffers, args=(rank, folder, fault, victim)) for rank in range(2)]
    for process in pair:
        process.start()
    pair[1 - victim].join(120)
    pair[victim].join(0 if fault == "silent" else 120)
    for process in pair:
        process.kill()


FAILURES = [("killed", 0), ("killed", 1), ("silent", 1), ("raises", 0), ("raises", 1), ("changes", 1)]

if __name__ == "__main__":
    conftest.pytest_configure()
    gc.freeze()
    for size in (2, 4):  # forked, so that the libraries are imported only once
        torch.multiprocessing.start_processes(member, (size, Path(sys.argv[1])), size, start_method="fork")
    for failure in FAILURES:
        with_fault(Path(sys.argv[1]), *failure)
