"""The private names behind transformers' parallel plans and a module's shards, and a patch of a group's shutdown."""

import atexit
import functools
from collections.abc import Callable

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel


def set_tensor_plan(model: PreTrainedModel, plan: dict[str, str]) -> None:
    model._tp_plan = plan


def set_expert_plan(model: PreTrainedModel, plan: dict[str, str]) -> None:
    model._ep_plan = plan


def set_sharding_plan(model: PreTrainedModel, plan: dict[str, str]) -> None:
    model._fsdp_plan = plan


def group_of(model: PreTrainedModel, axis: str) -> ProcessGroup:
    """This process's group along "tp" or "pp"."""
    mesh = model._device_mesh
    return mesh.get_group(axis if mesh.ndim > 1 else None)


def device_type(model: PreTrainedModel) -> str:
    """Where a distributed model's weights will lie."""
    return model._device_mesh.device_type


@functools.cache
def before_shutdown(callback: Callable[[], None]) -> None:
    """Calls it before `destroy_process_group()` shuts a group down, and before Python exits. torch has no such hook."""
    shutdown = ProcessGroup.shutdown

    def after_callback(group: ProcessGroup) -> None:
        callback()
        shutdown(group)

    ProcessGroup.shutdown = after_callback  # type: ignore[assignment, method-assign]
    atexit.register(callback)


def skip_on_load(model: PreTrainedModel, pattern: str) -> None:
    """Loading passes over the tensors whose names match, if the model has no place for them."""
    model._keys_to_ignore_on_load_unexpected.add(pattern)


def local_shard(weight: Tensor) -> Tensor:
    """This process's part of a weight, without the autograd call of `to_local`."""
    return weight._local_tensor if isinstance(weight, DTensor) else weight


def twin_of(module: nn.Module, replace: Callable[[str, Tensor], Tensor | None], prefix: str = "") -> nn.Module:
    """A module with the same settings and hooks, in which each parameter is `replace` of its path and itself."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    weights = {name: w if w is None else replace(prefix + name, w) for name, w in module._parameters.items()}
    children = {name: twin_of(child, replace, f"{prefix}{name}.") for name, child in module.named_children()}
    vars(twin).update(_parameters=weights, _modules=children)
    return twin
