"""Dense feed-forward blocks."""

from torch import Tensor, nn

from ..ops.activation.entry import Activation
from ..ops.linear.entry import feed_forward
from .division import Division

GATED = ("gate_proj", "up_proj", "down_proj")
UNGATED = ("up_proj", "down_proj")


class MLP(nn.Module):
    """down(act(gate(x)) * up(x)), or down(act(up(x))), under a checkpoint's own `names`, the down projection last.

    With `merged`, the first projection holds the gate's rows and then the up rows.
    """

    def __init__(
        self,
        hidden: int,
        inner: int,
        activation: Activation,
        names: tuple[str, ...] = GATED,
        *,
        merged: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.activation, self.names, self.gated = activation, names, merged or len(names) == 3
        for name in names[:-1]:
            self.add_module(name, nn.Linear(hidden, 2 * inner if merged else inner, bias=bias))
        self.add_module(names[-1], nn.Linear(inner, hidden, bias=bias))

    def division(self) -> Division:
        *ups, down = self.names
        kind = "paired" if self.gated and len(ups) == 1 else "columns"
        return Division(getattr(self, down).in_features, down, **{kind: tuple(ups)})  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        *ups, down = (getattr(self, name) for name in self.names)
        return feed_forward(x, tuple(ups), self.activation, self.gated, down)
