"""Rewrites the docs' tables and chart from benchmarks/results: `python -m benchmarks.report`.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. On the GPU, a job's latest row counts.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS, CHART = ROOT / "benchmarks" / "results", ROOT / "docs" / "decode.png"
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
SHAPES = json.loads((ROOT / "benchmarks" / "shapes.json").read_text())
NO_PEER = ("phi4flash", "plamo2")  # transformers has no class for them
SPEED, MISSING = "tokens_a_second", "-"
Columns = dict[str, Callable[[str], str]]  # from a heading to the cell of each model


class Results:
    """Each getter gives None for what was not measured, or failed."""

    def __init__(self, folder: Path = RESULTS) -> None:
        self.rows: dict[tuple[str, str, str], dict[str, Any]] = {}
        self.mixers: dict[str, dict[str, Any]] = {}
        for path in sorted(folder.glob("*.jsonl")):
            rows = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
            # Other work on the card can only lower a reading, and a low one would flatter the share.
            bandwidth = max((row.get("bandwidth", 0) for row in rows), default=0)
            for row in rows:
                if "mixer" in row:
                    earlier = sum(other["mixer"] == row["mixer"] for other in self.mixers.values())
                    self.mixers[row["mixer"] + f", run {earlier + 1}" * (earlier > 0)] = row
                else:
                    work = row["work"] + ("_cold" if row["work"] == "first_generate" and row["cold"] else "")
                    self.rows[row["who"], row["model"], work] = {**row, "bandwidth": bandwidth}
        if len(cards := self.values("card")) > 1:
            raise SystemExit(f"{folder} holds figures of {' and '.join(cards)}. Keep the files of one card only.")
        order = list(SHAPES)
        self.models = sorted(self.values("model"), key=lambda name: (order.index(name.partition(":")[0]), name))

    def values(self, key: str) -> list[Any]:
        return sorted({row[key] for row in self.rows.values() if key in row})

    def get(self, model: str, work: str, key: str = SPEED, who: str = "ours") -> Any:
        return self.rows.get((who, model, work), {}).get(key)

    def peer(self, model: str, work: str, key: str = SPEED) -> Any:
        return self.get(model, work, key, "peer")

    def best_peer(self, model: str) -> float | None:
        return max(filter(None, (self.peer(model, "decode"), self.peer(model, "decode_compiled"))), default=None)

    def share(self, model: str, work: str = "decode") -> float | None:
        """The bytes that a step must read, over those that the card copies in its time."""
        row = self.rows.get(("ours", model, work), {})
        if "step_ms" not in row:
            return None
        return (row["active_bytes"] + row["cache_bytes"]) / (row["step_ms"] / 1e3 * row["bandwidth"])

    def limit(self, model: str) -> float | None:
        return ratio(self.get(model, "decode"), self.share(model))


def ratio(ours: float | None, other: float | None) -> float | None:
    return None if ours is None or not other else ours / other


def shown(value: float | None, form: str) -> str:
    return MISSING if value is None else format(value, form)


def speed(value: float | None) -> str:
    return shown(value and float(f"{value:.3g}"), ",.0f")


def times(ours: float | None, other: float | None) -> str:
    return shown(ratio(ours, other), ".2f")


def percent(value: float | None) -> str:
    return shown(value, ".0%")


def starred(model: str, cell: str) -> str:
    """Marks a figure whose peer is our own `package` back end."""
    return f"{cell} †" if cell != MISSING and SHAPES[model.partition(":")[0]]["model_type"] in NO_PEER else cell


def label(model: str) -> str:
    return re.sub(r":(\d+)$", r", first \1 layers", model)


def table(names: Iterable[str], columns: Columns, corner: str = "Model") -> str:
    """Leaves out the rows and columns that have no figure."""
    rows = [[label(name), *(cell(name) for cell in columns.values())] for name in names]
    rows = [row for row in rows if set(row[1:]) != {MISSING}]
    if not rows:
        return "Not measured."
    lines = [[corner, *columns], ["---", *["---:"] * len(columns)], *rows]
    kept = [index for index in range(len(lines[0])) if any(row[index] != MISSING for row in rows)]
    return "\n".join(f"| {' | '.join(line[index] for index in kept)} |" for line in lines)


def setting(r: Results) -> str:
    card, torch, transformers = (", ".join(r.values(key)) for key in ("card", "torch", "transformers"))
    bandwidths = " or ".join(sorted({f"{value / 1e12:.2f}" for value in r.values("bandwidth")}))
    return f"One {card}, which copies {bandwidths} TB/s; torch {torch}; transformers {transformers}."


def headline(r: Results) -> str:
    def against_peer(model: str, work: str) -> str:
        """A model that is too large to train whole stands in with its first layers."""
        for name in r.models:
            if name.partition(":")[0] == model and ratio(r.get(name, work), r.peer(name, work)):
                return starred(name, times(r.get(name, work), r.peer(name, work))) + " ‡" * (name != model)
        return MISSING

    columns: Columns = {
        "Decode, tokens/s": lambda m: speed(r.get(m, "decode")),
        "Of the bandwidth limit": lambda m: percent(r.share(m)),
        "Decode ÷ peer": lambda m: starred(m, times(r.get(m, "decode"), r.best_peer(m))),
        "Prefill ÷ peer": lambda m: against_peer(m, "prefill"),
        "Training ÷ peer": lambda m: against_peer(m, "train"),
    }
    return table([model for model in r.models if r.get(model, "decode")], columns)


def decode(r: Results) -> str:
    columns: Columns = {
        "Ours": lambda m: speed(r.get(m, "decode")),
        "As an export": lambda m: speed(r.get(m, "decode", who="export")),
        "Limit": lambda m: speed(r.limit(m)),
        "Share": lambda m: percent(r.share(m)),
        "Peer, plain": lambda m: starred(m, speed(r.peer(m, "decode"))),
        "Peer, compiled": lambda m: speed(r.peer(m, "decode_compiled")),
        "Ours ÷ peer's best": lambda m: starred(m, times(r.get(m, "decode"), r.best_peer(m))),
    }
    return table(r.models, columns)


def decode_modes(r: Results) -> str:
    columns: Columns = {
        "Sampled": lambda m: speed(r.get(m, "decode_sampled")),
        "Of greedy": lambda m: percent(ratio(r.get(m, "decode_sampled"), r.get(m, "decode"))),
        "Returning the cache": lambda m: speed(r.get(m, "decode_returning_cache")),
        "Batch 32": lambda m: speed(r.get(m, "decode_batch_32")),
        "Share at 32": lambda m: percent(r.share(m, "decode_batch_32")),
        "After 32,768 tokens": lambda m: speed(r.get(m, "decode_after_32k")),
        "Share there": lambda m: percent(r.share(m, "decode_after_32k")),
    }
    return table(r.models, columns)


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
        "Peer": lambda m: starred(m, speed(r.peer(m, work))),
        "Ours ÷ peer": lambda m: starred(m, times(r.get(m, work), r.peer(m, work))),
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
            f"{title}: peer": lambda m: starred(m, shown(r.peer(m, "train", key), ".2f")),
            f"{title}: ours ÷ peer": lambda m: starred(m, times(r.get(m, "train", key), r.peer(m, "train", key))),
        }

    return table(r.models, three("Kept", "activation_gib") | three("Freed", "extra_gib"))


def lora(r: Results) -> str:
    columns: Columns = {
        "Ours": lambda m: speed(r.get(m, "train_lora")),
        "Peer": lambda m: starred(m, speed(r.peer(m, "train_lora"))),
        "Ours ÷ peer": lambda m: starred(m, times(r.get(m, "train_lora"), r.peer(m, "train_lora"))),
        "Our peak GiB": lambda m: shown(r.get(m, "train_lora", "peak_gib"), ".1f"),
        "Peer's peak GiB": lambda m: starred(m, shown(r.peer(m, "train_lora", "peak_gib"), ".1f")),
    }
    return table(r.models, columns)


def cpu(r: Results) -> str:
    def figure(key: str, form: str) -> Callable[[str], str]:
        return lambda mixer: shown(r.mixers[mixer].get(key), form)

    columns: Columns = {
        "As in": figure("model", ""),
        "Forward, s": figure("forward_seconds", ".2f"),
        "Its projections": figure("forward_projection_share", ".0%"),
        "With backward, s": figure("forward_backward_seconds", ".2f"),
        "Their projections": figure("forward_backward_projection_share", ".0%"),
        "Their peak GiB": figure("forward_backward_peak_gib", ".2f"),
        "Forward on 10 times the tokens ÷ forward": figure("tenfold_forward_ratio", ".1f"),
    }
    runs = sorted({f"{m['tokens']:,} tokens, {m['machine']}, torch {m['torch']}.\n\n" for m in r.mixers.values()})
    return "".join(runs) + table(sorted(r.mixers), columns, "Mixer")


TABLES: dict[str, Callable[[Results], str]] = {
    **{f.__name__: f for f in (setting, headline, decode, decode_modes, first_calls, cross_decoder, longest_prompt)},
    **{f.__name__: f for f in (memory, lora, cpu)},
    "prefill": lambda r: throughput(r, "prefill"),
    "train": lambda r: throughput(r, "train"),
}


def filled(page: str, results: Results) -> str:
    def fill(match: re.Match[str]) -> str:
        return f"<!-- table: {match[1]} -->\n\n{TABLES[match[1]](results)}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


def bars(r: Results) -> dict[str, list[int]]:
    """For each model the limit, ours and the peer's best."""
    figures = {model: (r.limit(model), r.get(model, "decode"), r.best_peer(model)) for model in r.models}
    return {model: [round(value or 0) for value in values] for model, values in figures.items() if values[1]}


def draw(r: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    data = bars(r)
    figure = Figure(figsize=(8, 1.3 + 0.55 * len(data)), dpi=120, layout="constrained")
    axes = figure.subplots()
    styles = (
        ("bandwidth limit", 0, 0.8, "#e3e6ea"),
        ("hybridlm", -0.19, 0.34, "#1f63b5"),
        ("peer's best", 0.19, 0.34, "#d9822b"),
    )
    for index, (name, offset, height, colour) in enumerate(styles):
        values = [row[index] for row in data.values()]
        drawn = axes.barh([y + offset for y in range(len(data))], values, height, color=colour, label=name)
        texts = [str(value or "") for value in values]
        if index == 2:
            texts = [text and starred(model, text) for model, text in zip(data, texts)]
        inside = {"label_type": "center", "color": "white", "fontweight": "bold"} if index == 1 else {"padding": 3}
        axes.bar_label(drawn, texts, fontsize=8, **inside)
    axes.set_yticks(range(len(data)), map(label, data))
    axes.invert_yaxis()
    axes.set_xlabel(f"tokens a second in generate(): batch 1, bf16, {', '.join(r.values('card'))}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Software": None, "Description": json.dumps(data)})  # so a test sees a stale chart


def main() -> None:
    results = Results()
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    draw(results, CHART)


if __name__ == "__main__":
    main()
