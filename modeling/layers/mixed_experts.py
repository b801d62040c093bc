"""Stands in for PEFT's wrappers of a layer's experts, in the passes in which each token names its adapter."""

from torch import Tensor, nn

from ..ops.linear.factors import Factors
from ..ops.linear.weight import Weight, dense_stack
from .experts import Experts
from .quantised_experts import QuantisedExperts


def stacks_of(experts: nn.Module) -> list[Weight] | None:
    """Returns the weights of stacked experts, if kernels read them."""
    if type(experts) is Experts:
        return [dense_stack(getattr(experts, name)) for name in (experts.up_name, "down_proj")]
    return experts.stacks() if type(experts) is QuantisedExperts else None


class MixedExperts(nn.Module):
    def __init__(self, base: nn.Module, up: Factors | None, down: Factors | None) -> None:
        super().__init__()
        self.base, self.factors, self.training = base, (up, down), base.training

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        from ..ops.experts.mixed import mixed_experts

        stacks = stacks_of(self.base)
        assert stacks is not None
        return mixed_experts(x, chosen, weights, stacks, self.base.activation, *self.factors)  # type: ignore[arg-type]
