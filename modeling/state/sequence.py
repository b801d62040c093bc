"""The host's record of one sequence."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Progress(NamedTuple):
    """How far a sequence has come. Only a commit moves it on.

    length: the real tokens read.
    logged: how many of them a Mamba-2 state still holds in its log.
    output: a tensor (rows, hidden) and the row of it that is the last token's final hidden state.
    """

    length: int = 0
    logged: int = 0
    output: tuple[Tensor, int] | None = None


@dataclass(eq=False)
class Sequence:
    """`slot` is its row in every recurrent state and in every page table of its pool."""

    slot: int
    progress: Progress = Progress()
    room: int = 0  # up to this length, it writes only to pages that it has and shares with no other

    @property
    def length(self) -> int:
        return self.progress.length
