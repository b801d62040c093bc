"""The modes of transformers' DistributedConfig: which of them we implement, and how they are applied together."""

import copy
import math
import os
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch.distributed as dist
import transformers
from packaging.version import Version
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig

from ..compat.distributed import device_type, group_of
from ..layers.experts import Experts
from ..ops.backends import say_once
from .collectives import over_nccl
from .divided import in_any_layer
from .experts import dispatch, find_experts, plan_stacks
from .peers import Peers
from .pipeline import Pipeline, plan_stages
from .tensor import divide, plan_division

Settings: TypeAlias = DistributedConfig | Mapping[str, object]
_SIZES = ("tp_size", "pp_size", "fsdp_size")
_IMPLEMENTED = (*_SIZES, "tp_plan", "dp_replicate_size", "ep_size", "enable_expert_parallel", "ep_implementation")
# The first release of transformers in which each option serves. Earlier ones have ep_size, but not in every form.
_SINCE = {
    **dict.fromkeys(("ep_size", "enable_expert_parallel", "ep_implementation"), "5.25"),
    **dict.fromkeys(("dp_replicate_size", "fsdp_plan"), "5.23"),
}
_COMBINED_SINCE = "5.18"
# We queue collectives behind a graph that holds others, which can hang with this at 0. NCCL reads it at its first use,
# and a ContinuousBatchingConfig sets it to 0 unless it has a value.
_MIXING = "NCCL_GRAPH_MIXING_SUPPORT"


def size_of(settings: DistributedConfig | None, axis: str) -> int:
    return getattr(settings, f"{axis}_size", None) or 1


def check_settings(settings: Settings, device_map: object) -> None:
    """Refuses what we or the installed transformers cannot do, before any process waits for another.

    An option that we do not know must have its default, so a mode from a later release is refused too.
    """
    defaults = vars(DistributedConfig(tp_size=1))
    options = settings if isinstance(settings, Mapping) else vars(settings)
    asked = {name: value for name, value in options.items() if value not in (None, defaults.get(name))}

    def spelled(*names: str) -> str:
        return f"DistributedConfig({', '.join(f'{name}={options[name]!r}' for name in names)})"

    def need(version: str, *names: str) -> None:
        if Version(transformers.__version__).release < Version(version).release:
            raise ValueError(
                f"{spelled(*names)} needs transformers {version} or later, and this is {transformers.__version__}. "
                f"Run pip install 'transformers>={version}'."
            )

    if unknown := [name for name in asked if name not in _IMPLEMENTED and not name.startswith("fsdp_")]:
        raise ValueError(
            f"{spelled(*unknown)} is not supported by these models. Use tp_size, pp_size, ep_size or fsdp_size, or "
            'spread the layers in one process with device_map="auto".'
        )
    for name, version in _SINCE.items():
        if name in asked:
            need(version, name)
    if len(sizes := [name for name in _SIZES if name in asked]) > 1:
        need(_COMBINED_SINCE, *sizes)
    if asked.get("ep_implementation") == "deepgemm_megamoe":
        raise ValueError(f'{spelled("ep_implementation")} is not supported by these models. Use "auto".')
    if "pp_size" in asked and ("ep_size" in asked or "enable_expert_parallel" in asked):
        raise ValueError(f"{spelled('pp_size')} cannot be combined with ep_size in transformers. Use tp_size instead.")
    if "pp_size" in asked and device_map is not None:
        raise ValueError(f"{spelled('pp_size')} places the layers itself. Leave device_map out.")
    if not dist.is_initialized() or _MIXING not in os.environ:
        os.environ[_MIXING] = "1"


def distribute(
    model: PreTrainedModel, settings: DistributedConfig, shard: Callable[[DistributedConfig], PreTrainedModel]
) -> PreTrainedModel:
    """Divides a model on the meta device. `shard` has transformers apply our plans, but a caller's own replaces ours.

    The plans are made on the whole model, so that a size that does not fit is refused in every process.
    """
    tp, pp, ep = (size_of(settings, axis) for axis in ("tp", "pp", "ep"))
    stages = plan_stages(model, pp) if pp > 1 else []
    experts = list(find_experts(model, ep).values()) if ep > 1 else []
    stacks = [module for module in experts if isinstance(module, Experts)]
    if stacks:
        plan_stacks(model, ep)
    elif experts:
        refuse_separate_experts(settings)
    by_our_plan = tp > 1 and not isinstance(settings.tp_plan, dict)
    blocks = plan_division(model, tp, experts, size_of(settings, "fsdp") > 1) if by_our_plan else {}
    for_transformers = copy.copy(settings)
    for_transformers.pp_size = 1
    if experts and not stacks:
        for_transformers.ep_size = 1
    model = shard(for_transformers)
    model.config.distributed_config = settings
    _refuse_empty_shards(model)
    groups = {axis: group_of(model, axis) for axis, size in (("tp", tp), ("pp", pp)) if size > 1}
    if blocks:
        divide(blocks, groups["tp"])
    for stack in stacks:
        dispatch(stack)
    if groups or experts:
        all_to_all = ep > 1 and not _sums_experts(settings)  # which reads its sizes on the host
        mixes = os.environ.get(_MIXING) != "0"
        capturable = all(map(over_nccl, groups.values())) and not all_to_all and mixes
        pipeline = Pipeline(model, stages, groups["pp"]) if stages else None
        join(model, Peers(list(groups.values()), pipeline, capturable))
        if device_type(model) == "cuda" and not capturable:
            reason = "an all-to-all of tokens" if all_to_all else "a back end other than NCCL"
            reason = reason if mixes else f"NCCL's collectives with {_MIXING}=0 (set it to 1)"
            say_once(f"inference runs without CUDA graphs, which is much slower: they cannot hold {reason}.")
    return model


def _refuse_empty_shards(model: PreTrainedModel) -> None:
    """FSDP2 divides again the rows that tp_size or ep_size has divided. transformers cannot load a share of none."""
    for name, weight in model.named_parameters():
        if isinstance(weight, DTensor):
            cuts = zip(weight.device_mesh.shape, weight.placements)
            outer, *inner = [size for size, cut in cuts if getattr(cut, "dim", None) == 0] or [1]
            rows = len(weight) // math.prod(inner)
            if inner and (outer - 1) * math.ceil(rows / outer) >= rows:
                raise ValueError(
                    f"{outer * math.prod(inner)} processes cannot share the {len(weight)} rows of {name}. Use a "
                    "smaller fsdp_size, tp_size or ep_size, and dp_replicate_size for the other processes."
                )


def join(model: PreTrainedModel, peers: Peers) -> None:
    """From now on the model's passes keep in step with those of its peers."""
    model.base_model.peers = peers
    if model.can_generate() and peers.groups:
        peers.lead_generation(model)


def _sums_experts(settings: DistributedConfig) -> bool:
    """Whether, in inference, each process runs its own experts on a batch that all of them have."""
    return settings.ep_size == settings.tp_size and settings.ep_implementation in ("auto", "all_reduce")


def refuse_separate_experts(settings: DistributedConfig) -> None:
    """Raises unless the experts are all that is divided."""
    if not _sums_experts(settings) or settings.tp_plan != {} or settings.dp_size > 1:
        size = settings.ep_size
        raise ValueError(
            "These experts are separate modules, because they are quantised, or because of stack_experts=False or "
            f"mlp_bias. ep_size divides those only in DistributedConfig(ep_size={size}, tp_size={size}, tp_plan={{}}), "
            "and only for inference. Pass that, or use pp_size."
        )


def sharding_plan(model: PreTrainedModel) -> dict[str, str]:
    """transformers' default plan has Llama's names, so it would leave some families' layers in one unit."""
    inner = model.base_model
    styles = {
        inner.get_input_embeddings(): "free_full_weight",
        inner.blocks[0]: "free_full_weight",
        inner.final_norm: "keep_full_weight",
    }
    return {in_any_layer(path): styles[module] for path, module in model.named_modules() if module in styles}
