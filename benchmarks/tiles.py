"""Checks and times the kernels of quantised weights with several block sizes, to choose the ones that ship.

python -m benchmarks.tiles nvfp4 fp8 --rows 1 32 --shapes 22656x4480 4480x15680
python -m benchmarks.tiles nvfp4 --rows 6 192 49152 --shapes 1856x2688 --experts 128
"""

import argparse
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from modeling.ops.experts import grouped, pointer_table
from modeling.ops.experts.permute import sort_slots
from modeling.ops.experts.pointer_table import table_gemm
from modeling.ops.experts.stacks import resolve_separate
from modeling.ops.linear import skinny, split_k
from modeling.ops.linear.entry import project
from modeling.ops.linear.grid import GemmConfig
from modeling.ops.linear.skinny import MAX_SKINNY_ROWS, SkinnyConfig
from modeling.ops.precompiler import precompiling

from .quantised import CONVERTERS

# Each is a BLOCK_N, a BLOCK_K, warps and stages.
CANDIDATES = [(n, K, n // 16, stages) for n, K, stages in itertools.product((64, 128), (128, 256), (3, 5))]
SKINNY_CONFIGS = [SkinnyConfig(*sizes, 1, early) for sizes in ((16, 8), (32, 2), (32, 4)) for early in (False, True)]
UNCACHED_WEIGHTS = 400_000_000  # copies of a projection with this many weights in all overflow the L2 cache
TOLERANCE = 1e-2

Setting = Callable[[], AbstractContextManager]


class Case(NamedTuple):
    """`run` multiplies by `weights` weights in all, and its last product should be `expected`."""

    name: str
    run: Callable[[], Tensor]
    expected: Tensor
    weights: int
    settings: dict[str, Setting]


def _matrix(format: str, N: int, K: int) -> tuple[nn.Module, Tensor]:
    """Returns a random projection, and its weights in float32."""
    module = CONVERTERS[format](nn.Linear(K, N, bias=False, dtype=torch.bfloat16))
    if format == "nf4":
        return module, module(torch.eye(K, dtype=torch.bfloat16)).T.float()
    return module, module.unpacked(torch.float32).weight


@contextmanager
def _with_skinny(config: SkinnyConfig, split_from: float) -> Iterator[None]:
    whole = patch.object(skinny, "skinny_config", return_value=config)
    with whole, patch.multiple(split_k, SKINNY_CONFIG=config, SPLIT_FROM=split_from):
        yield


def projection_case(format: str, N: int, K: int, rows: int) -> Case:
    (module, weights), x = _matrix(format, N, K), torch.randn(rows, K, dtype=torch.bfloat16)
    copies = [copy.deepcopy(module) for _ in range(math.ceil(UNCACHED_WEIGHTS / weights.numel()))]
    block = split_k.tiled_config(rows).BLOCK_M
    settings: dict[str, Setting] = {"shipped": nullcontext}
    if rows <= MAX_SKINNY_ROWS:
        for config in SKINNY_CONFIGS:
            settings[f"{config}, no split-K"] = partial(_with_skinny, config, math.inf)
            settings[f"{config}, split-K if narrow"] = partial(_with_skinny, config, 0)
    else:
        for sizes, warps in itertools.product(CANDIDATES, (split_k.WARPS[block] // 2, split_k.WARPS[block])):
            changes = {"CONFIGS": [GemmConfig(block, *sizes)], "WARPS": {block: warps}}
            settings[f"{GemmConfig(block, *sizes)}, WARPS {warps}"] = partial(patch.multiple, split_k, **changes)

    def run() -> Tensor:
        return [project(x, each) for each in copies][-1]

    name = f"{format} {N}x{K}, {rows} rows"
    return Case(name, run, x.float() @ weights.T, len(copies) * weights.numel(), settings)


def experts_case(format: str, N: int, K: int, rows: int, experts: int) -> Case:
    """Sends each row to a random expert. The experts hold the same values, each in memory of its own."""
    (module, weights), x = _matrix(format, N, K), torch.randn(rows, K, dtype=torch.bfloat16)
    copies, chosen = nn.ModuleList(copy.deepcopy(module) for _ in range(experts)), torch.randint(experts, (rows, 1))
    tokens, _, ends = sort_slots(chosen, experts)
    ((shipped, _),) = grouped.launches(x, rows, experts, N, pointer_table.CONFIGS)
    settings: dict[str, Setting] = {"shipped": nullcontext}
    for tile in (GemmConfig(shipped.BLOCK_M, *sizes) for sizes in CANDIDATES):
        settings[str(tile)] = partial(patch.multiple, pointer_table, CONFIGS={math.inf: tile}, SKINNY_CONFIGS={})
    for config in SKINNY_CONFIGS if rows <= MAX_SKINNY_ROWS * experts else ():
        settings[str(config)] = partial(patch.object, pointer_table, "SKINNY_CONFIGS", {math.inf: config})

    def run() -> Tensor:
        return table_gemm(x, [resolve_separate(copies, "projection", copies)], ends, tokens)

    name = f"{format} {experts} experts of {N}x{K}, {rows} rows"
    return Case(name, run, x[tokens].float() @ weights.T, len(chosen.unique()) * weights.numel(), settings)


def milliseconds(run: Callable[[], Tensor]) -> float:
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(run, rep=5, return_mode="median")


def outcomes(case: Case) -> Iterator[tuple[float, str]]:
    """Yields each setting's weights a second and its name. A setting that fails or is wrong gets 0 and the reason."""
    for name, setting in case.settings.items():
        with setting():
            try:
                error = float((case.run() - case.expected).norm() / case.expected.norm())
                if not error < TOLERANCE:
                    raise ArithmeticError(f"the relative error is {error:.2g}")
                speed = 1e3 * case.weights / milliseconds(case.run)
            except Exception as failure:  # one failure must not cost the other figures
                speed, name = 0.0, f"{name} FAILED: {' '.join(str(failure).split())[:120]}"
        yield speed, name


@torch.no_grad()
def main(formats: list[str], shapes: list[str], rows: list[int], experts: int | None) -> None:
    make = partial(experts_case, experts=experts) if experts else projection_case
    cases = [
        make(format, *map(int, shape.split("x")), count)
        for format, shape, count in itertools.product(formats, shapes, rows)
    ]
    with precompiling():
        for case in cases:
            for setting in case.settings.values():
                with setting():
                    case.run()
    for case in cases:
        print(f"{case.name}: 10^12 weights a second")
        for speed, name in sorted(outcomes(case), reverse=True):
            print(f"  {speed / 1e12:5.2f} {name}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="+", choices=CONVERTERS)
    parser.add_argument("--shapes", nargs="+", default=["22656x4480", "4480x15680"], help="NxK: outputs by inputs")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--experts", type=int, help="time so many stacked experts in place of a projection")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device.")
    with torch.device("cuda"):
        main(**vars(arguments))
