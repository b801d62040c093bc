"""What dividing a model costs on one card: `python -m benchmarks.stages [--model NAME] [STEP ...]`.

Each step has a process of its own, which runs the whole model and then the same weights divided. It has to exit by
itself, although its graphs hold collectives.
"""

import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from accelerate import dispatch_model
from transformers import PreTrainedModel

from modeling.parallel.modes import join
from modeling.parallel.peers import Peers
from modeling.parallel.tensor import divide, plan_division
from modeling.runtime.resolved import resolve_model

from .batching import throughput
from .models import SHAPES, build
from .run import parser_for, record, run_waves
from .work import decode, random_ids
from .workload import PROMPT

__all__ = ["WORK", "build"]  # what a job asks of this module
ROWS, COMPARED_TOKENS = (1, 32), 64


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


def compare(step: Callable[[PreTrainedModel], None], model: PreTrainedModel, warming: bool) -> dict[str, object]:
    """`step` divides the model for good, so it is the last work of its job."""
    ids = random_ids(model, 1, PROMPT)

    def warm_up() -> None:
        for rows in ROWS:
            decode(model, True, rows)

    def run() -> tuple[list[int], list[float]]:
        tokens = model.generate(ids, max_new_tokens=COMPARED_TOKENS, do_sample=False)[0, PROMPT:].tolist()
        return tokens, [decode(model, False, rows)["step_ms"] for rows in ROWS]

    if warming:
        warm_up()
        return {}
    expected, whole = run()
    step(model)
    warm_up()
    tokens, divided = run()
    resolved = resolve_model(model.base_model)
    same = next((place for place, (a, b) in enumerate(zip(tokens, expected)) if a != b), len(tokens))
    figures = {"same_tokens": f"{same} of {len(tokens)}", "graphs": len(resolved.graphs.kept)}
    figures["fallback_reason"] = resolved.fallback_reason
    for rows, before, after in zip(ROWS, whole, divided):
        figures |= {f"whole_{rows}_ms": before, f"divided_{rows}_ms": after, f"share_{rows}": before / after}
    return figures


def batching(model: PreTrainedModel, warming: bool) -> dict[str, object]:
    """The mixed workload, and then the same in a group of one."""
    whole = throughput("mixed", model, warming)["tokens_a_second"]
    if warming:
        return {}
    in_a_group_of_one(model)
    throughput("mixed", model, True)
    divided, resolved = throughput("mixed", model, False)["tokens_a_second"], resolve_model(model.base_model)
    figures = {"graphs": len(resolved.graphs.kept), "fallback_reason": resolved.fallback_reason}
    return {"whole": whole, "divided": divided, "share": divided / whole, **figures}


WORK = {"stages": partial(compare, in_two_stages), "tensor": partial(compare, in_a_group_of_one), "batching": batching}


def main() -> None:
    parser = parser_for(__doc__, patience=270)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"{' or '.join(WORK)}; by default all")
    parser.add_argument("--model", default="Nemotron-Nano-9B-v2", help="a key of shapes.json; NAME:12 keeps 12 layers")
    args = parser.parse_args()
    if set(args.steps) - set(WORK):
        parser.error(f"a step is {' or '.join(WORK)}")
    if args.model.partition("@")[0].partition(":")[0] not in SHAPES:
        parser.error(f"{args.model!r} is not one of {', '.join(SHAPES)}")
    waves = [[f"stages/{args.model}/{step}"] for step in args.steps or WORK]  # the later find the kernels compiled
    record(run_waves(waves, None, args.patience), args)


if __name__ == "__main__":
    main()
