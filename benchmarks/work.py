"""The measurements. Each drives a model through transformers' public API alone, and returns its figures."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .models import weight_bytes

Figures = dict[str, float]
PROMPT, LONG_PROMPT, PREFILL_TOKENS, TRAIN_TOKENS, LONGEST_PROMPT = 128, 32768, 8192, 4096, 262144
GIB = 2**30


def seconds(call: Callable[[], Any], repeats: int = 1) -> float:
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


def random_ids(model: Any, rows: int, length: int) -> Tensor:
    return torch.randint(1000, model.config.vocab_size - 1000, (rows, length), device=model.device)


def generate(model: Any, ids: Tensor, new: int, **options: Any) -> None:
    out = model.generate(ids, max_new_tokens=new, **options)
    assert getattr(out, "sequences", out).shape[1] == ids.shape[1] + new


def decode(model: Any, warming: bool, rows: int = 1, prompt: int = PROMPT, **options: Any) -> Figures:
    """A step's time is the difference between two generate() calls, so the host's loop counts, but not the prompt."""
    call = partial(generate, model, random_ids(model, rows, min(prompt, 4096) if warming else prompt), **options)
    few, many = 8, 264
    if warming:
        call(4)
        return {}
    short = seconds(partial(call, few), 2)
    if prompt == PROMPT and short > 0.2 * (1 + rows / 32):  # fewer steps are enough to time a slow model
        many = 32
    step = (seconds(partial(call, many), 2) - short) / (many - few)
    figures = {"step_ms": 1e3 * step, "tokens_a_second": rows / step}
    if not type(model).__module__.startswith("transformers."):
        with torch.no_grad():
            cache = model(random_ids(model, rows, prompt), use_cache=True, logits_to_keep=1).past_key_values
        figures["cache_bytes"] = cache.nbytes * 16 // 17  # without the room that it keeps for growing
    return figures


def _padded(model: Any, tokens: int) -> dict[str, Tensor]:
    """Four rows, left-padded by 0 to 3 sixteenths."""
    length = tokens // 4
    mask = torch.arange(length, device=model.device) >= torch.arange(4, device=model.device)[:, None] * (length // 16)
    return {"input_ids": random_ids(model, 4, length), "attention_mask": mask.long()}


def _packed(model: Any, tokens: int) -> dict[str, Tensor]:
    """Sixteen documents of uneven lengths in one row."""
    lengths = [tokens // 16 + (37 if document % 2 else -37) for document in range(16)]
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(model.device)
    return {"input_ids": random_ids(model, 1, tokens), "position_ids": positions}


def _plain(model: Any, tokens: int) -> dict[str, Tensor]:
    return {"input_ids": random_ids(model, 1, tokens)}


@torch.no_grad()
def prefill(model: Any, warming: bool, batch: Any = _plain, tokens: int = PREFILL_TOKENS) -> Figures:
    call = partial(model, **batch(model, min(tokens, 4096) if warming else tokens), use_cache=True, logits_to_keep=1)
    return {"tokens_a_second": tokens / seconds(call, 1 if warming else 3)}


@torch.no_grad()
def prefill_every_position(model: Any, warming: bool) -> Figures:
    """The inner model alone returns every position, so Phi-4-mini-flash sends them all through its cross-decoder."""
    call = partial(model.base_model, random_ids(model, 1, 4096 if warming else LONG_PROMPT), use_cache=True)
    return {"tokens_a_second": LONG_PROMPT / seconds(call, 1 if warming else 2)}


@torch.no_grad()
def prefill_longest(model: Any, warming: bool) -> Figures:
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


def train(model: Any, warming: bool, batch: Any = _plain) -> Figures:
    """Forward and backward. Both sizes are the peak memory less the weights and their gradients.

    For `extra_gib` the gradients are freed before each pass, and for `activation_gib` they stay, as in accumulation.
    """
    inputs = batch(model, 1024 if warming else TRAIN_TOKENS)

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
            figures[name] = (torch.cuda.max_memory_allocated() - 2 * weight_bytes(model)) / GIB
        return figures
    finally:
        model.eval().zero_grad()


def train_lora(model: Any, warming: bool) -> Figures:
    """50 Trainer steps of LoRA on packed rows, timed from the fifth. It changes the model, so it goes last."""
    if warming:
        return {}
    from peft import LoraConfig, get_peft_model
    from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback, TrainingArguments

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    # Samples that count upward in a small range, so that there is something to learn.
    samples = [{"input_ids": [1000 + (7 * i + t) % 50 for t in range(TRAIN_TOKENS // 16)]} for i in range(16 * 50)]
    targets = [f"{name}_proj" for name in ("in", "x", "out", "q", "k", "v", "o", "gate", "up", "down")]
    adapted = get_peft_model(model, LoraConfig(r=16, target_modules=targets, task_type="CAUSAL_LM"))
    with tempfile.TemporaryDirectory() as folder:
        options = TrainingArguments(
            folder, max_steps=50, per_device_train_batch_size=16, bf16=True, learning_rate=5e-4, logging_steps=5,
            save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = Trainer(adapted, options, DataCollatorWithFlattening(), samples, callbacks=[Clock()])
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    speed, peak = 45 * TRAIN_TOKENS / (ends[-1] - ends[4]), torch.cuda.max_memory_allocated() / GIB
    return {"tokens_a_second": speed, "peak_gib": peak, "first_loss": losses[0], "last_loss": losses[-1]}


WORK: dict[str, Callable[..., Figures]] = {
    "decode": decode,
    "decode_compiled": partial(decode, cache_implementation="static", max_cache_len=512),
    "decode_sampled": partial(decode, do_sample=True, temperature=0.6, top_p=0.95),
    "decode_returning_cache": partial(decode, return_dict_in_generate=True),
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
    "train_lora": train_lora,
}
