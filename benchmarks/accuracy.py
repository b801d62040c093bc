"""What FP8 activations and narrow caches cost over a long decode: `python -m benchmarks.accuracy`.

A small Nemotron is trained on the bytes of the installed packages' Python source. It then reads files that were held
out, one token a step and 32 at once, so that the steps round their activations. On a CPU the model is smaller, and
only the states are compared.
"""

import argparse
import json
import random
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from transformers import AutoModelForCausalLM

from hub_upload.quantize import quantize
from modeling import HybridCache
from modeling.ops import narrow, narrow_triton

from .trained import trained

SHAPE = {
    "hybrid_override_pattern": "M-MEM*-MEM*-", "hidden_size": 512, "intermediate_size": 2048, "mamba_num_heads": 16,
    "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2,
    "head_dim": 128, "n_routed_experts": 8, "moe_intermediate_size": 512, "moe_shared_expert_intermediate_size": 512,
}  # fmt: skip
SMALL = {  # for a CPU, which never rounds activations
    "hybrid_override_pattern": "M-M-", "hidden_size": 128, "intermediate_size": 256, "mamba_num_heads": 4,
    "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 32,
}  # fmt: skip
ROWS, HELD_OUT, QUARTERS = 2, 32, 4
NEAREST = "float16 states, to nearest"
# Each run's checkpoint and arguments, and the run that it is compared with.
RUNS: dict[str, tuple[str, dict[str, object], str | None]] = {
    "bfloat16": ("source", {}, None),
    "float16 states": ("source", {"state_dtype": "float16"}, "bfloat16"),
    "FP8 keys and values": ("source", {"kv_cache_dtype": "fp8"}, "bfloat16"),
    "FP8 weights": ("fp8", {"fp8_activations": False}, "bfloat16"),
    "FP8 activations": ("fp8", {}, "FP8 weights"),
    NEAREST: ("source", {"state_dtype": "float16"}, "bfloat16"),
}


def texts(length: int, rows: int) -> tuple[Tensor, Tensor]:
    """Returns the beginnings of HELD_OUT files, and up to `rows` rows of the other files' bytes."""
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(paths)
    held_out, rest = list[bytes](), bytearray()
    for path in paths:
        if len(text := path.read_bytes()) > length and len(held_out) < HELD_OUT:
            held_out.append(text[: length + 1])
        elif len(rest) < rows * length:
            rest += text[: 8 * length]  # a few generated files are huge
        elif len(held_out) == HELD_OUT:
            break
    training = torch.frombuffer(rest, dtype=torch.uint8)[: len(rest) // length * length].view(-1, length)
    return torch.tensor(list(map(list, held_out))), training[torch.randperm(len(training))][:rows]


@triton.jit
def _half(index: tl.tensor, table: tl.tensor, length: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) * 0 + 4096  # half of the 13 bits


def round_to_nearest() -> None:
    """Puts a constant in place of the noise. No kernel may have been compiled in this process."""
    narrow._noise, narrow_triton._noise = lambda *_: 0.5, _half


@torch.no_grad()
def losses(name: str, folder: Path, rows: Tensor, device: str) -> Tensor:
    """Returns the loss of each token, when the tokens before it were decoded one by one."""
    if name == NEAREST:
        round_to_nearest()
    checkpoint, arguments, _ = RUNS[name]
    model = AutoModelForCausalLM.from_pretrained(folder / checkpoint, dtype=torch.bfloat16, **arguments).to(device)
    rows, cache = rows.to(device), HybridCache()
    logits = torch.cat([model(ids, past_key_values=cache).logits for ids in rows[:, :-1].split(1, dim=1)], dim=1)
    return F.cross_entropy(logits.float().mT, rows[:, 1:], reduction="none").cpu()


def compared(own: Tensor, base: Tensor) -> dict[str, object]:
    quarters = list(zip(own.chunk(QUARTERS, dim=1), base.chunk(QUARTERS, dim=1)))
    return {
        "loss": float(own.mean()),
        "change": float(own.mean() / base.mean() - 1),
        "change_by_quarter": [float(a.mean() / b.mean() - 1) for a, b in quarters],
        "distance_by_quarter": [float((a - b).abs().mean()) for a, b in quarters],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    on_cpu = args.device == "cpu"
    torch.manual_seed(0)
    (held_out, training), start = texts(args.length, args.steps * ROWS), time.perf_counter()
    model = trained(SMALL if on_cpu else SHAPE, training.split(ROWS), 2e-3, args.device, clip=1.0).bfloat16()
    about = {"weights": model.num_parameters(), "tokens": training.numel(), "seconds": time.perf_counter() - start}
    print(json.dumps(about), flush=True)
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(Path(scratch, "source"))
        if not on_cpu:
            quantize(f"{scratch}/source", Path(scratch, "fp8"), "fp8")
        arguments, found = (Path(scratch), held_out, args.device), dict[str, Tensor]()
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            nearest = pool.submit(losses, NEAREST, *arguments)
            for name, (_, _, other) in RUNS.items():
                if on_cpu and name.startswith("FP8"):
                    continue
                found[name] = (nearest.result() if name == NEAREST else losses(name, *arguments)).double()
                figures = compared(found[name], found[other or name])
                print(json.dumps({"run": name, "beside": other, **figures}), flush=True)


if __name__ == "__main__":
    main()
