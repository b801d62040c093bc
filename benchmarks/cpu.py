"""One mixer of each kind on the CPU, at a published width in float32: `python -m benchmarks.cpu`.

Each case runs in its own process on one thread. Times are the process's CPU time, the least of a few runs;
ten times the tokens are read once.
"""

import argparse
import json
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from modeling.layers.layer import Mixer
from modeling.ops.segments import Segments
from modeling.state.padded_batch import PaddedBatch

from .figures import RESULTS, Row, provenance
from .models import config_keys

MIXERS = {
    "Mamba-1": "Jamba-Reasoning-3B",
    "Mamba-2": "Nemotron-H-4B",
    "KDA": "Kimi-Linear-48B-A3B",
    "PLaMo 2 Mamba": "plamo-2-8b",
}


def first_mixer(name: str) -> tuple[nn.Module, int]:
    """The first layer's mixer with its starting weights, and the model's width."""
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(**config_keys(name)), dtype=torch.float32)
    mixer = next(module for module in model.modules() if isinstance(module, Mixer))
    return mixer.to_empty(device="cpu").apply(model._init_weights), model.config.hidden_size


def seconds(function: Callable[[Tensor], Tensor], module: nn.Module, shape: tuple[int, ...], backward: bool) -> float:
    x = torch.randn(shape, requires_grad=backward)
    start = time.process_time()
    with torch.set_grad_enabled(backward):
        y = function(x)
        if backward:
            y.backward(y.detach())
    taken = time.process_time() - start
    module.zero_grad()
    return taken


def measure(kind: str, tokens: int, backward: bool, repeats: int, with_projections: bool) -> dict[str, float]:
    """The projections are timed alone, on inputs of the same shapes, in turns with the whole mixer."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mixer, width = first_mixer(MIXERS[kind])
    linears = [module for module in mixer.modules() if isinstance(module, nn.Linear) and with_projections]

    def mix(x: Tensor) -> Tensor:
        return mixer(x, PaddedBatch(Segments(*x.shape[:2]), x.dtype, x.device))

    seconds(mix, mixer, (1, 64, width), backward)
    whole, projections = [], []
    for _ in range(repeats):
        whole.append(seconds(mix, mixer, (1, tokens, width), backward))
        projections.append(sum(seconds(m, m, (1, tokens, m.in_features), backward) for m in linears))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": min(whole), "projections": min(projections), "peak_gib": peak / 2**30}


def in_own_process(*arguments: str | int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.cpu", "--case", json.dumps(arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def row(kind: str, tokens: int, repeats: int) -> Row:
    forward, both = (in_own_process(kind, tokens, backward, repeats, True) for backward in (False, True))
    longer = in_own_process(kind, 10 * tokens, False, 1, False)
    figures = {
        "forward_seconds": forward["seconds"],
        "forward_projection_share": forward["projections"] / forward["seconds"],
        "forward_peak_gib": forward["peak_gib"],
        "forward_backward_seconds": both["seconds"],
        "forward_backward_projection_share": both["projections"] / both["seconds"],
        "forward_backward_peak_gib": both["peak_gib"],
        "tenfold_forward_ratio": longer["seconds"] / forward["seconds"],
    }
    setting = {"tokens": tokens, "machine": platform.machine(), "torch": torch.__version__}
    return {"mixer": kind, "model": MIXERS[kind], **setting, **{key: round(v, 3) for key, v in figures.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixers", nargs="+", choices=list(MIXERS), default=list(MIXERS))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--output", type=Path, default=RESULTS / "cpu.jsonl")
    parser.add_argument("--commit", help="the commit that the rows name; by default git is asked")
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        print(json.dumps(measure(*arguments.case)))
        return
    lines, names = [], provenance(arguments.commit)
    for kind in arguments.mixers:
        lines.append(json.dumps(row(kind, arguments.tokens, arguments.repeats) | names))
        print(lines[-1], flush=True)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
