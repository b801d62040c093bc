"""Compiles the kernels for a GPU that need not be there: `python -m tests.ops.compile_kernels 80 [--every-variant]`.

Models of published widths train, read a prompt and decode on the meta device, and a launch compiles instead of
running. Prints each kernel's name and bytes of shared memory. TRITON_INTERPRET must be unset.
"""

import argparse
import os

import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from benchmarks.models import config_keys
from modeling.ops import backends, launch
from modeling.runtime import stage as decode

# Latent attention needs the most shared memory, so it comes first.
MODELS = {
    "Kimi-Linear-48B-A3B:4": {},
    "Nemotron-3-Nano-30B-A3B:3": {"hybrid_override_pattern": "M*E"},
    "Jamba-Reasoning-3B:2": {"attn_layer_offset": 1},
    "plamo-2-8b:2": {},
    "Phi-4-mini-flash:8": {},
}
TOKENS = 2048


class Driver:
    """What Triton asks of a driver before it compiles."""

    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def compile_instead_of_running(architecture, every_variant):
    seen = set()

    def launcher(kernel, grid):
        def compile_(*args, **options):
            pass_ = (kernel.__name__, options.get("MODE"))  # the Mamba-1 walk is three passes in one function
            if every_variant or pass_ not in seen:
                compiled = kernel.run(*args, grid=grid, warmup=True, **options)
                if compiled.hash not in seen:
                    print(compiled.name, compiled.metadata.shared, flush=True)
                seen.update((pass_, compiled.hash))

        return compile_

    triton.runtime.driver.set_active(Driver(architecture))
    triton.JITFunction.__getitem__ = launcher
    os.environ["HYBRIDLM_BACKEND"] = "triton"
    backends.interpreting = lambda: True
    launch.can_overlap = lambda device: architecture >= 90
    launch.processors = lambda device: 132


def exercise(name, changes, batch_sizes):
    config = AutoConfig.for_model(**config_keys(name) | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.ones(1, TOKENS, dtype=torch.long)
    model.train()(ids, labels=ids).loss.backward()
    with torch.no_grad():
        model.eval().base_model(ids, use_cache=False)
        for rows in batch_sizes:
            embeddings = torch.empty(rows, 1, config.hidden_size, dtype=model.dtype)
            table, lengths = ids.new_empty(config.num_hidden_layers, 2), ids.new_empty(rows)
            decode._step(model.base_model, embeddings, table, lengths)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int)
    parser.add_argument("--every-variant", action="store_true", help="not only the first size that each kernel meets")
    arguments = parser.parse_args()
    compile_instead_of_running(arguments.architecture, arguments.every_variant)
    with torch.device("meta"):
        for name, changes in MODELS.items():
            exercise(name, changes, (1, 32))
