"""Loading and saving where a process lacks some modules. transformers itself handles weights that are sharded."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from ..compat.distributed import group_of
from ..compat.loader import LoadConfig, LoadResult
from ..layers.experts import ExpertList
from ..loading.checked_load import checked_load, stored_tensors
from ..loading.names import unstack_on_save
from ..loading.quantised.tensors import quantised_parts
from ..loading.unused import used_names
from .experts import keep_own_experts
from .modes import refuse_separate_experts, size_of
from .peers import Peers


def _is_quantised(model: PreTrainedModel, tensors: dict[str, Tensor] | None, files: list[str]) -> bool:
    """A quantised drafting head or a tower's integers do not count."""
    shapes, types = stored_tensors(tensors, files)
    return bool(quantised_parts({name: types[name] for name in used_names(model, shapes)}))


def load_divided(
    model: PreTrainedModel, peers: Peers, tensors: dict[str, Tensor] | None, files: list[str], config: LoadConfig
) -> LoadResult:
    """Only the checkpoint's tensors tell whether the experts are quantised, so those are divided here."""
    settings = model.config.distributed_config
    sharded = size_of(settings, "tp") > 1
    if size_of(settings, "ep") > 1 and (
        any(isinstance(module, ExpertList) for module in model.modules()) or _is_quantised(model, tensors, files)
    ):
        refuse_separate_experts(settings)
        peers.portion, sharded = keep_own_experts(model, group_of(model, "tp")), False
    if peers.portion is not None and not sharded:  # each tensor is whole, so it may be quantised
        config = replace(config, device_mesh=None)
    result = checked_load(model, tensors, files, config)
    if peers.pipeline is not None:  # the first process saves the others' experts, even if it has none
        unstack_on_save(model, config)
    peers.note_blocks(model)
    return result


def gather_portions(
    model: PreTrainedModel, peers: Peers, gather: Callable[[bool], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """`gather` joins the shards of tensor parallelism, and is told whether this process wants them."""
    assert peers.portion is not None
    # Of the processes that share a pipeline's stage, the first holds its whole tensors and passes them on.
    shared = peers.pipeline is not None and size_of(model.config.distributed_config, "tp") > 1
    first = not shared or group_of(model, "tp").rank() == 0
    tensors = gather(first)
    return peers.portion.collect(tensors) if first else {}
