import sys

import pytest

from benchmarks import run


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("ours/decode", "WHO/MODEL/WORK"),
        ("we/plamo-2-8b/decode", "'we' is not one of ours"),
        ("ours/plamo:2/decode", "'plamo' is not one of .*plamo-2-8b"),
        ("ours/plamo-2-8b:2/decode,prefil", "'prefil' is not one of .*prefill"),
    ],
)
def test_a_mistyped_job_after_the_whole_plan_stops_before_any_runs(job, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run", *(text for wave in run.PLAN for text in (*wave, "+")), job])
    monkeypatch.setattr(run, "run_waves", lambda *_: pytest.fail("a wave ran"))
    with pytest.raises(SystemExit, match=f"^{job}: .*{message}"):
        run.main()
