"""The measurements. Each drives a model through transformers' public API alone, and returns its figures."""

import copy
import random
import resource
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from . import batching
from .batching import Figures
from .models import weight_bytes
from .workload import FEW_TOKENS, FIRST_TOKEN_PROMPTS, MANY_TOKENS, PROMPT

LONG_PROMPT, PREFILL_TOKENS, TRAIN_TOKENS, LONGEST_PROMPT = 32768, 8192, 4096, 262144
GIB = 2**30
Inputs = Callable[[PreTrainedModel, int], dict[str, Tensor]]


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The best wall-clock time."""
    best = float("inf")
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best


def copy_bandwidth() -> float:
    """Bytes read plus bytes written a second."""
    source = torch.rand(GIB // 4, device="cuda")
    target = torch.empty_like(source)
    return 20 * 2 * source.nbytes / seconds(lambda: [target.copy_(source) for _ in range(20)], 3)


def random_ids(model: PreTrainedModel, rows: int, length: int) -> Tensor:
    return torch.randint(1000, model.config.vocab_size - 1000, (rows, length), device=model.device)


def generate(model: PreTrainedModel, ids: Tensor, new: int, **options: object) -> None:
    out = model.generate(ids, max_new_tokens=new, **options)
    assert getattr(out, "sequences", out).shape[1] == ids.shape[1] + new


def decode(model: PreTrainedModel, warming: bool, rows: int = 1, prompt: int = PROMPT, **options: object) -> Figures:
    """A step's time is the difference between two generate() calls, so the host's loop counts, but not the prompt."""
    call = partial(generate, model, random_ids(model, rows, min(prompt, 4096) if warming else prompt), **options)
    few, many = FEW_TOKENS, MANY_TOKENS
    if warming:
        seconds(partial(call, 4), 2)
        return {}
    short = seconds(partial(call, few), 2)
    is_peer = type(model).__module__.startswith("transformers.")
    if is_peer and prompt == PROMPT and short > 0.2 * (1 + rows / 32):  # fewer steps are enough to time a slow model
        many = 32
    long = seconds(partial(call, many), 2)
    step = (long - min(short, seconds(partial(call, few), 2))) / (many - few)
    figures = {"step_ms": 1e3 * step, "tokens_a_second": rows / step}
    if not is_peer:
        with torch.no_grad():
            cache = model(random_ids(model, rows, prompt), use_cache=True, logits_to_keep=1).past_key_values
        figures["cache_bytes"] = cache.nbytes
    return figures


def decode_sampled(model: PreTrainedModel, warming: bool) -> Figures:
    """With transformers' default top-k of 50 too."""
    greedy, sampled = (decode(model, warming, **options) for options in ({}, batching.SAMPLED))
    return {} if warming else {"greedy": greedy["tokens_a_second"], "sampled": sampled["tokens_a_second"]}


def decode_observed(model: PreTrainedModel, warming: bool) -> Figures:
    """A plain step, one that returns every layer's hidden states, and one with a hook on the middle layer."""
    plain = decode(model, warming)
    states = decode(model, warming, output_hidden_states=True, return_dict_in_generate=True)
    layers = model.base_model.blocks
    with layers[len(layers) // 2].register_forward_hook(lambda *_: None):
        hooked = decode(model, warming)
    steps = {"plain_ms": plain, "hidden_states_ms": states, "hook_ms": hooked}
    return {} if warming else {name: figures["step_ms"] for name, figures in steps.items()}


def decode_returning_cache(model: PreTrainedModel, warming: bool) -> Figures:
    """With an end token, so that the loop has to be able to take a step back."""
    return decode(model, warming, return_dict_in_generate=True, eos_token_id=model.config.vocab_size - 1)


def first_token(model: PreTrainedModel, warming: bool) -> Figures:
    calls = {length: partial(generate, model, random_ids(model, 1, length), 1) for length in FIRST_TOKEN_PROMPTS}
    return {f"after_{length}_ms": 1e3 * seconds(call, 2 if warming else 7) for length, call in calls.items()}


@torch.no_grad()
def later_turn(model: PreTrainedModel, warming: bool) -> Figures:
    """A forward of 32 tokens on a kept cache of 8,192."""
    cache, times = model(random_ids(model, 1, PREFILL_TOKENS), use_cache=True, logits_to_keep=1).past_key_values, []
    for _ in range(2 if warming else 5):
        times.append(seconds(partial(model, random_ids(model, 1, 32), past_key_values=copy.deepcopy(cache))))
    return {"ms": 1e3 * min(times)}


def new_shapes(model: PreTrainedModel, warming: bool) -> Figures:
    """After one short and one long call, 24 padded batches of random shapes. Give it a job of its own."""
    if warming:
        for length in (16, 4096):
            generate(model, random_ids(model, 1, length), 3)
        return {}
    sizes, times = random.Random(0), []
    for _ in range(24):
        rows = sizes.randint(1, 40)
        ids = random_ids(model, rows, sizes.randint(1, min(2000, 6000 // rows)))
        starts = torch.tensor([sizes.randrange(ids.shape[1]) * (row % 2) for row in range(rows)], device=ids.device)
        mask = (torch.arange(ids.shape[1], device=ids.device) >= starts[:, None]).long()
        times.append(seconds(partial(generate, model, ids, 3, attention_mask=mask)))
    return {"slowest_seconds": max(times), "median_seconds": sorted(times)[12]}


def _padded(model: PreTrainedModel, tokens: int) -> dict[str, Tensor]:
    """Four rows, left-padded by 0 to 3 sixteenths."""
    length = tokens // 4
    mask = torch.arange(length, device=model.device) >= torch.arange(4, device=model.device)[:, None] * (length // 16)
    return {"input_ids": random_ids(model, 4, length), "attention_mask": mask.long()}


def _packed(model: PreTrainedModel, tokens: int) -> dict[str, Tensor]:
    """Sixteen documents of uneven lengths in one row."""
    lengths = [tokens // 16 + (37 if document % 2 else -37) for document in range(16)]
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(model.device)
    return {"input_ids": random_ids(model, 1, tokens), "position_ids": positions}


def _plain(model: PreTrainedModel, tokens: int) -> dict[str, Tensor]:
    return {"input_ids": random_ids(model, 1, tokens)}


@torch.no_grad()
def prefill(model: PreTrainedModel, warming: bool, batch: Inputs = _plain, tokens: int = PREFILL_TOKENS) -> Figures:
    call = partial(model, **batch(model, min(tokens, 4096) if warming else tokens), use_cache=True, logits_to_keep=1)
    return {"tokens_a_second": tokens / seconds(call, 1 if warming else 3)}


@torch.no_grad()
def prefill_every_position(model: PreTrainedModel, warming: bool) -> Figures:
    """The inner model alone returns every position, so Phi-4-mini-flash sends them all through its cross-decoder."""
    call = partial(model.base_model, random_ids(model, 1, 4096 if warming else LONG_PROMPT), use_cache=True)
    return {"tokens_a_second": LONG_PROMPT / seconds(call, 1 if warming else 2)}


@torch.no_grad()
def prefill_longest(model: PreTrainedModel, warming: bool) -> Figures:
    """One call against the same prompt in pieces of 20,000 tokens."""
    if warming:
        return {}
    ids, outputs, cache = random_ids(model, 1, LONGEST_PROMPT), [], None
    torch.cuda.reset_peak_memory_stats()
    took = seconds(lambda: outputs.append(model(ids, use_cache=True, logits_to_keep=1).logits.float()))
    peak = torch.cuda.max_memory_allocated()
    for piece in ids.split(20000, dim=1):
        last = model(piece, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache = last.past_key_values
    error = float((last.logits.float() - outputs[0]).norm() / outputs[0].norm())
    return {"tokens_a_second": LONGEST_PROMPT / took, "peak_gib": peak / GIB, "relative_error": error}


def train(model: PreTrainedModel, warming: bool, batch: Inputs = _plain) -> Figures:
    """Forward and backward. Two sizes are the peak memory less the weights and the trained ones' gradients.

    For `extra_gib` the gradients are freed before each pass, and for `activation_gib` they stay, as in accumulation.
    `peak_gib` is the whole of the second peak.
    """
    inputs = batch(model, 1024 if warming else TRAIN_TOKENS)
    held = weight_bytes(model) + sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)

    def step(accumulate: bool = False) -> None:
        if not accumulate:
            model.zero_grad()
        model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()

    model.train()
    try:
        first = seconds(step)
        if warming:
            return {"first_seconds": first}
        figures = {"tokens_a_second": TRAIN_TOKENS / seconds(step, 5)}
        for name, accumulate in (("extra_gib", False), ("activation_gib", True)):
            torch.cuda.reset_peak_memory_stats()
            step(accumulate)
            figures[name] = (torch.cuda.max_memory_allocated() - held) / GIB
        return {**figures, "peak_gib": torch.cuda.max_memory_allocated() / GIB}
    finally:
        model.eval().zero_grad()


def train_long_sample(model: PreTrainedModel, warming: bool, by_trl: bool = False) -> Figures:
    """Forward and backward on one sample of the model's whole context, with offloaded checkpoints.

    The first step also pins the host's memory, so the second is the one that counts. The peaks include the weights.
    `by_trl` takes the offloader of TRL's `activation_offloading`. Give it its own job, since reserved memory is kept.
    """
    offloading: AbstractContextManager[object] = nullcontext()
    if by_trl:
        from accelerate import PartialState
        from trl.models import get_act_offloading_ctx_manager

        PartialState()  # TRL logs through accelerate
        offloading = get_act_offloading_ctx_manager(model, warn_if_no_head=False)  # our loss never calls the head
    torch.manual_seed(0)  # both ways then get the same sample, so their losses and gradient norms can be compared
    tokens, losses = model.config.max_position_embeddings, list[Tensor]()
    ids = random_ids(model, 1, min(tokens, 1024) if warming else tokens)

    def step() -> None:
        with offloading:
            (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        losses.append(loss.detach())

    model.train().gradient_checkpointing_enable(offload=not by_trl)
    try:
        first = seconds(step)
        torch.cuda.reset_peak_memory_stats()
        figures = {"tokens_a_second": tokens / seconds(step), "tokens": tokens, "first_step_seconds": first}
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        assert all(tensor.isfinite().all() for tensor in (*losses, *gradients)), "a loss or a gradient is not finite"
        assert torch.allclose(*losses, rtol=1e-3), "the two steps have different losses"
        figures |= {"loss": float(losses[-1]), "gradient_norm": float(torch.nn.utils.get_total_norm(gradients))}
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peaks = {"peak": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved(), "host": host}
        return figures | {f"{name}_gib": size / GIB for name, size in peaks.items()}
    finally:
        model.eval().zero_grad()
        model.gradient_checkpointing_disable()


def _under_trainer(model: PreTrainedModel, steps: int, rows: int, **settings: object) -> Figures:
    """Each step packs `rows` samples into TRAIN_TOKENS. It is timed from the fifth step."""
    from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback, TrainingArguments

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    # Samples that count upward in a small range, so that there is something to learn.
    length = TRAIN_TOKENS // rows
    samples = [{"input_ids": [1000 + (7 * i + t) % 50 for t in range(length)]} for i in range(rows * steps)]
    with tempfile.TemporaryDirectory() as folder:
        options = TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=rows, bf16=True, learning_rate=5e-4, logging_steps=5,
            save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=model.device.type == "cpu", **settings,
        )  # fmt: skip
        trainer = Trainer(model, options, DataCollatorWithFlattening(), samples, callbacks=[Clock()])
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    speed, peak = (steps - 5) * TRAIN_TOKENS / (ends[-1] - ends[4]), torch.cuda.max_memory_allocated() / GIB
    return {"tokens_a_second": speed, "peak_gib": peak, "first_loss": losses[0], "last_loss": losses[-1]}


def train_lora(model: PreTrainedModel, warming: bool) -> Figures:
    """50 Trainer steps of LoRA on packed rows. It changes the model, so it goes last."""
    if warming:
        return {}
    from peft import LoraConfig, get_peft_model

    targets = [f"{name}_proj" for name in ("in", "x", "out", "q", "k", "v", "o", "gate", "up", "down")]
    if model.config.model_type == "nemotron_h":  # PEFT refuses it on transformers' class, so neither side has it
        targets.remove("out_proj")
    return _under_trainer(
        get_peft_model(model, LoraConfig(r=16, target_modules=targets, task_type="CAUSAL_LM")), 50, 16
    )


def train_qlora(model: PreTrainedModel, warming: bool) -> Figures:
    """15 Trainer steps of LoRA on every projection and expert, with checkpointing. It also goes last."""
    if warming:
        return {}
    from peft import LoraConfig, get_peft_model

    stacks = {f"experts.{name.rpartition('.')[2]}" for name, _ in model.named_parameters() if ".experts." in name}
    config = LoraConfig(r=16, target_modules="all-linear", target_parameters=sorted(stacks), task_type="CAUSAL_LM")
    return _under_trainer(get_peft_model(model, config), 15, 1, gradient_checkpointing=True)


WORK: dict[str, Callable[..., Figures]] = {
    "decode": decode,
    "decode_compiled": partial(decode, cache_implementation="static", max_cache_len=512),
    "decode_sampled": decode_sampled,
    "decode_observed": decode_observed,
    "decode_returning_cache": decode_returning_cache,
    "decode_4_beams": partial(decode, num_beams=4),
    "first_token": first_token,
    "later_turn": later_turn,
    "new_shapes": new_shapes,
    **{name: partial(batching.throughput, name) for name in ("mixed", "reasoning", "labels")},
    "documents": batching.documents,
    "reasoning_narrow": batching.reasoning_narrow,
    "long_arrival": batching.long_arrival,
    "mixed_settings": batching.mixed_settings,
    "mixed_adapters": batching.mixed_adapters,
    "shared_prefix": batching.shared_prefix,
    "soak": batching.soak,
    "latency": batching.latency,
    "decode_batch_32": partial(decode, rows=32),
    "decode_after_32k": partial(decode, prompt=LONG_PROMPT),
    "prefill": prefill,
    "prefill_packed": partial(prefill, batch=_packed),
    "prefill_padded": partial(prefill, batch=_padded),
    "prefill_32k": partial(prefill, tokens=LONG_PROMPT),
    "prefill_32k_every_position": prefill_every_position,
    "prefill_256k": prefill_longest,
    "train": train,
    "train_packed": partial(train, batch=_packed),
    "train_padded": partial(train, batch=_padded),
    "train_long": train_long_sample,
    "train_long_trl": partial(train_long_sample, by_trl=True),
    "train_lora": train_lora,
    "train_qlora": train_qlora,
}
