"""Compiles the kernels for a GPU that need not be there: `python -m tests.ops.compile_kernels 80 [--every-variant]`.

Models of published widths train, read prompts and decode on the meta device, and a launch compiles instead of
running. Prints each kernel's name and bytes of shared memory, then "late" and the name of any kernel that a shape
of inference needs in a variant that precompilation did not compile. TRITON_INTERPRET must be unset.
"""

import argparse
import copy
import functools
import random

import torch
import triton
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

import modeling
from benchmarks.models import config_keys
from modeling.core.narrow_caches import NarrowCaches
from modeling.loading.quantised.modules import unstack_experts
from modeling.loading.stacking import stack_quantised
from modeling.ops import backends, launch
from modeling.ops.checksum.kernels import checksums_in_triton
from modeling.ops.linear import rounding, split_k, tiled
from modeling.ops.linear.entry import project
from modeling.ops.linear.formats import BITSANDBYTES, FLOAT8
from modeling.ops.linear.weight import Weight
from modeling.ops.precompiler import PRECOMPILER
from modeling.ops.transfer import Readback
from modeling.runtime.padded_pass import Wanted, padded_pass
from modeling.runtime.precompile import launch_every_kernel
from modeling.runtime.runner import ModelRunner
from modeling.state.flat_batch import ForwardBatch
from modeling.state.pool import StatePool

from .compile_adapters import mix_adapters
from .test_compile import SHARED_MEMORY
from .test_dequantise import BY_NAME
from .test_quantised_kernels import quantised

# Latent attention needs the most shared memory, so it comes first.
MODELS = {
    "Kimi-Linear-48B-A3B:4": {},
    "Nemotron-3-Nano-30B-A3B:3": {"hybrid_override_pattern": "M*E"},
    "Jamba-Reasoning-3B:2": {"attn_layer_offset": 1},
    "plamo-2-8b:2": {},
    "Phi-4-mini-flash:8": {},
    "Nemotron-3-Puzzle-75B-A9B:2": {},
}
TOKENS = 2048
# The constants by which one function is several kernels, or takes tiles of another size.
KINDS = {
    "_scan_walk": ("MODE",),
    "_attend_prompts": ("QUERIES", "KEYS"),
    "_linear_step": ("BLOCK_M",),
    "_grouped_gemm": ("BLOCK_M",),
    "_split_k": ("BLOCK_M",),
    "_skinny_gemm": ("WARPS", "PREFETCH"),
    "_table_gemm": ("BLOCK_M",),
    "_lora_shrink": ("BLOCK_M", "EXPERTS"),
    "_lora_expand": ("BLOCK_M", "EXPERTS", "GATED"),
    "_wide_logits": ("M",),
}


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


class Launcher:
    """Stands in for every launch. `variants` holds Triton's own key for each."""

    def __init__(self, every_variant):
        self.every_variant, self.kinds, self.variants = every_variant, set(), set()

    def compile(self, kernel, device, args, options):
        self(kernel, *args, **options)

    def __call__(self, kernel, *args, **options):
        name = kernel.__name__
        masked_state = name.startswith(("_ssd", "ssd")) and options.get("N") == 96  # Puzzle's is no power of two
        narrow = options.get("NARROW") or any(getattr(x, "dtype", None) == FLOAT8 for x in args)
        kind = (name, masked_state, narrow, *(options[key] for key in KINDS.get(name, ())))

        def skip(key, **_):
            new = (name, key) not in self.variants
            self.variants.add((name, key))
            return not (new and (self.every_variant or kind not in self.kinds))

        triton.knobs.runtime.jit_cache_hook = skip
        known = len(self.variants)
        compiled = kernel.run(*args, grid=(1,), warmup=True, **options)
        if compiled is not None and len(self.variants) > known:
            self.kinds.add(kind)
            print(name, compiled.metadata.shared, flush=True)


def pretend(architecture, launcher):
    triton.runtime.driver.set_active(Driver(architecture))
    triton.JITFunction.__getitem__ = lambda kernel, grid: lambda *args, **options: launcher(kernel, *args, **options)
    backends.has_kernels = lambda device: True
    backends.PREFERENCE["kda"] = ("triton",)
    rounding.has_float8 = lambda device: architecture >= 89
    launch.can_overlap = lambda device: architecture >= 90
    tiled.longest_run = lambda device: 64 if architecture == 90 else 8
    Readback.request = lambda readback, value: None  # the meta device has nothing to read
    launch.processors = lambda device: 132
    launch.shared_memory = lambda device: SHARED_MEMORY[architecture]


def on_meta(name, outputs, K):
    return quantised(nn.Linear(K, outputs, bias=False, dtype=torch.bfloat16), name).to("meta")


def quantised_with_lora(model):
    """The experts share one matrix for each shape, since encoding takes long."""
    unstack_experts(model)
    matrices = functools.cache(on_meta)
    for path, module in list(model.named_modules()):
        if ".experts." in path and type(module) is nn.Linear:
            model.set_submodule(path, copy.copy(matrices("NVFP4", *module.weight.shape)))
    config = LoraConfig(r=16, target_modules=["in_proj", "down_proj"], target_parameters=["experts.down_proj"])
    return inject_adapter_in_model(config, model).eval()


def in_fp8_with_narrow_caches(model):
    unstack_experts(model)
    matrices = functools.cache(on_meta)
    for path, module in list(model.base_model.named_modules()):
        if type(module) is nn.Linear:
            layer = copy.copy(matrices("FP8 in blocks" if "q_proj" in path else "FP8 by channel", *module.weight.shape))
            layer.rounds_inputs = True
            model.base_model.set_submodule(path, layer)
    stack_quantised(model)
    NarrowCaches.of("float16", "fp8").apply(model)
    return model


@torch.no_grad()
def every_format():
    codes, scales = (torch.empty(1, dtype=dtype, device="meta") for dtype in (torch.uint8, torch.float32))
    table = Weight(BITSANDBYTES, codes, (codes, *[scales] * 4), 64, 384, 64)
    for rows in (2, 12):  # by the skinny GEMM, and by tiles
        x = torch.empty(rows, 384, dtype=torch.bfloat16, device="meta")
        for name in BY_NAME:
            project(x, on_meta(name, 64, 384))
        split_k.split_k_gemm(x, [table])


def draft(model):
    """A round on two sequences."""
    runner = ModelRunner(model.model)
    pool, hidden = (
        StatePool(runner.resolved.specs),
        torch.empty(10, model.config.hidden_size, dtype=model.dtype, device="meta"),
    )
    output = runner.execute(ForwardBatch(pool, pool.add(2), [5, 5], 2, verifies=True), hidden)
    runner.commit_drafts(output, hidden.new_ones(2, dtype=torch.long))


def exercise(name, changes, launcher, change=lambda model: model):
    config = AutoConfig.for_model(**config_keys(name) | changes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model = change(model)

    def ids(rows, time):
        return torch.ones(rows, time, dtype=torch.long, device="meta")

    with torch.no_grad():
        outer = PRECOMPILER.set(launcher)
        runner, like = ModelRunner(model.model), torch.empty(1, 1, config.hidden_size, dtype=model.dtype, device="meta")
        launch_every_kernel(model.model, runner.resolved, like, functools.partial(runner.launch, like))
        PRECOMPILER.reset(outer)
        precompiled, rng = set(launcher.variants), random.Random(0)
        for rows, time in [(1, 1), (3, 1), (4, 17), (7, 900), (33, 64), (70, 3), (600, 2)] + [
            (rng.randint(1, 9), rng.randint(2, 300)) for _ in range(3)
        ]:
            mask, cache = torch.ones(rows, time), modeling.HybridCache()
            mask[1:, : time // 3] = 0
            model(ids(rows, time), mask, past_key_values=cache, logits_to_keep=1)
            cache.batch_repeat_interleave(2)
            for more, kept in ((1, 0), (5, 3)):
                model(ids(2 * rows, more), past_key_values=cache, logits_to_keep=kept)
            model(ids(rows, time), use_cache=False)
        for kernel, _ in launcher.variants - precompiled:
            print("late", kernel)
        padded_pass(model.model, like.expand(1, 8, -1), None, None, Wanted(), None)
        draft(model)
        checksums_in_triton([like])
    model.train()(ids(1, TOKENS), labels=ids(1, TOKENS)).loss.backward()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int)
    parser.add_argument("--every-variant", action="store_true", help="not only the first size that each kernel meets")
    arguments = parser.parse_args()
    launcher = Launcher(arguments.every_variant)
    pretend(arguments.architecture, launcher)
    for name, changes in MODELS.items():
        exercise(name, changes, launcher)
    small = {"hybrid_override_pattern": "ME", "n_routed_experts": 8, "moe_intermediate_size": 80}
    exercise("Nemotron-3-Nano-30B-A3B:2", small, launcher, quantised_with_lora)
    mix_adapters(launcher)
    if arguments.architecture >= 89:
        small |= {"hybrid_override_pattern": "M*E", "hidden_size": 256}
        exercise("Nemotron-3-Nano-30B-A3B:3", small, launcher, in_fp8_with_narrow_caches)
    if arguments.architecture < 90 or arguments.every_variant:  # the oldest GPU is the one that refuses things
        launcher.every_variant = True
        every_format()
