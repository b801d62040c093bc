"""What we read of an nn.Module's private attributes: its hooks, children and tensors."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

_HOOKS = itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's forward. accelerate replaces `forward` to offload."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def any_observed(modules: Iterable[nn.Module]) -> bool:
    """Whether a hook sees the input or output of one of the modules, or their gradients."""
    return _has_global_hooks() or any(chain.from_iterable(map(_HOOKS, map(vars, modules))))


def hooks_of(modules: Iterable[nn.Module]) -> list[object]:
    """Returns a value that changes when a hook is added or removed."""
    found = ((place, list(chain(*own))) for place, own in enumerate(map(_HOOKS, map(vars, modules))) if any(own))
    return [_has_global_hooks(), *found]


def registered_hooks() -> int:
    """Returns a number that rises whenever a hook is registered, on any module."""
    return RemovableHandle.next_id


def all_plain(modules: Sequence[nn.Module]) -> bool:
    """Whether the modules are of one class, and none is `hooked`."""
    return len(set(map(type, modules))) == 1 and not any(map(hooked, modules))


def child_of_each(modules: Iterable[nn.Module], name: str) -> list[nn.Module]:
    return [own["_modules"][name] for own in map(vars, modules)]


def parameter_of_each(modules: Iterable[nn.Module], name: str) -> list[Tensor]:
    """Raises KeyError if one has no parameter of that name. An absent bias is None."""
    return [own["_parameters"][name] for own in map(vars, modules)]


def children_by_name(module: nn.Module) -> Mapping[str, nn.Module]:
    return vars(module)["_modules"]


def linear_parameters(module: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of an nn.Linear, if its call is their product: it is not hooked, sharded or offloaded."""
    own = module._parameters
    if type(module) is not nn.Linear or type(weight := own.get("weight")) is not nn.Parameter or "bias" not in own:
        return None
    return None if hooked(module) else (weight, own["bias"])


def children(modules: Iterable[nn.Module]) -> list[nn.Module | None]:
    return [child for own in map(vars, modules) if (table := own["_modules"]) for child in table.values()]


class Contents(NamedTuple):
    """forwards: the identities of those that replace their class's. tensors: the own parameters and buffers."""

    forwards: list[int]
    training: list[bool]
    children: list[nn.Module | None]
    tensors: list[Tensor]


def contents(modules: Iterable[nn.Module]) -> Contents:
    """Lists the modules' contents through `vars`, for speed: it runs on thousands of modules before a pass."""
    forwards, training, below, held = list[int](), [], [], []
    for own in map(vars, modules):
        if "forward" in own:
            forwards += id(own), id(own["forward"])
        training.append(own["training"])
        if table := own["_modules"]:
            below += table.values()
        if table := own["_parameters"]:
            held += table.values()
        if table := own["_buffers"]:
            held += table.values()
    return Contents(forwards, training, below, [tensor for tensor in held if tensor is not None])


def tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The modules' own parameters and buffers."""
    return contents(modules).tensors


def everything_in(root: nn.Module) -> tuple[list[nn.Module | None], list[nn.Parameter]]:
    """Its modules and parameters in no order, a shared one repeatedly. It is faster than `parameters()`."""
    modules: list[nn.Module | None] = [root]
    parameters: list[nn.Parameter | None] = []
    for module in modules:
        if module is not None:
            own = module.__dict__
            if table := own["_modules"]:
                modules += table.values()
            if table := own["_parameters"]:
                parameters += table.values()
    return modules, [parameter for parameter in parameters if parameter is not None]


def keep_mode(root: nn.Module) -> None:
    """As `root.train(root.training)`. It skips the modules in that mode, unless they have a `train` of their own."""
    mode, standard, modules = root.training, nn.Module.train, children([root])
    for module in modules:
        if module is not None:
            own = module.__dict__
            if own.get("training") is not mode or "train" in own or type(module).train is not standard:
                module.train(mode)
            elif table := own["_modules"]:
                modules += table.values()


def is_compiled(module: nn.Module) -> bool:
    """Whether the caller compiled the module or its forward."""
    return hasattr(module.forward, "_torchdynamo_orig_callable") or module._compiled_call_impl is not None


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate replaced the module's forward, to move its weights or its arguments."""
    return "_hf_hook" in vars(module)


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Returns each tensor's count of changes in place. A tensor that inference mode made has none, and raises."""
    return [tensor._version for tensor in tensors]


def with_children(module: nn.Module, replaced: Mapping[str, nn.Module]) -> nn.Module:
    """A copy that shares all its tensors, hooks and other children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules={**module._modules, **replaced}, _compiled_call_impl=None)
    return twin
