"""Rewrites the docs' tables and chart from benchmarks/results: `python -m benchmarks.report`.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, once for each card that has figures for it. The
README's table and chart show the first card alone.
"""

import json
import re
from pathlib import Path

from .figures import RESULTS, Results, gpu_results, llama_cpp_results
from .tables import CPU_TABLES, GPU_TABLES, label, loaded_models

ROOT = Path(__file__).parents[1]
CHART, PAGES = ROOT / "docs" / "decode.png", (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
_LIMIT, _DECODING = "bandwidth limit", "decoding at batch 1 in bf16, tokens a second"
_WORKLOADS = {"documents": "documents, prompt tokens a second", "reasoning": "reasoning, output tokens a second"}
_COLOURS = {_LIMIT: "#e3e6ea", "hybridlm": "#1f63b5", "vLLM": "#4c9a62"}


def filled(page: str, folder: Path = RESULTS) -> str:
    cards = gpu_results(folder)

    def fill(match: re.Match[str]) -> str:
        if match[1] in CPU_TABLES:
            text = CPU_TABLES[match[1]](llama_cpp_results(folder))
        else:
            shown = cards[:1] if match[1].endswith("headline") else cards
            tables = {results.card: GPU_TABLES[match[1]](results) for results in shown}
            text = "\n\n".join(f"On one {card}:\n\n{table}" for card, table in tables.items() if table)
        return f"<!-- table: {match[1]} -->\n\n{text or 'Not measured.'}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


def bars(r: Results) -> dict[str, dict[str, list[int]]]:
    """For each panel's title and each model, a figure for each colour. 0 was not measured."""
    panels = {_DECODING: {m: (r.limit(m), r.get(m, "decode"), r.vllm(m, "decode")) for m in r.models}}
    for work, title in _WORKLOADS.items():
        panels[title] = {m: (None, r.get(m, work), r.vllm(m, work)) for m in loaded_models(r)}
    rounded = {
        title: {label(model): [round(value or 0) for value in values] for model, values in rows.items() if values[1]}
        for title, rows in panels.items()
    }
    return {title: rows for title, rows in rounded.items() if rows}


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels, legend = bars(results), {}
    heights = [0.6 + 0.5 * len(rows) for rows in panels.values()]
    figure = Figure(figsize=(8, 0.7 + sum(heights)), dpi=120, layout="constrained")
    for (title, data), (axes,) in zip(
        panels.items(), figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    ):
        series = {name: values for name, values in zip(_COLOURS, zip(*data.values())) if any(values)}
        engines = [name for name in series if name != _LIMIT]
        height = 0.72 / len(engines)
        for name, values in series.items():
            offset, size = (0, 0.8) if name == _LIMIT else ((engines.index(name) + 0.5) * height - 0.36, 0.9 * height)
            legend[name] = axes.barh([y + offset for y in range(len(data))], values, size, color=_COLOURS[name])
            inside = {"label_type": "center", "color": "white", "fontweight": "bold"}
            texts = [f"{value:,}" if value else "" for value in values]
            axes.bar_label(legend[name], texts, fontsize=8, **({"padding": 3} if name == _LIMIT else inside))
        axes.set_yticks(range(len(data)), data, fontsize=9)
        axes.invert_yaxis()
        axes.set_xlabel(title)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    figure.legend(
        legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False, title=results.card
    )
    figure.savefig(path, metadata={"Software": None, "Description": json.dumps(panels)})  # so a test sees a stale chart


def main() -> None:
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw(gpu_results()[0], CHART)


if __name__ == "__main__":
    main()
