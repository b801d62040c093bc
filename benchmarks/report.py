"""Rewrites the docs' tables and chart from benchmarks/results: `python -m benchmarks.report`.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, once for each card that has figures for it. The
README's table and chart show the first card alone, so that they come from one run.
"""

import json
import re
from pathlib import Path

from .figures import RESULTS, Results, cpu_results, gpu_results, llama_cpp_results
from .tables import CPU_TABLES, GPU_TABLES, cpu, label

ROOT = Path(__file__).parents[1]
CHART, PAGES = ROOT / "docs" / "decode.png", (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
_COLOURS = {"bandwidth limit": "#e3e6ea", "hybridlm": "#1f63b5", "vLLM": "#4c9a62", "transformers' best": "#d9822b"}


def filled(page: str, folder: Path = RESULTS) -> str:
    cards = gpu_results(folder)

    def fill(match: re.Match[str]) -> str:
        if match[1] == "cpu":
            text = cpu(cpu_results(folder))
        elif match[1] in CPU_TABLES:
            text = CPU_TABLES[match[1]](llama_cpp_results(folder))
        else:
            shown = cards[:1] if match[1] == "headline" else cards
            tables = {results.card: GPU_TABLES[match[1]](results) for results in shown}
            text = "\n\n".join(f"On one {card}:\n\n{table}" for card, table in tables.items() if table)
        return f"<!-- table: {match[1]} -->\n\n{text or 'Not measured.'}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


def bars(r: Results) -> dict[str, list[int]]:
    """For each model, a figure for each colour. 0 was not measured."""
    figures = {label(m): (r.limit(m), r.get(m, "decode"), r.vllm(m, "decode"), r.best_peer(m)) for m in r.models}
    return {name: [round(value or 0) for value in values] for name, values in figures.items() if values[1]}


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    data = bars(results)
    figure = Figure(figsize=(8, 1.3 + 0.55 * len(data)), dpi=120, layout="constrained")
    axes = figure.subplots()
    limits, *engines = [series for series in zip(_COLOURS, zip(*data.values())) if any(series[1])]
    height = 0.72 / len(engines)
    places = [(0.0, 0.8), *(((index + 0.5) * height - 0.36, 0.9 * height) for index in range(len(engines)))]
    for (name, values), (offset, size) in zip((limits, *engines), places):
        drawn = axes.barh([y + offset for y in range(len(data))], values, size, color=_COLOURS[name], label=name)
        inside = {"label_type": "center", "color": "white", "fontweight": "bold"}
        style = {"padding": 3} if name == limits[0] else inside
        axes.bar_label(drawn, [str(value or "") for value in values], fontsize=8, **style)
    axes.set_yticks(range(len(data)), data, fontsize=9)
    axes.invert_yaxis()
    axes.set_xlabel(f"tokens a second: batch 1, bf16, {results.card}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(path, metadata={"Software": None, "Description": json.dumps(data)})  # so a test sees a stale chart


def main() -> None:
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw(gpu_results()[0], CHART)


if __name__ == "__main__":
    main()
