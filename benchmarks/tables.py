"""The docs' tables, in Markdown. A table without any figure is the empty string."""

import re
from collections.abc import Callable, Iterable
from functools import partial

from .figures import SPEED, Results, Row, ratio
from .workload import FIRST_TOKEN_PROMPTS, WORKLOADS

MISSING = "-"
Columns = dict[str, Callable[[str], str]]  # from a heading to the cell of each model


def shown(value: float | None, form: str) -> str:
    return MISSING if value is None else format(value, form)


def speed(value: float | None) -> str:
    return shown(value and float(f"{value:.3g}"), ",.0f")


def times(ours: float | None, other: float | None) -> str:
    return shown(ratio(ours, other), ".2f")


def percent(value: float | None) -> str:
    return shown(value, ".0%")


def label(model: str) -> str:
    return re.sub(r":(\d+)", r", first \1 layers", model).replace(":", ", layers ").replace("@", ", ")


def table(names: Iterable[str], columns: Columns, corner: str = "Model") -> str:
    """Leaves out the rows and columns that have no figure."""
    rows = [[label(name), *(cell(name) for cell in columns.values())] for name in names]
    rows = [row for row in rows if set(row[1:]) != {MISSING}]
    if not rows:
        return ""
    lines = [[corner, *columns], ["---", *["---:"] * len(columns)], *rows]
    kept = [index for index in range(len(lines[0])) if any(row[index] != MISSING for row in rows)]
    return "\n".join(f"| {' | '.join(line[index] for index in kept)} |" for line in lines)


def setting(r: Results) -> str:
    bandwidths = " or ".join(sorted({f"{float(value) / 1e12:.2f}" for value in r.values("bandwidth")}))
    names = {"torch": "torch", "transformers": "transformers", "vllm": "vLLM"}
    versions = "; ".join(f"{name} {', '.join(r.values(key))}" for key, name in names.items() if r.values(key))
    commits = f" Commits: {', '.join(r.values('commit'))}." * bool(r.values("commit"))
    return f"The card copies {bandwidths} TB/s. " * bool(bandwidths) + f"Versions: {versions}.{commits}"


def headline(r: Results) -> str:
    def against_peer(model: str, work: str) -> str:
        """A model that is too large to train whole stands in with its first layers."""
        for name in r.models:
            if name.partition(":")[0] == model and ratio(r.get(name, work), r.peer(name, work)):
                return times(r.get(name, work), r.peer(name, work)) + " ‡" * (name != model)
        return MISSING

    columns: Columns = {
        "Decode, tokens/s": lambda m: speed(r.get(m, "decode")),
        "Of the bandwidth limit": lambda m: percent(r.share(m)),
        "Decode ÷ vLLM": lambda m: times(r.get(m, "decode"), r.vllm(m, "decode")),
        "Many requests ÷ vLLM": lambda m: times(r.get(m, "mixed"), r.vllm(m, "mixed")),
        "Decode ÷ transformers": lambda m: times(r.get(m, "decode"), r.best_peer(m)),
        "Prefill ÷ transformers": lambda m: against_peer(m, "prefill"),
        "Training ÷ transformers": lambda m: against_peer(m, "train"),
    }
    return table(dict.fromkeys(model.partition(":")[0] for model in r.models), columns)


def beside_vllm(r: Results, title: str, work: str, key: str = SPEED) -> Columns:
    form = speed if key == SPEED else lambda value: shown(value, ".1f")
    return {
        f"{title}: ours": lambda m: form(r.get(m, work, key)),
        f"{title}: vLLM": lambda m: form(r.vllm(m, work, key)),
        f"{title}: ours ÷ vLLM": lambda m: times(r.get(m, work, key), r.vllm(m, work, key)),
    }


def decode_beside_vllm(r: Results) -> str:
    columns = beside_vllm(r, "Batch 1", "decode") | beside_vllm(r, "Batch 32", "decode_batch_32")
    return table([model for model in r.models if r.vllm(model, "decode")], columns)


def first_token(r: Results) -> str:
    groups = (beside_vllm(r, f"{length:,}", "first_token", f"after_{length}_ms") for length in FIRST_TOKEN_PROMPTS)
    return table(r.models, {title: cell for group in groups for title, cell in group.items()})


def short_calls(r: Results) -> str:
    def in_steps(work: str, key: str) -> Callable[[str], str]:
        return lambda m: times(r.get(m, work, key), r.get(m, "decode", "step_ms"))

    columns: Columns = {
        "32 tokens on a cache of 8,192, in steps": in_steps("later_turn", "ms"),
        "A step of 4 beams, in steps": in_steps("decode_4_beams", "step_ms"),
        "The slowest of 24 new shapes, s": lambda m: shown(r.get(m, "new_shapes", "slowest_seconds"), ".2f"),
    }
    return table(r.models, columns)


def mixed(r: Results) -> str:
    columns = beside_vllm(r, "Mixed", "mixed") | {
        "Shared prefix: off ÷ on": lambda m: times(*(r.get(m, "shared_prefix", f"{k}_ms") for k in ("off", "on"))),
    }
    return table(r.models, columns)


def loaded_models(r: Results) -> list[str]:
    """The models that ran all the long workloads."""
    return [model for model in (*r.changed, *r.models) if r.get(model, "documents") and r.get(model, "reasoning")]


def workloads(r: Results) -> str:
    def cell(work: str, model: str) -> str:
        ours, other = r.get(model, work), r.vllm(model, work)
        return f"{speed(ours)} ÷ {speed(other)} = {times(ours, other)}" if ours and other else speed(ours)

    works = ("decode", *reversed(WORKLOADS))
    return table(loaded_models(r), {work.capitalize(): partial(cell, work) for work in works})


def workloads_headline(r: Results) -> str:
    def against_vllm(work: str) -> Callable[[str], str]:
        return lambda m: times(r.get(m, work), r.vllm(m, work))

    columns: Columns = {"Decode ÷ vLLM": against_vllm("decode")}
    for work in ("documents", "reasoning"):
        columns[f"{work.capitalize()}, tokens/s"] = lambda m, work=work: speed(r.get(m, work))  # type: ignore[misc]
        columns[f"{work.capitalize()} ÷ vLLM"] = against_vllm(work)
    return table(loaded_models(r), columns)


def documents(r: Results) -> str:
    columns: Columns = {
        "In batching": lambda m: speed(r.get(m, "documents")),
        "By one forward each": lambda m: speed(r.get(m, "documents", "by_forwards")),
        "Share": lambda m: percent(ratio(r.get(m, "documents"), r.get(m, "documents", "by_forwards"))),
        "Between tokens beside a long prompt, p99 ms": lambda m: shown(
            r.get(m, "long_arrival", "between_p99_ms"), ".1f"
        ),
    }
    return table([*r.models, *r.changed], columns)


def narrow_caches(r: Results) -> str:
    columns: Columns = {
        "Ours": lambda m: speed(r.get(m, "reasoning_narrow")),
        "÷ our default": lambda m: times(r.get(m, "reasoning_narrow"), r.get(m, "reasoning")),
        "Requests held ÷ default": lambda m: shown(r.get(m, "reasoning_narrow", "requests_ratio"), ".2f"),
        "vLLM with its own": lambda m: speed(r.vllm(m, "reasoning_narrow")),
    }
    return table([*r.models, *r.changed], columns)


def under_load(r: Results) -> str:
    def figure(work: str, key: str) -> Callable[[str], str]:
        return lambda m: shown(r.get(m, work, key), ".1f")

    columns: Columns = {
        "First token, median ms": figure("latency", "first_p50_ms"),
        "First token, p99": figure("latency", "first_p99_ms"),
        "Between tokens, median": figure("latency", "between_p50_ms"),
        "Between tokens, p99": figure("latency", "between_p99_ms"),
        "Ten rounds: slowest ÷ fastest": lambda m: times(r.get(m, "soak", "slowest"), r.get(m, "soak", "fastest")),
        "GiB after the first": figure("soak", "first_gib"),
        "Most GiB": figure("soak", "most_gib"),
    }
    return table(r.models, columns)


def decode(r: Results) -> str:
    columns: Columns = {
        "Ours": lambda m: speed(r.get(m, "decode")),
        "As an export": lambda m: speed(r.get(m, "decode", who="export")),
        "Limit": lambda m: speed(r.limit(m)),
        "Share": lambda m: percent(r.share(m)),
        "transformers, plain": lambda m: speed(r.peer(m, "decode")),
        "transformers, compiled": lambda m: speed(r.peer(m, "decode_compiled")),
        "Ours ÷ its best": lambda m: times(r.get(m, "decode"), r.best_peer(m)),
    }
    return table(r.models, columns)


def decode_modes(r: Results) -> str:
    columns: Columns = {
        "Returning the cache": lambda m: speed(r.get(m, "decode_returning_cache")),
        "Batch 32": lambda m: speed(r.get(m, "decode_batch_32")),
        "Share at 32": lambda m: percent(r.share(m, "decode_batch_32")),
        "After 32,768 tokens": lambda m: speed(r.get(m, "decode_after_32k")),
        "Share there": lambda m: percent(r.share(m, "decode_after_32k")),
    }
    return table(r.models, columns)


def settings(r: Results) -> str:
    def of(work: str, key: str, base: str = "greedy") -> Callable[[str], str]:
        return lambda m: times(r.get(m, work, key), r.get(m, work, base))

    columns: Columns = {
        "Batch 1, sampled ÷ greedy": of("decode_sampled", "sampled"),
        "Mixed, sampled ÷ greedy": of("mixed_settings", "sampled"),
        "Mixed, top 5 log-probabilities ÷ none": of("mixed_settings", "logprobs"),
        "Hidden states, in steps": of("decode_observed", "hidden_states_ms", "plain_ms"),
        "A hook, in steps": of("decode_observed", "hook_ms", "plain_ms"),
    }
    return table(r.models, columns)


def quantised(r: Results) -> str:
    def of_plain(work: str) -> Callable[[str], str]:
        return lambda m: times(r.get(m, work), r.get(m.partition("@")[0], work))

    works = {"Batch 1": "decode", "Batch 32": "decode_batch_32", "Mixed": "mixed", "Prefill": "prefill"}
    columns: Columns = {f"{title} ÷ bf16": of_plain(work) for title, work in works.items()}
    for title, work in works.items():
        columns |= {heading: cell for heading, cell in beside_vllm(r, title, work).items() if "vLLM" in heading}
    return table([model for model in r.changed if any(r.get(model, work) for work in works.values())], columns)


def loaded(r: Results) -> str:
    def figure(model: str, key: str = SPEED) -> float | None:
        return r.get(model, "decode", key, "loaded")

    columns: Columns = {
        "Packed GiB": lambda m: shown(figure(m, "packed_gib"), ".1f"),
        "Peak GiB": lambda m: shown(figure(m, "peak_gib"), ".1f"),
        "Peak ÷ packed": lambda m: times(figure(m, "peak_gib"), figure(m, "packed_gib")),
        "Loading, s": lambda m: shown(figure(m, "load_seconds"), ".0f"),
        "Batch 1: ours": lambda m: speed(figure(m)),
        "Batch 1: vLLM": lambda m: speed(r.vllm(m, "decode")),
    }
    return table(filter(figure, r.changed), columns)


def agreement(r: Results) -> str:
    columns: Columns = {
        "From ours": lambda m: shown(r.vllm(m, "agreement", "from_quantised"), ".3f"),
        "From ours before quantising": lambda m: shown(r.vllm(m, "agreement", "from_source"), ".3f"),
    }
    return table(r.changed, columns)


def drafting(r: Results) -> str:
    def figure(work: str) -> Callable[[str], str]:
        return lambda m: shown(r.get(m, work, "value", "drafting"), ".2f")

    columns: Columns = {
        "A plain step, ms": figure("step_ms"),
        "A round, in steps": figure("steps_a_round"),
        "All right ÷ plain": figure("speed_all_right"),
        "None right ÷ plain": figure("speed_none_right"),
        "Head ÷ plain": figure("speed_with_head"),
        "Head, paced ÷ plain": figure("speed_with_head_paced"),
    }
    return table([*r.models, *r.changed], columns)


def stages(r: Results) -> str:
    def divided(title: str, work: str) -> Columns:
        return {
            f"{title}: batch 1": lambda m: percent(r.get(m, work, "share_1", "stages")),
            f"{title}: batch 32": lambda m: percent(r.get(m, work, "share_32", "stages")),
            f"{title}: same tokens": lambda m: r.text(m, work, "same_tokens", "stages") or MISSING,
        }

    return table([*r.models, *r.changed], divided("Two stages", "stages") | divided("Group of one", "tensor"))


def first_calls(r: Results) -> str:
    def first_pass(model: str) -> float | None:
        return r.get(model, "train", "first_seconds") if r.get(model, "train", "cold") else None

    columns: Columns = {
        "`generate()`, empty cache": lambda m: shown(r.get(m, "first_generate_cold", "seconds"), ".1f"),
        "`generate()`, warm cache": lambda m: shown(r.get(m, "first_generate", "seconds"), ".1f"),
        "Forward and backward, empty cache": lambda m: shown(first_pass(m), ".1f"),
    }
    return table(r.models, columns)


def throughput(r: Results, work: str) -> str:
    columns: Columns = {
        "Ours": lambda m: speed(r.get(m, work)),
        "Packed": lambda m: speed(r.get(m, f"{work}_packed")),
        "Padded": lambda m: speed(r.get(m, f"{work}_padded")),
        "Packages installed": lambda m: speed(r.get(m, work, who="installed")),
        "Packages first": lambda m: speed(r.get(m, work, who="packages")),
        "transformers": lambda m: speed(r.peer(m, work)),
        "Ours ÷ transformers": lambda m: times(r.get(m, work), r.peer(m, work)),
    }
    return table(r.models, columns)


def cross_decoder(r: Results) -> str:
    columns: Columns = {
        "Last position only": lambda m: speed(r.get(m, "prefill_32k")),
        "Every position": lambda m: speed(r.get(m, "prefill_32k_every_position")),
        "Ratio": lambda m: times(r.get(m, "prefill_32k"), r.get(m, "prefill_32k_every_position")),
    }
    return table(r.models, columns)


def longest_prompt(r: Results) -> str:
    columns: Columns = {
        "Tokens/s": lambda m: speed(r.get(m, "prefill_256k")),
        "Peak GiB": lambda m: shown(r.get(m, "prefill_256k", "peak_gib"), ".1f"),
        "Relative difference": lambda m: shown(r.get(m, "prefill_256k", "relative_error"), ".1%"),
    }
    return table(r.models, columns)


def memory(r: Results) -> str:
    def three(title: str, key: str) -> Columns:
        return {
            f"{title}: ours": lambda m: shown(r.get(m, "train", key), ".2f"),
            f"{title}: transformers": lambda m: shown(r.peer(m, "train", key), ".2f"),
            f"{title}: ours ÷ transformers": lambda m: times(r.get(m, "train", key), r.peer(m, "train", key)),
        }

    return table(r.models, three("Kept", "activation_gib") | three("Freed", "extra_gib"))


def lora(r: Results) -> str:
    columns: Columns = {
        "Ours": lambda m: speed(r.get(m, "train_lora")),
        "transformers": lambda m: speed(r.peer(m, "train_lora")),
        "Ours ÷ transformers": lambda m: times(r.get(m, "train_lora"), r.peer(m, "train_lora")),
        "Our peak GiB": lambda m: shown(r.get(m, "train_lora", "peak_gib"), ".1f"),
        "Its peak GiB": lambda m: shown(r.peer(m, "train_lora", "peak_gib"), ".1f"),
    }
    return table(r.models, columns)


def adapters(r: Results) -> str:
    def on_bf16(model: str) -> float | None:
        return r.get(f"{model.partition('@')[0]}@lora", "train")

    columns: Columns = {
        "4,096 tokens": lambda m: speed(r.get(m, "train")),
        "÷ LoRA on bf16": lambda m: times(r.get(m, "train"), on_bf16(m)),
        "Peak GiB": lambda m: shown(r.get(m, "train", "peak_gib"), ".1f"),
        "Under Trainer, with checkpointing": lambda m: speed(r.get(m, "train_qlora")),
        "Its peak GiB": lambda m: shown(r.get(m, "train_qlora", "peak_gib"), ".1f"),
        "65,536 tokens": lambda m: speed(r.get(m, "train_64k")),
        "Peak GiB there": lambda m: shown(r.get(m, "train_64k", "peak_gib"), ".1f"),
    }
    return table(r.changed, columns)


def cpu(mixers: dict[str, Row]) -> str:
    def figure(key: str, form: str) -> Callable[[str], str]:
        return lambda mixer: format(mixers[mixer][key], form)

    columns: Columns = {
        "As in": figure("model", ""),
        "Forward, s": figure("forward_seconds", ".2f"),
        "Its projections": figure("forward_projection_share", ".0%"),
        "With backward, s": figure("forward_backward_seconds", ".2f"),
        "Their projections": figure("forward_backward_projection_share", ".0%"),
        "Their peak GiB": figure("forward_backward_peak_gib", ".2f"),
        "Forward on 10 times the tokens ÷ forward": figure("tenfold_forward_ratio", ".1f"),
    }
    runs = sorted({f"{m['tokens']:,} tokens, {m['machine']}, torch {m['torch']}.\n\n" for m in mixers.values()})
    return "".join(runs) + table(sorted(mixers), columns, "Mixer")


def _cells(rows: dict[str, Row], keys: dict[str, str]) -> Columns:
    def cell(key: str, name: str) -> str:
        row = rows[name]
        value = ratio(row.get("peak_bytes"), row["file_bytes"]) if key == "peak_ratio" else row.get(key)
        return shown(value, ".2f" if key.endswith("ratio") else ".1f") if "_" in key else speed(value)

    return {heading: partial(cell, key) for heading, key in keys.items()}


def _beside(other: str) -> dict[str, str]:
    return {
        "Decode": "decode",
        f"Decode ÷ {other}": "decode_ratio",
        "Prefill": "prefill",
        f"Prefill ÷ {other}": "prefill_ratio",
    }


def _in(rows: dict[str, Row], *formats: str) -> list[str]:
    return [name for name, row in rows.items() if row["format"] in formats]


def cpu_gguf(rows: dict[str, Row]) -> str:
    runs = sorted({f"{r['threads']} threads, {r['machine']} with {r['path']}. " for r in rows.values()})
    runs.append(f"Commits: {', '.join(sorted({str(r['commit']) for r in rows.values()}))}.\n\n" * bool(rows))
    columns = _cells(rows, {**_beside("llama.cpp"), "8 requests ÷ one": "at_once_ratio"})
    return "".join(runs) + table(_in(rows, "BF16", "Q8_0", "Q4_0", "Q4_K_M"), columns)


_START = {"Peak ÷ file": "peak_ratio", "Empty kernel cache, s": "cold_seconds", "Warm, s": "warm_seconds"}
CPU_TABLES: dict[str, Callable[[dict[str, Row]], str]] = {
    "cpu_headline": lambda rows: table(_in(rows, "Q4_K_M"), _cells(rows, _beside("llama.cpp"))),
    "cpu_gguf": cpu_gguf,
    "cpu_checkpoints": lambda rows: table(_in(rows, "fp8", "nvfp4"), _cells(rows, _beside("bf16"))),
    "cpu_start": lambda rows: table(rows, _cells(rows, _START)),
}
GPU_TABLES: dict[str, Callable[[Results], str]] = {
    **{f.__name__: f for f in (setting, headline, decode, decode_modes, first_calls, cross_decoder, longest_prompt)},
    **{f.__name__: f for f in (decode_beside_vllm, first_token, short_calls, mixed, under_load, memory, lora)},
    **{f.__name__: f for f in (quantised, loaded, agreement, adapters, drafting, stages, settings)},
    **{f.__name__: f for f in (workloads, workloads_headline, documents, narrow_caches)},
    "prefill": lambda r: throughput(r, "prefill"),
    "train": lambda r: throughput(r, "train"),
}
