"""Times LoRA on one sample of a model's whole context: `python -m benchmarks.long_samples MODEL`.

It runs forward and backward with offloaded checkpoints, and prints a line of JSON. The first step also pins the host's
memory, so the second is the one that counts. Nemotron-Nano-9B-v2 needs 70 GiB of host memory.
"""

import argparse
import json
import resource

import torch
from transformers import PreTrainedModel

from .models import SHAPES, build, config_keys
from .work import GIB, random_ids, seconds


def measure(model: PreTrainedModel, tokens: int, offload: bool) -> dict[str, float]:
    """The device's peaks include the weights. `reserved_gib` also counts what torch's allocator holds idle."""
    ids, losses = random_ids(model, 1, tokens), []
    model.train().gradient_checkpointing_enable(offload=offload)

    def step() -> None:
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        losses.append(loss.detach())

    first = seconds(step)
    torch.cuda.reset_peak_memory_stats()
    speed = tokens / seconds(step)
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    assert all(tensor.isfinite().all() for tensor in (*losses, *gradients)), "a loss or a gradient is not finite"
    assert torch.allclose(*losses, rtol=1e-3), "the two steps have different losses"
    return {
        "tokens_a_second": speed,
        "first_seconds": first,
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        "host_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB,
    }


def main(device: str = "cuda") -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="such as Nemotron-Nano-9B-v2 or Jamba-Reasoning-3B")
    parser.add_argument("--tokens", type=int, help="default: the model's max_position_embeddings")
    parser.add_argument("--no-offload", dest="offload", action="store_false", help="keep the checkpoints on the GPU")
    args = parser.parse_args()
    if args.model.partition("@")[0].partition(":")[0] not in SHAPES:
        parser.error(f"{args.model!r} is not one of {', '.join(SHAPES)}")
    if not (tokens := args.tokens or config_keys(args.model).get("max_position_embeddings")):
        parser.error(f"{args.model} states no context length, so it needs --tokens")
    about = {"model": f"{args.model}@lora", "work": "train_long", "tokens": tokens, "offload": args.offload}
    figures = measure(build(about["model"], device), tokens, args.offload)
    print(json.dumps({**about, **figures, "card": torch.cuda.get_device_name(), "torch": torch.__version__}))


if __name__ == "__main__":
    main()
