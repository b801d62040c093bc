"""What a call's settings say about drafting."""

from typing import NamedTuple, Protocol

from ...state.specs import Specs
from ..buckets import Pad, padded
from ..ends import LanguageModel, home_device
from ..runner import ModelRunner
from .costs import BlockCost, Cost, Timings, machine_for
from .drafters import Drafter, Lookup, StateDrafter
from .policy import DraftPolicy
from .speculator import Speculator, StateSpeculator, TextSpeculator


class Source(Protocol):
    """The weights of a drafter."""

    @property
    def layers(self) -> tuple[int, ...] | None:
        """The target's layers whose inputs it reads: none for the final hidden state, and None for tokens alone."""

    @property
    def specs(self) -> Specs:
        """What it keeps for each sequence."""

    def drafter(self, pad: Pad) -> Drafter | StateDrafter: ...

    def cost(self) -> Cost | BlockCost: ...


class Method(NamedTuple):
    """source: what drafts, or the longest match of prompt lookup.

    most: the drafts of a round. With `constant` every round has that many, whatever they gain.
    """

    source: Source | int
    most: int
    constant: bool

    @property
    def specs(self) -> Specs:
        return {} if isinstance(self.source, int) else self.source.specs

    @property
    def layers(self) -> tuple[int, ...] | None:
        return None if isinstance(self.source, int) else self.source.layers

    def drafter(self, target: LanguageModel, pad: Pad = padded) -> Drafter | StateDrafter:
        return Lookup(self.source, home_device(target)) if isinstance(self.source, int) else self.source.drafter(pad)

    def policy(self, target: LanguageModel, timed: bool = False) -> DraftPolicy:
        """With `timed` the costs are measured, unless other processes have to decide alike."""
        runner, drafter = (
            ModelRunner(target.get_decoder()),
            None if isinstance(self.source, int) else self.source.cost(),
        )
        narrows = runner.model.positionwise_from is not None and self.layers is None
        cost, machine = Cost.of(runner, target.get_output_embeddings()), machine_for(runner, target.device, narrows)
        timings = Timings() if timed and runner.model.peers is None else None
        return DraftPolicy(self.most, self.constant, cost, drafter, machine, timings)

    def speculator(self, target: LanguageModel, pad: Pad, timed: bool = False) -> Speculator:
        drafter, policy = self.drafter(target, pad), self.policy(target, timed)
        if self.layers is None:
            return TextSpeculator(drafter, policy)  # type: ignore[arg-type]
        return StateSpeculator(drafter, policy, self.layers)  # type: ignore[arg-type]
