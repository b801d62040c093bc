import json
import sys

import pytest

from benchmarks import drafting, report, run, stages
from benchmarks.figures import RESULTS, gpu_results
from benchmarks.tables import GPU_TABLES


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("ours/decode", "WHO/MODEL/WORK"),
        ("we/plamo-2-8b/decode", "'we' is not one of ours"),
        ("ours/plamo:2/decode", "'plamo' is not one of .*plamo-2-8b"),
        ("peer/plamo-2-8b/decode", "'plamo-2-8b' is not one of Jamba"),
        ("ours/plamo-2-8b:2@fp4/decode", "'fp4' is not one of fp8.*lora"),
        ("ours/plamo-2-8b@lora@nf4/train", "one format, and then @lora"),
        ("vllm/Nemotron-H-4B@nf4/decode", "'nf4' is not one of fp8, nvfp4, int4"),
        ("vllm/Nemotron-H-4B:9@int4/agreement", "@fp8 or @nvfp4"),
        ("loaded/Nemotron-H-4B/decode", "needs MODEL@nvfp4"),
        ("agents/Nemotron-3-Nano-30B-A3B/agents", "needs MODEL@lightning"),
        ("ours/plamo-2-8b:2/decode,prefil", "'prefil' is not one of .*prefill"),
    ],
)
def test_a_mistyped_job_after_the_whole_plan_stops_before_any_runs(job, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run", *(text for wave in run.PLAN for text in (*wave, "+")), job])
    monkeypatch.setattr(run, "run_waves", lambda *_: pytest.fail("a wave ran"))
    with pytest.raises(SystemExit, match=f"^{job}: .*{message}"):
        run.main()


MODEL = "Nemotron-H-4B"
STEP = {"step_ms": 4.0, "tokens_a_second": 250.0, "active_bytes": 3e9, "cache_bytes": 1e9}


def row(who, work, card="A", bandwidth=1e12, **figures):
    return {"who": who, "model": MODEL, "work": work, "card": card, "bandwidth": bandwidth, **figures}


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def lines(folder, name):
    text = report.filled(f"<!-- table: {name} --><!-- end -->", folder)
    return [line for line in text.splitlines() if line and not line.startswith(("<!--", "| ---"))]


def test_the_report_takes_the_highest_bandwidth_and_tolerates_gaps(tmp_path):
    write(tmp_path / "a.jsonl", row("ours", "decode", **STEP), row("peer", "decode", bandwidth=2e12, error="no memory"))
    assert lines(tmp_path, "decode") == [
        "On one A:",
        "| Model | Batch 1 | Of the limit |",
        f"| {MODEL} | 250 | 50% |",
    ]
    assert lines(tmp_path, "train") == lines(tmp_path, "agents") == ["Not measured."]


@pytest.mark.parametrize(
    ("name", "rows", "cells"),
    [
        ("decode", [], "250 ÷ 200 = 1.25 | 100%"),
        (
            "first_token",
            [row("ours", "first_token", after_128_ms=9), row("vllm", "first_token", after_128_ms=30)],
            "9.0 ÷ 30.0 = 0.30",
        ),
        ("mixed", [row("ours", "mixed_adapters", one_to_none=0.8, eight_to_one=0.9)], "0.80 | 0.90"),
        (
            "mixed",
            [row("ours", "mixed", tokens_a_second=8123), row("ours", "shared_prefix", on_ms=50, off_ms=400)],
            "8,120 | 8.00",
        ),
    ],
)
def test_the_inference_tables_divide_the_right_way_round(name, rows, cells, tmp_path):
    write(tmp_path / "a.jsonl", row("ours", "decode", **STEP), row("vllm", "decode", tokens_a_second=200), *rows)
    assert lines(tmp_path, name)[-1] == f"| {MODEL} | {cells} |"


def changed(change, who, work, **figures):
    return row(who, work, model=f"{MODEL}@{change}", **figures)


def test_the_quantised_table_divides_the_right_way_round(tmp_path):
    both = [changed("nvfp4", who, "decode", tokens_a_second=speed) for who, speed in (("ours", 500), ("vllm", 400))]
    write(tmp_path / "a.jsonl", row("ours", "decode", **STEP), *both)
    assert lines(tmp_path, "quantised")[-1] == f"| {MODEL}, nvfp4 | 2.00 | 1.25 |"


def test_drafts_on_the_agents_workload_are_divided_by_no_drafts_and_by_vllm(tmp_path):
    speeds = (("agents", "agents", 100), ("agents", "agents_head", 150), ("vllm", "agents", 80))
    write(tmp_path / "a.jsonl", *(changed("lightning", who, work, tokens_a_second=n) for who, work, n in speeds))
    assert lines(tmp_path, "agents")[2:] == [
        "| No drafts | 100 | 1.00 | 80 | 1.25 |",
        "| The model's own head | 150 | 1.50 | - | - |",
    ]


def test_qlora_is_divided_by_lora_and_not_by_full_training(tmp_path):
    speeds = (("lora", 400), ("nf4@lora", 300))
    steps = [changed(change, "ours", "train", tokens_a_second=speed, peak_gib=9) for change, speed in speeds]
    write(tmp_path / "a.jsonl", row("ours", "train", tokens_a_second=100), *steps)
    assert lines(tmp_path, "adapters")[2:] == [
        f"| {MODEL}, lora | 400 | 1.00 | 9.0 |",
        f"| {MODEL}, nf4, lora | 300 | 0.75 | 9.0 |",
    ]


def test_the_rows_of_drafting_and_stages_need_no_others(tmp_path):
    rows = [
        row("drafting", "steps_a_round", value=1.3),
        changed("lightning", "drafting", "speed_with_head", value=1.5),
        row("stages", "stages", share_1=0.97, same_tokens="64 of 64", fallback_reason=None),
        row("stages", "tensor", error="no NCCL"),
    ]
    for each in rows:
        del each["bandwidth"]
    write(tmp_path / "a.jsonl", *({**each, "torch": "2"} for each in rows))
    assert lines(tmp_path, "drafting")[2:] == [f"| {MODEL} | 1.30 | - |", f"| {MODEL}, lightning | - | 1.50 |"]
    assert lines(tmp_path, "stages")[2:] == [f"| {MODEL} | 97% |"]
    assert lines(tmp_path, "setting") == ["On one A:", "Versions: torch 2."]
    assert all(lines(tmp_path, name) == ["Not measured."] for name in {*GPU_TABLES} - {"drafting", "stages", "setting"})


@pytest.mark.once
def test_no_ratio_mixes_two_cards(tmp_path):
    ours, other = row("ours", "decode", **STEP), row("vllm", "decode", card="B", tokens_a_second=200)
    write(tmp_path / "a.jsonl", ours)
    write(tmp_path / "b.jsonl", other)
    assert not any("vLLM" in line for line in lines(tmp_path, "headline"))
    report.draw(gpu_results(tmp_path)[0], tmp_path / "chart.png")
    assert json.dumps({MODEL: [250, 250, 0]}).encode() in (tmp_path / "chart.png").read_bytes()
    write(tmp_path / "b.jsonl", ours, other)
    with pytest.raises(SystemExit, match="A and B"):
        gpu_results(tmp_path)


def test_a_job_that_never_becomes_ready_is_stopped_and_reported(tmp_path):
    rows = list(run.run_waves([[f"ours/{MODEL}/decode"]], tmp_path, patience=0.01))
    assert [(row["work"], row["error"]) for row in rows] == [("job", "exit -9")]


def test_every_published_row_names_its_commit_and_run():
    rows = [json.loads(line) for path in RESULTS.glob("*.jsonl") for line in path.read_text().splitlines()]
    assert rows and all(row["commit"] and row["run"] for row in rows)


def rows_of(command, arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "WORKER", "tests.benchmark_job")
    monkeypatch.setattr(sys, "argv", ["command", "--out", str(tmp_path / "a.jsonl"), "--commit", "abc", *arguments])
    command.main()
    return [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]


def test_a_job_that_hangs_while_it_measures_is_stopped_and_keeps_its_figures(tmp_path, monkeypatch):
    lines = [run.MARK + json.dumps(row) for row in ({"ready": True}, {"work": "decode"})]
    (tmp_path / "hangs.py").write_text(
        f"import signal, sys\nprint({lines[0]!r}, flush=True)\nsys.stdin.read()\n"
        f"print({lines[1]!r}, flush=True)\nsignal.pause()"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(run, "WORKER", "hangs")
    job = run.Job(f"ours/{MODEL}/decode", None, patience=60)
    assert job.warm_up() == []
    rows = job.measure()
    assert next(rows)["work"] == "decode"
    job._patience = 0.01
    assert [row["error"] for row in rows] == ["exit -9"]


@pytest.mark.slow
@pytest.mark.once
def test_drafting_goes_on_after_a_job_that_fails(tmp_path, monkeypatch):
    rows = rows_of(drafting, [f"{MODEL}:x", MODEL, drafting.LIGHTNING], tmp_path, monkeypatch)
    assert [(row["model"], row["work"]) for row in rows if "value" not in row] == [(f"{MODEL}:x", "job")]
    assert {row["work"] for row in rows[1:]} == set(drafting.WORK)
    assert gpu_results(tmp_path)[0].changed == ["Nemotron-3-Nano-30B-A3B@lightning"]
    assert len(lines(tmp_path, "drafting")[1].split(" | ")) == 1 + len(drafting.WORK)


@pytest.mark.slow
@pytest.mark.once
def test_stages_divides_a_model_in_both_ways(tmp_path, monkeypatch):
    rows = rows_of(stages, ["--model", MODEL], tmp_path, monkeypatch)
    assert [(row["work"], row["same_tokens"]) for row in rows[:2]] == [("stages", "4 of 4"), ("tensor", "4 of 4")]
    assert [row["share"] == row["divided"] / row["whole"] for row in rows[2:]] == [True]
    assert {row["commit"] for row in rows} == {"abc"} and len({row["run"] for row in rows}) == 1
