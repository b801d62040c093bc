"""What it costs to batch in a tensor-parallel group of one over NCCL: `python -m benchmarks.group_batching`.

A process of its own runs the mixed workload on the whole model, and then on the same weights in the group. It ends as
a script does, with graphs that hold collectives still alive, and the time that it takes to exit is a figure too.
"""

import json
import subprocess
import sys
import time

import torch
import torch.distributed as dist
import transformers

from modeling.runtime.resolved import resolve_model

from .batching import mixed_requests, running, seconds_for
from .job import COMPILED_PACKAGES, MARK, say
from .models import build
from .run import parser_for, record
from .serving import TINY_SHRINKS, tiny_model
from .stages import in_a_group_of_one

_EXIT_SECONDS = 60
_ROUNDS = 2


def measure(name: str, tiny: bool, destroys: bool) -> transformers.PreTrainedModel:
    sys.modules.update(dict.fromkeys(COMPILED_PACKAGES))  # type: ignore[arg-type]
    model, shrink = (tiny_model(), TINY_SHRINKS) if tiny else (build(name, "cuda"), 1)

    def speed() -> float:
        speeds = []
        with running(model) as manager:
            for _ in range(_ROUNDS):
                some = mixed_requests(256 // shrink)
                requests = [([t % model.config.vocab_size for t in ids[::shrink]], n // shrink + 1) for ids, n in some]
                speeds.append(sum(length for _, length in requests) / seconds_for(manager, requests))
        return max(speeds)

    whole = speed()
    in_a_group_of_one(model)
    divided, resolved = speed(), resolve_model(model.base_model)
    say(
        whole_tokens_a_second=whole, divided_tokens_a_second=divided, share=divided / whole,
        graphs=len(resolved.graphs.kept), fallback_reason=resolved.fallback_reason,
        card="CPU" if tiny else torch.cuda.get_device_name(), torch=torch.__version__,
        transformers=transformers.__version__,
    )  # fmt: skip
    if destroys:
        dist.destroy_process_group()
    return model


def main() -> None:
    parser = parser_for(__doc__, patience=_EXIT_SECONDS)
    parser.add_argument("--model", default="Nemotron-H-4B", help="a key of shapes.json; NAME:12 keeps 12 layers")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, with shorter requests")
    parser.add_argument("--no-destroy", action="store_true", help="exit without calling destroy_process_group()")
    args = parser.parse_args()
    call = f"from {__spec__.name} import measure; model = measure({args.model!r}, {args.tiny}, {not args.no_destroy})"
    with subprocess.Popen([sys.executable, "-c", call], stdout=subprocess.PIPE, text=True) as child:
        try:
            line = next((line for line in child.stdout if line.startswith(MARK)), None)
            row = {"error": "it printed no figures"} if line is None else json.loads(line.removeprefix(MARK))
            start = time.perf_counter()
            row.update(exit_code=child.wait(args.patience), exit_seconds=time.perf_counter() - start)
        except subprocess.TimeoutExpired:
            row.update(exit_code=f"none within {args.patience:.0f} s")
        finally:
            child.kill()
    record(iter([{"who": "stages", "model": args.model, "work": "batching", **row}]), args)


if __name__ == "__main__":
    main()
