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
        "Prefill ÷ transformers": lambda m: against_peer(m, "prefill"),
        "Training ÷ transformers": lambda m: against_peer(m, "train"),
    }
    return table(dict.fromkeys(model.partition(":")[0] for model in r.models), columns)


def beside_vllm(r: Results, work: str, key: str = SPEED) -> Callable[[str], str]:
    """A cell is ours ÷ vLLM, or ours alone."""
    form = speed if key == SPEED else lambda value: shown(value, ".1f")

    def cell(model: str) -> str:
        ours, other = r.get(model, work, key), r.vllm(model, work, key)
        return f"{form(ours)} ÷ {form(other)} = {times(ours, other)}" if ours and other else form(ours)

    return cell


def first_token(r: Results) -> str:
    columns = {f"After {n:,}": beside_vllm(r, "first_token", f"after_{n}_ms") for n in FIRST_TOKEN_PROMPTS}
    return table([*r.models, *r.changed], columns)


def mixed(r: Results) -> str:
    columns: Columns = {
        "Mixed": beside_vllm(r, "mixed"),
        "Shared prefix: off ÷ on": lambda m: times(*(r.get(m, "shared_prefix", f"{k}_ms") for k in ("off", "on"))),
        "One adapter ÷ none": lambda m: shown(r.get(m, "mixed_adapters", "one_to_none"), ".2f"),
        "Eight ÷ one": lambda m: shown(r.get(m, "mixed_adapters", "eight_to_one"), ".2f"),
    }
    return table(r.models, columns)


def loaded_models(r: Results) -> list[str]:
    """The models that ran all the long workloads."""
    return [model for model in (*r.changed, *r.models) if r.get(model, "documents") and r.get(model, "reasoning")]


def workloads(r: Results) -> str:
    return table(loaded_models(r), {work.capitalize(): beside_vllm(r, work) for work in reversed(WORKLOADS)})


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


def decode(r: Results) -> str:
    columns: Columns = {
        "Batch 1": beside_vllm(r, "decode"),
        "Of the limit": lambda m: percent(r.share(m)),
        "Batch 32": beside_vllm(r, "decode_batch_32"),
        "Batch 1 after 32,768 tokens": lambda m: speed(r.get(m, "decode_after_32k")),
    }
    return table(r.models, columns)


def quantised(r: Results) -> str:
    def of_plain(work: str) -> Callable[[str], str]:
        return lambda m: times(r.get(m, work), r.get(m.partition("@")[0], work))

    works = {"Batch 1": "decode", "Batch 32": "decode_batch_32", "Mixed": "mixed", "Prefill": "prefill"}
    columns: Columns = {f"{title} ÷ bf16": of_plain(work) for title, work in works.items()}
    columns["Batch 1 ÷ vLLM"] = lambda m: times(r.get(m, "decode"), r.vllm(m, "decode"))
    return table(r.changed, columns)


_AGENTS = {
    "No drafts": "agents", "DSpark and narrow caches": "agents_dspark_narrow", "The model's own head": "agents_head",
    "A drafter that is never right": "agents_never_right",
}  # fmt: skip


def agents(r: Results) -> str:
    model = next((name for name in r.changed if r.get(name, "agents", who="agents")), "")

    def ours(title: str, key: str = SPEED) -> float | None:
        return r.get(model, _AGENTS[title], key, "agents")

    columns: Columns = {
        "Ours": lambda t: speed(ours(t)),
        "÷ no drafts": lambda t: times(ours(t), ours("No drafts")),
        "Drafts a round": lambda t: shown(ours(t, "drafts_a_round"), ".1f"),
        "Tokens a round": lambda t: shown(ours(t, "tokens_a_round"), ".2f"),
        "vLLM": lambda t: speed(r.vllm(model, _AGENTS[t])),
        "Ours ÷ vLLM": lambda t: times(ours(t), r.vllm(model, _AGENTS[t])),
    }
    return table(_AGENTS, columns, "Drafts")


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
        "DSpark ÷ plain": lambda m: shown(r.get(m, "batch_1_dspark", "speed", "agents"), ".2f"),
    }
    return table([*r.models, *r.changed], columns)


def stages(r: Results) -> str:
    def divided(title: str, work: str) -> Columns:
        return {
            f"{title}: batch 1": lambda m: percent(r.get(m, work, "share_1", "stages")),
            f"{title}: batch 32": lambda m: percent(r.get(m, work, "share_32", "stages")),
        }

    columns = divided("Two stages", "stages") | divided("Group of one", "tensor")
    columns["Group of one: mixed"] = lambda m: percent(r.get(m, "batching", "share", "stages"))
    return table([*r.models, *r.changed], columns)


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
        "Packages first": lambda m: speed(r.get(m, work, who="packages")),
        "transformers": lambda m: speed(r.peer(m, work)),
        "Ours ÷ transformers": lambda m: times(r.get(m, work), r.peer(m, work)),
        "Activations, GiB": lambda m: shown(r.get(m, work, "activation_gib"), ".1f"),
        "In transformers": lambda m: shown(r.peer(m, work, "activation_gib"), ".1f"),
    }
    return table(r.models, columns)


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
    }
    return table(r.changed, columns)


def long_samples(r: Results) -> str:
    ways = {"train_long": "", "train_long_trl": ", offloaded by TRL"}
    jobs = {model + suffix: (model, work) for model in r.changed for work, suffix in ways.items()}
    columns: Columns = {
        "Tokens": lambda name: shown(r.get(*jobs[name], "tokens"), ",.0f"),
        "Tokens/s": lambda name: speed(r.get(*jobs[name])),
        "Peak GiB": lambda name: shown(r.get(*jobs[name], "peak_gib"), ".1f"),
        "Reserved by torch": lambda name: shown(r.get(*jobs[name], "reserved_gib"), ".1f"),
        "Host GiB": lambda name: shown(r.get(*jobs[name], "host_gib"), ".0f"),
    }
    return table(jobs, columns)


def _cells(rows: dict[str, Row], keys: dict[str, str]) -> Columns:
    def cell(key: str, name: str) -> str:
        return shown(rows[name].get(key), ".2f") if key.endswith("ratio") else speed(rows[name].get(key))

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


CPU_TABLES: dict[str, Callable[[dict[str, Row]], str]] = {
    "cpu_headline": lambda rows: table(_in(rows, "Q4_K_M"), _cells(rows, _beside("llama.cpp"))),
    "cpu_gguf": cpu_gguf,
    "cpu_checkpoints": lambda rows: table(_in(rows, "fp8", "nvfp4"), _cells(rows, _beside("bf16"))),
}
GPU_TABLES: dict[str, Callable[[Results], str]] = {
    **{f.__name__: f for f in (setting, headline, decode, first_token, first_calls, mixed, quantised, stages)},
    **{f.__name__: f for f in (workloads, workloads_headline, documents, narrow_caches, drafting, agents)},
    **{f.__name__: f for f in (lora, adapters, long_samples)},
    "prefill": lambda r: throughput(r, "prefill"),
    "train": lambda r: throughput(r, "train"),
}
