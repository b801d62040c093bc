"""Reads the JSON Lines files in benchmarks/results. Each holds the rows of one card, or of the CPU."""

import json
import re
import subprocess
from collections import defaultdict
from datetime import datetime, timezone
from pathlib import Path

RESULTS = Path(__file__).with_name("results")
SPEED = "tokens_a_second"
Row = dict[str, str | float | bool]
_ORDER = list(json.loads(Path(__file__).with_name("shapes.json").read_text()))


def provenance(commit: str | None) -> Row:
    """Returns the keys by which a row names its commit and its run. A run is named by the time of its start."""
    if commit is None:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        found = subprocess.run(command, cwd=RESULTS.parent, capture_output=True, text=True)
        if found.returncode:
            raise SystemExit("This is no git checkout, so the rows cannot name their commit. Pass --commit.")
        commit = found.stdout.strip()
    return {"commit": commit, "run": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%MZ")}


def ratio(ours: float | None, other: float | None) -> float | None:
    return None if ours is None or not other else ours / other


class Results:
    """One card's figures. A job's latest row counts. Each getter gives None for what was not measured, or failed."""

    def __init__(self, card: str, rows: list[Row]) -> None:
        self.card = card
        self.rows = {(row["who"], row["model"], _work(row)): row for row in rows}
        names = sorted(self.values("model"), key=lambda name: (_ORDER.index(re.split("[:@]", name)[0]), name))
        self.models = [name for name in names if "@" not in name]
        self.changed = [name for name in names if "@" in name]  # quantised, or with an adapter

    def values(self, key: str) -> list[str]:
        return sorted({str(row[key]) for row in self.rows.values() if key in row})

    def get(self, model: str, work: str, key: str = SPEED, who: str = "ours") -> float | None:
        value = self.rows.get((who, model, work), {}).get(key)
        return None if value is None else float(value)

    def peer(self, model: str, work: str, key: str = SPEED) -> float | None:
        return self.get(model, work, key, "peer")

    def vllm(self, model: str, work: str, key: str = SPEED) -> float | None:
        return self.get(model, work, key, "vllm")

    def limit(self, model: str) -> float | None:
        """The steps a second at which the card could read the bytes that a step at batch 1 must read."""
        weights, cache, bandwidth = (self.get(model, "decode", k) for k in ("active_bytes", "cache_bytes", "bandwidth"))
        return None if weights is None or cache is None else ratio(bandwidth, weights + cache)

    def share(self, model: str) -> float | None:
        return ratio(ratio(1e3, self.get(model, "decode", "step_ms")), self.limit(model))


def _work(row: Row) -> str:
    return "first_generate_cold" if row["work"] == "first_generate" and row["cold"] else str(row["work"])


def _rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def gpu_results(folder: Path = RESULTS) -> list[Results]:
    """Cards are kept apart, so that no ratio mixes two. The one with the most figures comes first."""
    by_card: dict[str, list[Row]] = defaultdict(list)
    for path in sorted(folder.glob("*.jsonl")):
        if rows := [row for row in _rows(path) if "machine" not in row]:
            cards = sorted({str(row["card"]) for row in rows if "card" in row})
            if len(cards) != 1:
                raise SystemExit(f"{path} holds figures of {' and '.join(cards) or 'no card'}. Give each card a file.")
            # Other work on the card can only lower a reading, and a low one would flatter the share.
            bandwidth = max(float(row.get("bandwidth", 0)) for row in rows)
            by_card[cards[0]] += ({**row, "bandwidth": bandwidth} if bandwidth else row for row in rows)
    return sorted((Results(card, rows) for card, rows in by_card.items()), key=lambda results: -len(results.rows))


def llama_cpp_results(folder: Path = RESULTS) -> dict[str, Row]:
    """The latest row of benchmarks/llama_cpp.py for each model and format, by MODEL@FORMAT."""
    rows = (row for path in sorted(folder.glob("*.jsonl")) for row in _rows(path) if "decode_ratio" in row)
    return {f"{row['model']}@{row['format']}": row for row in rows}
