"""The private names behind transformers' parallel plans, and behind running a module on its shards."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel


def set_tensor_plan(model: PreTrainedModel, plan: dict[str, str]) -> None:
    model._tp_plan = plan


def set_sharding_plan(model: PreTrainedModel, plan: dict[str, str]) -> None:
    model._fsdp_plan = plan


def tensor_group(model: PreTrainedModel) -> ProcessGroup:
    mesh = model._device_mesh
    return mesh.get_group("tp" if mesh.ndim > 1 else None)


@contextmanager
def weights_replaced(modules: Mapping[str, nn.Module], replace: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Inside the block, each parameter is `replace` of its path and itself. setattr would take only a Parameter."""
    stored = [(path, module, dict(module._parameters)) for path, module in modules.items()]
    try:
        for path, module, weights in stored:
            for name, weight in weights.items():
                if weight is not None:
                    module._parameters[name] = replace(f"{path}.{name}".lstrip("."), weight)  # type: ignore[assignment]
        yield
    finally:
        for _, module, weights in stored:
            module._parameters.update(weights)
