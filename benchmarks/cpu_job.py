"""A first answer on a CPU, in a process of its own: `python -m benchmarks.cpu_job PATH THREADS`. It needs Linux."""

import json
import sys
import time
from pathlib import Path

import numba  # noqa: F401
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import modeling  # noqa: F401

PREFILLED = 512


def load(path: Path) -> PreTrainedModel:
    source, options = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, **options)
    model.generation_config.eos_token_id = None
    return model


def prompts(model: PreTrainedModel, rows: int, length: int) -> torch.Tensor:
    return torch.randint(3, model.config.vocab_size, (rows, length))


def _memory(key: str) -> int:
    """The peak that getrusage reports would include the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])


def main(path: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    imports, model = _memory("VmRSS"), load(Path(path))
    start = time.perf_counter()
    model.generate(prompts(model, 1, PREFILLED), max_new_tokens=8)
    print(json.dumps({"seconds": time.perf_counter() - start, "peak_bytes": _memory("VmHWM") - imports}))


if __name__ == "__main__":
    main(*sys.argv[1:])
