"""What a call's settings say about drafting."""

from typing import NamedTuple

import torch

from ...state.specs import Specs
from ..buckets import Pad, padded
from ..ends import LanguageModel
from ..runner import ModelRunner
from .drafters import Drafter, DraftModel, Lookup, ModelDrafter
from .policy import Cost, DraftPolicy, machine_for


class Method(NamedTuple):
    """source: the model that drafts, or the longest match of prompt lookup.

    most: the drafts of a round. With `constant` every round has that many, whatever they gain.
    """

    source: DraftModel | int
    most: int
    constant: bool

    @property
    def specs(self) -> Specs:
        """Returns the specs of the state that the drafter keeps for each sequence."""
        return {} if isinstance(self.source, int) else ModelRunner(self.source.decoder).resolved.specs

    @property
    def reads_hidden(self) -> bool:
        return not isinstance(self.source, int) and self.source.reads_hidden

    def drafter(self, device: torch.device, pad: Pad = padded) -> Drafter:
        """`device` holds the token ids."""
        return Lookup(self.source, device) if isinstance(self.source, int) else ModelDrafter(self.source, pad)

    def policy(self, target: LanguageModel) -> DraftPolicy:
        runner, source = ModelRunner(target.get_decoder()), self.source
        drafter = (
            None
            if isinstance(source, int)
            else Cost.of(ModelRunner(source.decoder), source.ends.get_output_embeddings())
        )
        cost, machine = Cost.of(runner, target.get_output_embeddings()), machine_for(runner, target.device)
        return DraftPolicy(self.most, self.constant, cost, drafter, machine)
