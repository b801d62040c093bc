"""`benchmarks.job` on the CPU, with tiny shapes and short calls."""

import sys

import torch

from benchmarks import batching, drafting, job, models, stages, work, workload

from .tiny import TINY

SIZES = {"vocab_size": 2048, "hidden_size": 256}
EXPERTS = {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": None}

if __name__ == "__main__":
    models.SHAPES["Nemotron-H-4B"] = {**TINY["nemotron_h"], **SIZES}
    models.SHAPES["Nemotron-3-Nano-30B-A3B"] = {**TINY["nemotron_h-moe"], **SIZES, **EXPERTS}
    drafting.FEW, drafting.MANY, drafting.LONG = 3, 12, 16
    stages.ROWS, stages.COMPARED_TOKENS, work.FEW_TOKENS, work.MANY_TOKENS = (1, 2), 4, 2, 6
    workload.WORKLOADS["mixed"] = [(9, 3), (5, 4)], 1
    batching.random_prompt = lambda length: list(range(length))
    torch.cuda.synchronize, torch.cuda.get_device_name = lambda: None, lambda: "CPU"
    job.main(sys.argv[1], sys.argv[2], sys.argv[3].split(","), "cpu")
