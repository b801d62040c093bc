"""How a block's heads or channels divide between the processes of tensor parallelism."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Division:
    """Says how tensor parallelism divides a block. Weights that it does not name are whole in every process.

    units: the number of processes must divide it.
    columns: projections or stacked weights whose outputs divide. In `paired` ones each half does.
    fused: projections whose outputs are parts of these sizes, each of which divides.
    last: the projection or stacked weight that takes divided inputs and gives the block's output.
    inner: projections that take divided inputs, and whose whole output each process needs.
    small: weights that are stored whole, and of which a process uses its share: of each part, if parts are given.
    counts: attributes, numbers or tuples of them, that count what divides.
    inputs: the positions of the arguments that are the same in every process and take a gradient.
    state: whether a mixer's state divides too.
    """

    units: int
    last: str
    columns: tuple[str, ...] = ()
    paired: tuple[str, ...] = ()
    fused: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    inner: tuple[str, ...] = ()
    small: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    counts: tuple[str, ...] = ()
    inputs: tuple[int, ...] = (0,)
    state: bool = True
