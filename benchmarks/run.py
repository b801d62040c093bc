"""Measures our models beside vLLM and transformers on one GPU.

    python -m benchmarks.run                                  # everything; see PLAN
    python -m benchmarks.run ours/Jamba-Reasoning-3B/decode,mixed vllm/Jamba-Reasoning-3B/decode,mixed

A job is WHO/MODEL/WORK,WORK. `ours` and `export` run with the compiled packages hidden, `installed` may choose them,
and `packages` puts them first. `vllm` is vLLM's offline engine, and `peer` is transformers' own class. `loaded`
reads a random NVFP4 checkpoint, and `agents` runs the workload of agents.py. Jobs warm up side by side, in waves that
fit the card, and are then timed one at a time. A lone `+` starts a new wave.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

from hub_upload.quantize import FORMATS

from . import agents, loaded, vllm_peer
from .figures import Row, provenance
from .job import MARK
from .models import NATIVE, SHAPES
from .quantised import CONVERTERS
from .work import WORK
from .workload import WORKLOADS

WORKER = "benchmarks.job"
_SETTING = ("card", "torch", "transformers", "vllm", "bandwidth", "cold", "commit", "run")
_UNSHOWN = ("who", "model", "work", "active_bytes", "cache_bytes", *_SETTING)
_JAMBA, _PHI, _NEMOTRON = "Jamba-Reasoning-3B", "Phi-4-mini-flash", "Nemotron-H-4B"
_NANO, _KIMI = "Nemotron-3-Nano-30B-A3B", "Kimi-Linear-48B-A3B"
_CUT_NANO, _CUT_KIMI = f"{_NANO}:12", f"{_KIMI}:8"
_NANO_9B, _PLAMO = "Nemotron-Nano-9B-v2", "plamo-2-1b"
_DENSE = (_PLAMO, _JAMBA, _NEMOTRON, _NANO_9B, _PHI)
_SUPER = "Nemotron-3-Super-120B-A12B"
_LOADED = (f"{_NEMOTRON}@fp8", f"{_NANO}@fp8", _CUT_KIMI)  # the models of the workloads beside vLLM
_DECODE = "decode,decode_batch_32"
_BESIDE_VLLM = f"{_DECODE},first_token,mixed"
_INFERENCE = (
    f"first_generate,{_BESIDE_VLLM},decode_sampled,mixed_settings,decode_returning_cache,decode_4_beams,later_turn"
)
_READ = "prefill,prefill_packed,prefill_padded"


def _beside_vllm(name: str) -> list[str]:
    return [f"ours/{name}/{_INFERENCE},shared_prefix", f"vllm/{name}/{_BESIDE_VLLM}"]


def _training(name: str, *others: str) -> list[str]:
    return [f"ours/{name}/train,train_packed,train_padded,{_READ}", *(f"{who}/{name}/train,prefill" for who in others)]


PLAN = [  # the waves fit an H200
    [f"ours/{name}/first_generate" for name in (*_DENSE, _NANO)],
    [f"ours/{_KIMI}/first_generate"],
    [*_beside_vllm(_PLAMO), *_beside_vllm(_JAMBA), *_beside_vllm(_NEMOTRON)],
    [*_beside_vllm(_NANO_9B), f"ours/{_PHI}/{_INFERENCE}"],
    *([job] for name in (_NANO, _KIMI) for job in _beside_vllm(name)),
    [f"ours/{name}/new_shapes" for name in (_PLAMO, _JAMBA, _PHI, _CUT_NANO, _CUT_KIMI)],
    [*(f"ours/{name}/decode_after_32k" for name in _DENSE), f"ours/{_JAMBA}/latency,soak,decode_observed"],
    [f"ours/{_NANO}/{_READ}", "ours/Nemotron-H-8B/prefill_256k"],
    [f"ours/{_KIMI}/{_READ}", f"ours/{_PHI}/prefill_32k,prefill_32k_every_position"],
    *(_training(name, "peer", "packages") for name in (_JAMBA, _NEMOTRON, _CUT_NANO)),
    [*_training(_PHI, "packages"), *_training("plamo-2-8b", "packages")],
    _training(_CUT_KIMI, "peer"),
    [f"packages/{_CUT_KIMI}/train,prefill"],
    [f"{who}/{name}/train_lora" for name in (_JAMBA, _NEMOTRON) for who in ("ours", "peer")],
    [f"ours/{_CUT_NANO}{format}@lora/train" for format in ("", "@nvfp4", "@nf4")],
    [f"ours/{_NANO}@nvfp4/train_qlora"],
    *([f"ours/{name}@lora/train_long"] for name in (_NANO_9B, _JAMBA)),
    [f"ours/{_NANO_9B}@lora/train_long_trl"],
    [f"agents/{_NANO}@lightning/{','.join(agents.WORK)}"],
    [f"vllm/{_NANO}@lightning/{work}" for work in ("agents", "agents_dspark_narrow")],
    [f"ours/{_NANO_9B}{format}/{_DECODE},prefill" for format in ("", "@fp8", "@nvfp4")],
    [f"ours/{_NANO_9B}{format}/{_DECODE},prefill" for format in ("@int4", "@nf4")],
    [f"vllm/{_NANO_9B}@{format}/{_DECODE}" for format in ("fp8", "nvfp4", "int4")],
    [f"ours/{name}{adapter}/{_DECODE}" for name in (_JAMBA, _NEMOTRON) for adapter in ("", "@lora")],
    [f"ours/{_NANO}@nvfp4/{_DECODE},first_token,mixed,prefill,documents"],
    *([f"{who}/{name}/decode,first_token,{','.join(WORKLOADS)}"] for name in _LOADED for who in ("ours", "vllm")),
    [f"ours/{_NEMOTRON}@fp8/long_arrival,reasoning,reasoning_narrow", f"vllm/{_NEMOTRON}@fp8/reasoning_narrow"],
    [f"ours/{name}/mixed_adapters" for name in (_JAMBA, _NEMOTRON)],
    [f"ours/{name}/documents" for name in (_PLAMO, _JAMBA, _PHI)],
    [f"vllm/{_NANO}@nvfp4/{_DECODE},mixed", f"vllm/{_NANO}:6@nvfp4/agreement", f"vllm/{_NEMOTRON}:9@fp8/agreement"],
    [f"loaded/{_SUPER}@nvfp4/decode"],
]


def check_job(text: str) -> None:
    """A mistyped job would otherwise fail only after the waves before it, and after its model was built."""
    if text.count("/") != 2:
        raise SystemExit(f"{text}: a job is WHO/MODEL/WORK,WORK.")
    who, model, works = text.split("/")
    model, *changes = model.split("@")
    with_class = [name for name, keys in SHAPES.items() if keys["model_type"] in NATIVE]
    only = {"loaded": "nvfp4", "agents": "lightning"}.get(who)
    formats = [only] if only else {"ours": [*CONVERTERS, "lora"], "vllm": vllm_peer.FORMATS}.get(who)
    suites = {"vllm": vllm_peer.WORK, "loaded": loaded.WORK, "agents": agents.WORK}
    for names, known in (
        ([who], ["ours", "export", "installed", "packages", "peer", *suites]),
        ([model.partition(":")[0]], [*{"vllm": vllm_peer.CACHE_GIB, "peer": with_class}.get(who, SHAPES)]),
        (changes, formats or ["the published weights"]),
        (works.split(","), suites.get(who, ["first_generate", *WORK])),
    ):
        if unknown := [name for name in names if name not in known]:
            raise SystemExit(f"{text}: {unknown[0]!r} is not one of {', '.join(known)}.")
    if len(changes) > 1 and (len(changes) > 2 or changes[0] == "lora" or changes[1] != "lora"):
        raise SystemExit(f"{text}: a model takes one format, and then @lora.")
    if only and not changes:
        raise SystemExit(f"{text}: `{who}` needs MODEL@{only}.")
    if "agreement" in works.split(",") and not FORMATS.keys() & changes:
        raise SystemExit(f"{text}: `agreement` needs a format of `hybridlm quantize`: @{' or @'.join(FORMATS)}.")


class Job:
    """Each job has a process of its own, since a fault on the GPU ends all work in one.

    caches: holds the Triton caches. With None the job shares Triton's usual one.
    patience: the seconds that it may take over its warm-up, or over one figure, before it is stopped.
    """

    def __init__(self, text: str, caches: Path | None, patience: float) -> None:
        self.who, self.model, works = text.split("/")
        # Ours gets a Triton cache for each model and kind of work, so that a first call finds nothing of another's.
        folder = f"ours-{self.model}-{works.startswith('train')}" if self.who == "ours" else self.who
        self._cache, self._patience, self.cold = caches and caches / folder, patience, True
        env = {**os.environ, "TRITON_CACHE_AUTOTUNING": "1"}
        if self._cache is not None:
            env.update(TRITON_CACHE_DIR=str(self._cache))
        if self.who == "packages":
            env.update(HYBRIDLM_BACKEND="package")
        command = [sys.executable, "-m", WORKER, self.who, self.model, works]
        self.process = subprocess.Popen(
            command, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )

    def send(self, number: signal.Signals) -> None:
        """To its children too, since vLLM's engine is a process of its own."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self) -> None:
        self.send(signal.SIGKILL)

    def rows(self) -> Iterator[Row]:
        """Until the job is ready or has ended."""
        rows = self._read_rows()
        while True:
            timer = threading.Timer(self._patience, self.stop)
            timer.start()
            try:
                row = next(rows, None)
            finally:
                timer.cancel()
            if row is None:
                return
            yield row

    def _read_rows(self) -> Iterator[Row]:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.startswith(MARK):
                row = json.loads(line.removeprefix(MARK))
                if row.get("ready"):
                    return
                yield {"who": self.who, "model": self.model, **row, "cold": self.cold}
            else:
                print(f"{self.who} {self.model}: {line}", end="", file=sys.stderr)
        if self.process.wait():
            yield {"who": self.who, "model": self.model, "work": "job", "error": f"exit {self.process.returncode}"}

    def warm_up(self) -> list[Row]:
        assert self.process.stdin is not None
        self.cold = self._cache is not None and not self._cache.exists()
        if self.process.poll() is None:
            print(file=self.process.stdin, flush=True)
        return list(self.rows())

    def measure(self) -> Iterator[Row]:
        assert self.process.stdin is not None
        if self.process.poll() is None:
            self.process.stdin.close()
            yield from self.rows()


def run_waves(waves: list[list[str]], caches: Path | None, patience: float) -> Iterator[Row]:
    """A wave's processes start, and import their libraries, while the wave before warms up."""
    started = [[Job(text, caches, patience) for text in waves[0]]]
    try:
        for following in (*waves[1:], []):
            jobs = started[-1]
            started.append([Job(text, caches, patience) for text in following])
            with ThreadPoolExecutor(len(jobs)) as pool:
                yield from chain.from_iterable(pool.map(Job.warm_up, jobs))
            for job in chain(jobs, started[-1]):  # so that no other takes the host's time
                job.send(signal.SIGSTOP)
            for job in jobs:
                job.send(signal.SIGCONT)
                yield from job.measure()
            for job in started[-1]:
                job.send(signal.SIGCONT)
    finally:
        for job in chain(*started):
            job.stop()


def describe(row: Row) -> str:
    figures = {key: value for key, value in row.items() if key not in _UNSHOWN}
    if "cache_bytes" in row:
        figures["share"] = (row["active_bytes"] + row["cache_bytes"]) / (row["step_ms"] / 1e3) / row["bandwidth"]
    shown = (f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures.items())
    return f"{row['who']} {row['model']} {row['work']}: {', '.join(shown)}"


def parser_for(description: str | None, patience: float) -> argparse.ArgumentParser:
    """With the options of every command that runs jobs."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the figures to")
    parser.add_argument("--commit", help="the commit that the rows name; by default git is asked")
    parser.add_argument(
        "--patience", type=float, default=patience, help="the seconds that a job may take to warm up, or for one figure"
    )
    return parser


def record(rows: Iterator[Row], args: argparse.Namespace) -> None:
    """Prints and saves each row as it comes, so that a run that is cut short keeps its figures."""
    names = provenance(args.commit) if args.out else {}
    for row in rows:
        print(describe(row), flush=True)
        if args.out:
            with args.out.open("a") as file:
                file.write(json.dumps(row | names) + "\n")


def main() -> None:
    parser = parser_for(__doc__, patience=900)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--caches", type=Path, help="keeps the Triton caches here; by default they start empty")
    args = parser.parse_args()
    waves = [wave.split() for wave in " ".join(args.jobs).split("+")] if args.jobs else PLAN
    for text in chain(*waves):
        check_job(text)
    with tempfile.TemporaryDirectory() as scratch:
        record(run_waves(waves, args.caches or Path(scratch), args.patience), args)


if __name__ == "__main__":
    main()
