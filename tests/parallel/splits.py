"""What test_splits.py runs in groups of two and four processes, and alone for comparison: `splits FOLDER`."""

import contextlib
import functools
import gc
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.distributed import DistributedConfig

from modeling.core.cache import CACHE_KEY
from modeling.layers.experts import ExpertList
from modeling.parallel import tensor
from modeling.runtime.runner import ModelRunner
from tests import conftest
from tests.loading.checkpoints import QUANTISED, load, with_unused
from tests.tiny import TINY, WITH_EXPERTS, random_ids, tiny_model, using

from ..tuning.helpers import batch, gradients
from . import gloo

MODELS = {
    **{name: (name, {}) for name in TINY},
    "nemotron_h": ("nemotron_h", {"use_bias": True, "mlp_bias": True, "attention_bias": True}),
    "plamo2": ("plamo2", {"mamba_num_heads": 4}),
    "late experts": ("nemotron_h-moe", {"hybrid_override_pattern": "ME"}),
    "six heads": (
        "kimi_k3",
        {"linear_attn_config": {**TINY["kimi_k3"]["text_config"]["linear_attn_config"], "num_heads": 6}},
    ),
    "idle experts": ("nemotron_h-moe", {}),
    "biased experts": ("nemotron_h-moe", {"mlp_bias": True}),
}
WITH_UNUSED = {"head and towers": "bolt", "later layer": "kimi_k3"}
IN_FOUR_BITS = "nemotron_mixed"
MODES = {
    "pp": {"pp_size": 2},
    "tp": {"tp_size": 2},
    "ep": {"tp_size": 2, "ep_size": 2, "tp_plan": {}},
    "ep tp": {"tp_size": 2, "ep_size": 2},
    "ep tp all-to-all": {"tp_size": 2, "ep_size": 2, "ep_implementation": "all_to_all"},
    "ep fsdp": {"fsdp_size": 2, "ep_size": 2},
    "pp4": {"pp_size": 4},
    "pp tp": {"pp_size": 2, "tp_size": 2},
    "tp fsdp": {"tp_size": 2, "fsdp_size": 2},
    "ep tp fsdp": {"tp_size": 2, "fsdp_size": 2, "ep_size": 2},
    "ep4 tp fsdp": {"tp_size": 2, "fsdp_size": 2, "ep_size": 4},
}
MASK = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
DETAILED = {"return_dict_in_generate": True, "output_logits": True}


def processes(mode):
    return functools.reduce(int.__mul__, (MODES[mode].get(f"{axis}_size", 1) for axis in ("pp", "tp", "fsdp")))


def write_models(folder):
    for case, (name, changes) in MODELS.items():
        model = tiny_model(name, **changes)
        if case == "idle experts":  # no token chooses one of the second process's
            for layer in model.base_model.blocks[1::2]:
                layer.mixer.gate.e_score_correction_bias[2:] = -10
        model.save_pretrained(folder / case)
    for name in (IN_FOUR_BITS, "nemotron_nvfp4", "k3_mxfp4", "kimi_awq"):
        QUANTISED[name](folder / name)
    for case, name in WITH_UNUSED.items():
        with_unused(name, folder / case)


def infers(model):
    ids = random_ids(2, 9)
    text = model.eval().generate(ids, attention_mask=MASK, max_new_tokens=3, do_sample=False, **DETAILED)
    with torch.no_grad():
        output = model(ids, MASK, labels=ids)
    return {"tokens": text.sequences, "steps": text.logits, "logits": output.logits, "loss": output.loss}


def trains(model):
    """Under FSDP2 each group of processes reads half of the batch."""
    settings, whole = getattr(model.config, "distributed_config", None), batch()
    parts = settings.fsdp_size if settings else 1
    part = dist.get_rank() // settings.tp_size if settings else 0
    count = (whole["labels"][:, 1:] >= 0).sum() / parts
    model.gradient_checkpointing_enable()
    loss = model.train()(**{key: rows.chunk(parts)[part] for key, rows in whole.items()}, num_items_in_batch=count).loss
    return {"gradients": gradients(model, loss), **infers(model)}


def steps_in_place(model):
    """By the step kernels, padded to buckets as under a graph, and again after the weights have changed in place."""
    if model.base_model.peers is not None:
        model.base_model.peers.capturable = True
    ids, options = random_ids(1, 5), {"max_new_tokens": 2, "do_sample": False, **DETAILED}
    backend = "torch" if model.base_model.peers is None else "triton"
    with mock.patch.object(tensor, "twin_of", wraps=tensor.twin_of) as twins:
        model.generate(ids, **options)
        made = twins.call_count
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data.mul_(0.9)
        with (
            using(backend),
            mock.patch.object(ModelRunner, "run", autospec=True, side_effect=ModelRunner.run) as passes,
        ):
            text = model.generate(ids, **options)
    assert twins.call_count == made
    tokens, separate = (
        [call.args[2].tokens for call in passes.call_args_list],
        any(isinstance(m, ExpertList) for m in model.modules()),
    )
    assert tokens == [] if backend == "torch" else tokens == [16, 1] or (separate and tokens == [5, 1])
    return text.sequences, text.logits


def decodes_in_other_ways(model):
    ids, result = random_ids(2, 9), {}
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    result["sampled"] = model.generate(ids, attention_mask=MASK, max_new_tokens=6, do_sample=True)
    result["beams"] = model.generate(ids, attention_mask=MASK, max_new_tokens=3, num_beams=2)
    result["lookup"] = model.generate(ids[:1].repeat(1, 2), max_new_tokens=4, prompt_lookup_num_tokens=2)
    cache = model(ids[:, :5], use_cache=True)[CACHE_KEY]
    result["continued"] = model(inputs_embeds=model.get_input_embeddings()(ids[:, 5:]), cache=cache).logits.detach()
    with torch.no_grad():
        result["packed"] = model(ids, position_ids=torch.arange(9)[None] % 5, use_cache=False).logits
        with torch.autocast("cpu", torch.bfloat16):
            assert model(ids).logits.dtype == torch.bfloat16
        seen, first = [], next(model.base_model.blocks[0].children(), None)
        if first is not None and not (dist.is_initialized() and dist.get_rank()):  # a hook in one process only
            first.register_forward_hook(lambda *call: seen.append(call[2]))
        result["hooked"] = model(ids, MASK, logits_to_keep=2).logits, model(ids, MASK).logits
        assert seen or dist.get_rank()
    return result


def ends_at_its_own_length(model):
    """Under FSDP2 each process has a prompt of its own, and one that has ended must go on serving its experts."""

    def text(rank):
        return model.generate(random_ids(1, 3 + 4 * rank, seed=rank), max_new_tokens=5 - 3 * rank, do_sample=False)

    if not dist.is_initialized():
        return [text(0), text(1)]
    dist.all_gather_object(texts := [None, None], text(dist.get_rank()))
    return texts


CASES = [
    *(("pp", name, infers) for name in (*TINY, "late experts", IN_FOUR_BITS)),
    *(("pp4", name, infers) for name in ("phi4flash", "plamo2")),
    *(("pp tp", name, infers) for name in ("phi4flash", "kimi_k3")),
    *(("ep tp", name, trains) for name in (*WITH_EXPERTS, "idle experts")),
    *(("ep fsdp", name, trains) for name in ("jamba", "kimi_linear", "idle experts")),
    ("ep", "jamba", trains),
    *((mode, "head and towers", work) for mode, work in (("pp", infers), ("ep tp", trains), ("ep fsdp", trains))),
    ("pp", "later layer", infers),
    *(("ep", name, infers) for name in (IN_FOUR_BITS, "k3_mxfp4", "kimi_awq", "biased experts")),
    ("ep", IN_FOUR_BITS, steps_in_place),
    ("ep fsdp", "jamba", ends_at_its_own_length),
    ("ep tp all-to-all", "idle experts", infers),
    *(("tp fsdp", name, trains) for name in ("plamo2", "phi4flash", "jamba")),
    ("ep tp fsdp", "nemotron_h-moe", trains),
    ("ep4 tp fsdp", "six heads", trains),
    *((mode, "phi4flash", decodes_in_other_ways) for mode in ("pp4", "tp")),
    *(("tp", name, steps_in_place) for name in ("nemotron_h", "plamo2", "phi4flash")),
    *(("ep tp", name, steps_in_place) for name in ("jamba", "kimi_linear")),
    *(("pp", name, steps_in_place) for name in ("kimi_k3", "late experts")),
    ("pp4", "phi4flash", steps_in_place),
]
SAVING = (infers, trains)


def split(source, mode, auto=load, **options):
    return auto(source, distributed_config=DistributedConfig(**MODES[mode]), **options)


def run(folder, mode, name, work):
    model, report = split(folder / name, mode, output_loading_info=True)
    assert not any(report.values()), report
    held = {key: (w.to_local() if hasattr(w, "to_local") else w).numel() for key, w in model.state_dict().items()}
    result = work(model)
    if work in SAVING:
        model.save_pretrained(folder / mode / name, max_shard_size="60KB")
        assert (folder / mode / name / "config.json").exists()
    return result, held, model.num_parameters()


def other_heads(source, mode=None):
    outputs = []
    for auto in (AutoModel, AutoModelForSequenceClassification):
        torch.manual_seed(0)
        model = split(source, mode, auto.from_pretrained) if mode else auto.from_pretrained(source)
        outputs.append(model(random_ids(2, 9), MASK)[0].detach())
    return outputs


def through_a_distributed_checkpoint(folder):
    """Each process writes its own shards. The model that is read from those is then saved whole."""
    for case in WITH_UNUSED:
        split(folder / case, "tp").save_pretrained(folder / "shards" / case, distributed_checkpoint=True)
        split(folder / "shards" / case, "tp").save_pretrained(folder / "joined" / case)


@contextlib.contextmanager
def noting_refusal(found, key):
    with pytest.raises(ValueError) as caught:
        yield
    found[key] = str(caught.value)


def refusals(folder):
    """What each misuse raised in this process."""
    ids, refused = random_ids(1, 4), functools.partial(noting_refusal, found := {})
    model = split(folder / "jamba", "pp")
    with refused("pp backward"):
        model(ids, labels=ids).loss.backward()
    with refused("pp training"):
        model.train()(ids, labels=ids)
    with refused("pp hidden states"):
        model.eval()(ids, output_hidden_states=True)
    with refused("pp inputs"):
        model(ids + dist.get_rank())
    with refused("pp clock"):
        model.generate(ids, max_time=1.0)
    with refused("fsdp batching"):
        split(folder / "jamba", "ep fsdp").generate_batch([[5, 6]])
    with refused("pp adapters"):
        get_peft_model(model, LoraConfig(target_modules=["in_proj"]))
    with refused("tp quantised"):
        split(folder / "nemotron_nvfp4", "tp")
    with refused("ep quantised"):
        split(folder / IN_FOUR_BITS, "ep tp")
    with refused("ep separate"):
        split(folder / "jamba", "ep fsdp", stack_experts=False)
    with refused("ep separate training"):
        split(folder / "jamba", "ep", stack_experts=False).train()(ids)
    with refused("ep dense"):
        split(folder / "plamo2", "ep")
    with refused("ep uneven"):
        split(folder / "jamba", "ep", num_experts=3)
    with refused("ep adapters"):
        lora = LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
        get_peft_model(split(folder / "jamba", "ep"), lora)(ids)
    return found


def member(rank, size, folder):
    gloo.join(folder / f"store-{size}", rank, size)
    results = {}
    for mode, name, work in CASES:
        if processes(mode) == size:
            results[mode, name, work.__name__] = run(folder, mode, name, work)
    if size == 2:
        results.update(heads=other_heads(folder / "kimi_k3", "pp"), refusals=refusals(folder))
        through_a_distributed_checkpoint(folder)
    else:
        with pytest.raises(ValueError, match="4 processes cannot share the 2 rows of .*b_proj"):
            split(folder / "kimi_linear", "tp fsdp")
    torch.save(results, folder / f"{size}-{rank}.pt")
    gloo.leave()


if __name__ == "__main__":
    conftest.pytest_configure()
    gc.freeze()
    for size in (2, 4):  # forked, so that the libraries are imported only once
        torch.multiprocessing.start_processes(member, (size, Path(sys.argv[1])), size, start_method="fork")
