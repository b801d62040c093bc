"""Expert parallelism: each process holds some of a layer's experts whole.

transformers shards stacked experts and moves the tokens, and we fit `Experts.forward` to the call that it makes.
Quantised experts are separate modules, which it cannot shard. There each process keeps its own, and outputs are summed.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from ..compat.distributed import set_expert_plan, skip_on_load
from ..layers.experts import ExpertList, Experts
from ..loading.quantised.modules import unstack_experts
from .collectives import replicated, summed
from .divided import in_any_layer, run_by
from .portion import Portion

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


def find_experts(model: PreTrainedModel, size: int) -> dict[str, nn.Module]:
    """Each layer's experts by their path. Raises unless `size` processes can share them evenly."""
    found = {path: module for path, module in model.named_modules() if isinstance(module, (Experts, ExpertList))}
    if not found:
        raise ValueError(f"ep_size={size} divides experts, and this model has none. Use tp_size, pp_size or fsdp_size.")
    for path, experts in found.items():
        if (count := experts.count if isinstance(experts, Experts) else len(experts)) % size:
            raise ValueError(f"ep_size={size} does not divide the {count} experts of {path}. Use a divisor.")
    return dict(found)


def plan_stacks(model: PreTrainedModel, size: int) -> None:
    """Sets the model's plan for `size` processes."""
    plan = {}
    for path, experts in model.named_modules():
        if isinstance(experts, Experts):
            plan[in_any_layer(path)] = "ep_dispatch_experts"
            plan.update({f"{in_any_layer(path)}.{name}": "grouped_gemm" for name, _ in experts.named_parameters()})
            # transformers reads `num_experts`, and calls `forward` to run this process's experts.
            own = partial(_own_stack, experts.forward, experts.count // size)
            vars(experts).update(num_experts=experts.count, forward=own)
    set_expert_plan(model, plan)


def _own_stack(forward: Forward, count: int, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """A choice of another process's expert comes as `count`, with a weight of 0. Dropping it would wait for the GPU."""
    return forward(x, chosen.clamp(max=count - 1), weights)


def dispatch(stack: nn.Module) -> None:
    """Takes over the forward that transformers has installed, which wants the tokens on one axis."""
    run_by(stack, partial(_dispatched, vars(stack).pop("forward")))


def _dispatched(forward: Forward, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return forward(*(tensor.flatten(0, -2) for tensor in (x, chosen, weights))).view(x.shape)


def keep_own_experts(model: PreTrainedModel, group: ProcessGroup) -> Portion:
    """Removes the other processes' experts from a model on the meta device. The rest keep their names."""
    unstack_experts(model)
    prefixes, absent = [], 0
    for path, experts in [(path, module) for path, module in model.named_modules() if isinstance(module, ExpertList)]:
        count = len(experts) // group.size()
        own = range(group.rank() * count, (group.rank() + 1) * count)
        others = [str(index) for index in range(len(experts)) if index not in own]
        for name in others:
            absent += sum(weight.numel() for weight in experts.get_submodule(name).parameters())
            delattr(experts, name)
        skip_on_load(model, rf"\.experts\.({'|'.join(others)})\.")
        run_by(experts, partial(_own_list, experts, ExpertList(), own, group))
        prefixes.append(f"{path}.")
    return Portion(group, tuple(prefixes), absent)


def _own_list(
    experts: ExpertList,
    renumbered: ExpertList,
    own: range,
    group: ProcessGroup,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """A choice of another process's expert goes to the nearest of ours, with a weight of 0."""
    if experts.training and torch.is_grad_enabled():
        raise ValueError(
            "Under ep_size, experts that are quantised or separate cannot be trained. Call model.eval(), or load an "
            "unquantised model with stacked experts."
        )
    if list(renumbered) != list(experts):  # a quantiser may have replaced modules since the last call
        del renumbered[:]
        renumbered.extend(experts)
    nearest = chosen.clamp(own.start, own.stop - 1)
    weights = replicated(weights, group).masked_fill(nearest != chosen, 0)
    return summed(renumbered(replicated(x, group), nearest - own.start, weights), group)
