"""What test_distributed.py runs in each of two processes, and alone for comparison: `worker FOLDER`."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, DistributedType, PartialState
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from tests.loading.checkpoints import load
from tests.tiny import TINY, random_ids, tiny_config

from ..tuning.helpers import FAMILIES, batch, gradients, logged, trainer, whole
from . import gloo

# name -> the tiny model and its changes
SPLIT = {
    **{name: (name, {}) for name in TINY},
    "nemotron_h": ("nemotron_h", {"use_bias": True, "mlp_bias": True, "attention_bias": True}),
    "plamo2": ("plamo2", {"mamba_num_heads": 4}),
    "one key head": ("jamba", {"num_key_value_heads": 1}),
    "three mamba heads": ("plamo2", {}),
}
SHARDED = [*FAMILIES, "kimi_k3"]
RATE = 0.005
PADDED = {"pad_token_id": 60, "tie_word_embeddings": False}  # the padding row is in the second process


def generated(model):
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True}
    return model.eval().generate(random_ids(2, 6), attention_mask=mask, **options)


def step(model, optimiser):
    loss = model.train()(**batch(), output_router_logits=True).loss
    found = gradients(model, loss)
    optimiser.step()
    return loss.detach(), found


def own_loop(source, output, **options):
    """Two steps, broken by a save and a resume if the model is split."""

    def start(folder):
        model = load(folder, **options)
        return model, torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)

    model, optimiser = start(source)
    model.gradient_checkpointing_enable()
    result = {"tokens": (text := generated(model)).sequences, "first": step(model, optimiser)}
    sizes = {key: (p.to_local() if hasattr(p, "to_local") else p).numel() for key, p in model.named_parameters()}
    if options:
        model.save_pretrained(output, max_shard_size="60KB")
        torch.save(optimiser.state_dict(), shard := output / f"optimiser-{dist.get_rank()}.pt")
        model, optimiser = start(output)
        optimiser.load_state_dict(torch.load(shard, weights_only=False))
    result.update(second=step(model, optimiser), weights=whole(model.state_dict()))
    return result, sizes, text.past_key_values.nbytes


def through_trainer(model, output, resume=None, **options):
    run = trainer(model, output, **options)
    run.train(resume_from_checkpoint=resume)
    return run, {"losses": logged(run), "norms": logged(run, "grad_norm"), "weights": whole(model.state_dict())}


def balancing(name):
    return {"router_bias_update_rate": 0.05} if name in ("nemotron_h-moe", "kimi_linear") else {}


def choose_fsdp(state, *args, fsdp_plugin=None, initialise=AcceleratorState.__init__, **options):
    """accelerate's FSDP2 runs on CPUs, but accelerate chooses it only for accelerators."""
    initialise(state, *args, fsdp_plugin=fsdp_plugin, **options)
    if fsdp_plugin is not None:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin
        if state.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state.mixed_precision)


def under_fsdp(model, output, resume=None, recompute=False, **options):
    AcceleratorState._reset_state()
    settings = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT", "activation_checkpointing": recompute}
    options.update(fsdp=True, fsdp_config=settings, per_device_train_batch_size=2)
    return through_trainer(model, output, resume, **options)


def with_adapters(source):
    model = load(source, output_router_logits=True, router_aux_loss_coef=0.0)
    torch.manual_seed(0)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    return get_peft_model(model, LoraConfig(target_modules="all-linear", target_parameters=experts))


def fully_sharded(name, source, output):
    def run(resume=None, **options):
        return under_fsdp(load(source, **balancing(name)), output, resume, **options)

    first, result = run(gradient_checkpointing=True)
    assert all(hasattr(layer, "unshard") for layer in first.model.base_model.blocks)
    result["tokens"] = generated(first.model).sequences
    first.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    first.save_model(output / "whole")

    half = {"bf16": True, "optim": "adamw_torch", "learning_rate": 1e-3}
    unbroken = run(save_strategy="steps", save_steps=1, **half)[1]
    last, resumed = run(str(output / "checkpoint-1"), **half)
    with torch.no_grad():
        ids, model = random_ids(2, 6), last.model.eval()
        cache = model(ids[:, :4], use_cache=True).past_key_values
        continued = model(ids[:, 4:], cache=cache).logits, model(ids).logits[:, 4:]
    return result, unbroken, resumed, continued


def by_transformers_fsdp(source):
    model = load(source, distributed_config=DistributedConfig(fsdp_size=2))
    assert all(hasattr(layer, "unshard") for layer in model.base_model.blocks)
    return gradients(model, model.train()(**batch()).loss)


def initialised_after_sharding(name):
    """As large runs start: no process ever holds the whole model."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(name, **PADDED))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,))).to_empty(device="cpu")
    for weight in model.parameters():
        weight.detach().to_local().fill_(torch.nan)
    torch.manual_seed(dist.get_rank())
    model.initialize_weights()
    return whole(model.state_dict())


def main(folder):
    rank, results = int(os.environ["RANK"]), {}
    torch.set_num_threads(1)
    gc.freeze()
    gloo.join(folder / "store", rank, 2)
    for name in SPLIT:
        results["split", name] = own_loop(folder / name, folder / "split" / name, tp_plan="auto")
    with pytest.raises(ValueError, match="cannot take adapters"):
        get_peft_model(load(folder / "jamba", tp_plan="auto"), LoraConfig(target_modules=["x_proj"]))(**batch())
    for name in SHARDED:
        results["fsdp_size", name] = by_transformers_fsdp(folder / name)
        results["initialised", name] = initialised_after_sharding(name)
    AcceleratorState.__init__ = choose_fsdp
    for name in SHARDED:
        results["sharded", name] = fully_sharded(name, folder / name, folder / "sharded" / name)
    results["adapters"] = under_fsdp(with_adapters(folder / "jamba"), folder / "sharded", recompute=True)[1]
    torch.save(results, folder / f"{rank}.pt")
    gloo.leave()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
