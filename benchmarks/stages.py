"""What dividing a model costs on one card: `python -m benchmarks.stages [--model NAME] [stages] [tensor]`.

Each step has a process of its own, which decodes with the whole model and then with the same weights divided.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from accelerate import dispatch_model
from transformers import PreTrainedModel

from modeling.parallel.modes import join
from modeling.parallel.peers import Peers
from modeling.parallel.tensor import divide, plan_division
from modeling.runtime.runner import stage_of

from .models import build
from .work import decode, random_ids
from .workload import PROMPT

ROWS, COMPARED_TOKENS, PATIENCE = (1, 32), 64, 270


def in_two_stages(model: PreTrainedModel) -> None:
    """To accelerate, two spellings of one device are two devices, so it hooks the model as for two cards."""
    first, second = (0, "cuda:0") if model.device.type == "cuda" else ("cpu", torch.device("cpu"))
    inner = model.base_model
    places = dict.fromkeys((*inner.blocks, *inner.final_modules(), model.get_output_embeddings()), second)
    places.update(dict.fromkeys((inner.get_input_embeddings(), *inner.blocks[: len(inner.blocks) // 2]), first))
    device_map = {path: places[module] for path, module in model.named_modules() if module in places}
    dispatch_model(model, device_map, main_device=first, skip_keys=["cache", "past_key_values"])


def in_a_group_of_one(model: PreTrainedModel) -> None:
    """transformers applies no plan for tp_size=1, so this takes the steps that loading takes for a larger size."""
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    backend = "nccl" if model.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    divide(plan_division(model, 1), dist.group.WORLD)
    join(model, Peers([dist.group.WORLD], None, capturable=True))


STEPS: dict[str, Callable[[PreTrainedModel], None]] = {"stages": in_two_stages, "tensor": in_a_group_of_one}


def measure(name: str, step: str) -> None:
    """Prints a line of JSON for each batch size."""
    model = build(name, "cuda")
    ids = random_ids(model, 1, PROMPT)

    def run() -> tuple[list[int], dict[int, float]]:
        tokens = model.generate(ids, max_new_tokens=COMPARED_TOKENS, do_sample=False)[0, PROMPT:].tolist()
        for rows in ROWS:
            decode(model, True, rows)
        return tokens, {rows: decode(model, False, rows)["step_ms"] for rows in ROWS}

    expected, whole = run()
    STEPS[step](model)
    tokens, divided = run()
    stage = stage_of(model.base_model)
    same = next((place for place, (a, b) in enumerate(zip(tokens, expected)) if a != b), len(tokens))
    facts = {"same_tokens": f"{same} of {len(tokens)}", "graphs": len(stage.graphs.kept), "obstacle": stage.obstacle}
    for rows in ROWS:
        times = {"whole_ms": whole[rows], "divided_ms": divided[rows], "share": whole[rows] / divided[rows]}
        print(
            json.dumps(
                {"step": step, "model": name, "card": torch.cuda.get_device_name(), "rows": rows, **times, **facts}
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"{' or '.join(STEPS)}; by default both")
    parser.add_argument("--model", default="Nemotron-Nano-9B-v2", help="a key of shapes.json; NAME:12 keeps 12 layers")
    parser.add_argument("--here", action="store_true", help="run one step in this process")
    options = parser.parse_args()
    if set(options.steps) - set(STEPS) or (options.here and len(options.steps) != 1):
        parser.error(f"a step is {' or '.join(STEPS)}, and --here takes exactly one")
    if options.here:
        measure(options.model, *options.steps)
        sys.stdout.flush()
        os._exit(0)  # NCCL's shutdown waits for the graphs that hold its collectives
    failed = []
    for step in options.steps or STEPS:
        command = [sys.executable, "-m", "benchmarks.stages", "--here", "--model", options.model, step]
        try:
            subprocess.run(command, check=True, timeout=PATIENCE)
        except subprocess.SubprocessError as error:
            failed.append(f"{step}: {error}")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
