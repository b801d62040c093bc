"""`hybridlm doctor` and `hybridlm verify` on a GPU."""

import re

import pytest
import torch

from modeling.ops.backends import PACKAGES, fallback_reason

from ..hub.conftest import TOKENIZER_WRITERS, exports, sources  # noqa: F401
from ..hub.helpers import command

pytestmark = pytest.mark.gpu


def test_doctor_names_the_card_and_its_kernels(monkeypatch, capsys):
    monkeypatch.delenv("HYBRIDLM_BACKEND", raising=False)
    command("doctor")
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)
    assert rows["device"] == torch.cuda.get_device_name()
    assert {rows[operation] for operation in ("conv", "scan", "ssd", "norm", "experts", "loss", "step")} == {"triton"}
    assert rows["kda"].endswith(PACKAGES["kda"].install if fallback_reason(PACKAGES["kda"]) else "package")


@pytest.mark.parametrize(("name", "device"), [*((name, "cuda") for name in TOKENIZER_WRITERS), ("jamba", "auto")])
def test_verify(exports, name, device, capsys):  # noqa: F811
    command("verify", exports[name], "--device", device)
    out = capsys.readouterr().out
    assert out.endswith("\nok\n") and float(re.search(r"logits differ by (.+)", out)[1]) < 1e-2
