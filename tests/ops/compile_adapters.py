"""The part of compile_kernels.py in which each token names its adapter."""

import functools

import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.models import config_keys
from modeling.ops.precompiler import PRECOMPILER
from modeling.runtime.batching.adapters import Mixture
from modeling.runtime.ends import Ends
from modeling.runtime.precompile import launch_every_kernel
from modeling.runtime.runner import ModelRunner
from modeling.state.flat_batch import ForwardBatch
from modeling.state.pool import StatePool

_STACKS = ["experts.up_proj", "experts.down_proj"]
# The first has a gate and projections that share a launch. The second has experts, and a rank of several blocks.
MODELS = {
    "Jamba-Reasoning-3B:2": ({"attn_layer_offset": 1}, {"r": 16, "target_modules": "all-linear"}),
    "Nemotron-3-Nano-30B-A3B:2": (
        {"hybrid_override_pattern": "ME"},
        {"r": 20, "target_modules": ["in_proj"], "target_parameters": _STACKS},
    ),
}


@torch.no_grad()
def mix_adapters(launcher):
    for name, (changes, lora) in MODELS.items():
        with torch.device("meta"):
            config = AutoConfig.for_model(**config_keys(name) | changes)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.add_adapter(LoraConfig(**lora))
        if lora["r"] == 16:  # the other adapter stays in float32
            model.to(torch.bfloat16)
        ends = Ends.of(model.eval())
        runner = Mixture.of(model, ModelRunner(model.get_decoder(), ends)).mixed
        runner.resolved.compiled.add(model.dtype)
        launch, outer = functools.partial(runner.launch, ends.like), PRECOMPILER.set(launcher)
        launch_every_kernel(runner.model, runner.resolved, ends.like, launch)
        PRECOMPILER.reset(outer)
        precompiled = set(launcher.variants)
        for counts, decodes in (([1] * 3, 3), ([1] * 128, 128), ([1, 1, 333], 2), ([1, 4000, 77], 1)):
            pool = StatePool(runner.resolved.specs, recurrent=False)
            launch(ForwardBatch(pool, pool.add(len(counts)), counts, decodes, kept=1), False)
        for kernel, _ in launcher.variants - precompiled:
            print("late", kernel)
