"""The rows of a batch that goes on from call to call: their sequences, their positions, and rollback.

A recurrent state cannot forget a token. So while recording, the rows are forked now and then as a snapshot. A
rollback returns to the latest snapshot before its target, and the next forward replays the tokens from there on.
"""

from collections.abc import Callable
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from .journal import Call, Journal, join, token_keys
from .pool import StatePool
from .sequence import Sequence
from .specs import Specs

_SPACING = 32  # tokens between snapshots; a rollback within a draft replays about this many
_DRAFT = 16  # the least number of final tokens of a call that are taken to be a draft


class Snapshot(NamedTuple):
    positions: int
    sequences: list[Sequence]


class CacheRows:
    """A pool, and its sequences in the order of the rows.

    positions: how many the caller has passed, padding included.
    replay: how many of the last of them the sequences have yet to read again, after a rollback.
    interrupted: a forward failed, so that only some layers have read its tokens.
    packed: the rows began with packed samples, of which the sequences hold the last.
    holds_beams: the rows are a search's unfinished beams, not the sequences that it returned.
    """

    def __init__(self) -> None:
        self.pool: StatePool | None = None
        self.sequences: list[Sequence] = []
        self.positions = self.replay = 0
        self.interrupted = self.packed = self.holds_beams = self.recording = False
        self._journal: Journal | None = None  # it outlives the recording until the replay is read
        self._text = Journal()  # the keys of all positions
        self._snapshots: list[Snapshot] = []  # the first, and the latest two

    def copy(self) -> "CacheRows":
        twin = CacheRows()
        vars(twin).update(vars(self))
        twin._journal = None if self._journal is None else self._journal.copy()
        twin._text = self._text.copy()
        groups = [self.sequences, *(snapshot.sequences for snapshot in self._snapshots)]
        if self.pool is not None:
            twin.pool, copies = self.pool.copy(list(chain(*groups)))
            remaining = iter(copies)
            groups = [list(islice(remaining, len(group))) for group in groups]
        twin.sequences = list(groups[0])
        twin._snapshots = [Snapshot(old.positions, list(group)) for old, group in zip(self._snapshots, groups[1:])]
        return twin

    def select(self, rows: list[int]) -> None:
        """Keeps these rows, in this order. A row may be named more than once."""
        if self.pool is None:
            return
        select = self.pool.select
        self.sequences = select(self.sequences, rows)
        self._snapshots = [Snapshot(at, group and select(group, rows)) for at, group in self._snapshots]
        self._text.select(rows)
        if self._journal is not None:
            self._journal.select(rows)

    def differences(self, text: Call, embed: Callable[[Tensor], Tensor]) -> Tensor:
        """Marks the positions (rows, time) at which `text` has another token than the rows read, or other padding."""
        text = text.part(None, slice(self.positions))
        read = join(self._text.last(self.positions), embed).part(None, slice(text.tokens.shape[1]))
        keys, known = token_keys(text.tokens), read.tokens.to(text.tokens.device)
        if text.tokens.ndim == 3 and (known >= 0).any():
            known = torch.where(known < 0, known, token_keys(embed(known.clamp(min=0))).to(known.device))
        elif text.tokens.ndim == 2 and (known < 0).any():
            keys = torch.where(known < 0, token_keys(embed(keys)).to(keys.device), keys)
        real, was_real = (
            torch.ones_like(keys, dtype=torch.bool, device="cpu") if x is None else x for _, x in (text, read)
        )
        return (real != was_real) | (real & (keys != known).cpu())

    def contradicts(self, counted: list[int]) -> bool:
        """Whether a mask counts other numbers of real tokens than the rows have read. `open` refuses other rows."""
        if self.packed or self.interrupted or len(counted) != len(self.sequences):
            return False
        lengths = [sequence.length for sequence in self.sequences]
        for tokens, real in self._journal.last(self.replay) if self._journal is not None else ():
            counts = [tokens.shape[1]] * len(lengths) if real is None else real.sum(dim=1).tolist()
            lengths = [length + count for length, count in zip(lengths, counts)]
        return lengths != counted

    def start_recording(self) -> None:
        self.recording = True
        if self._journal is None:
            self._journal = Journal()
            self.snapshot(self.positions)

    def stop_recording(self) -> None:
        self.recording = False

    @property
    def recorded(self) -> int:
        """How many positions a rollback can drop."""
        return self.positions - self._snapshots[0].positions if self._snapshots else 0

    def roll_back(self, count: int) -> None:
        assert self._journal is not None and self.pool is not None
        self._journal.drop(count)
        self._text.drop(count)
        self.positions -= count
        while self._snapshots[-1].positions > self.positions:
            self.pool.free(self._snapshots.pop().sequences)
        at, group = self._snapshots[-1]
        self.pool.free(self.sequences)
        self.sequences = self.pool.fork(group) if group else self.pool.add(len(self.sequences))
        self.replay = self.positions - at

    def snapshot(self, positions: int) -> None:
        """Forks the sequences, which have read this many positions."""
        if self.pool is None or not positions:
            self._snapshots.append(Snapshot(0, []))
            return
        if len(self._snapshots) > 2:
            self.pool.free(self._snapshots.pop(1).sequences)
        self._snapshots.append(Snapshot(positions, self.pool.fork(self.sequences)))

    def snapshot_due(self, time: int, kept: int) -> int | None:
        """How many of a call's `time` tokens to read before the next snapshot, if one is due."""
        before = max(0, time - max(kept - 1, _DRAFT))
        due = self.recording and self.positions + before - self._snapshots[-1].positions >= _SPACING
        return before if due else None

    def open(self, specs: Specs, rows: int) -> StatePool:
        """Returns the pool, which the first forward makes. Raises a ValueError unless the model fits these rows."""
        if self.interrupted:
            raise ValueError(
                "A forward on this cache failed or was interrupted, so only some of its layers have read the last "
                "tokens. Call cache.reset() and read the whole input again."
            )
        if self.pool is None or not self.positions:
            self.pool = StatePool(specs)
            self.sequences = self.pool.add(rows)
        elif self.pool.specs != specs:
            raise ValueError(
                "This cache was filled by a model of another shape or other cache dtypes. Pass one that this model "
                "returned."
            )
        elif len(self.sequences) != rows:
            raise ValueError(
                f"The cache has {len(self.sequences)} rows and the input {rows}. Use the cache's "
                "batch_repeat_interleave or batch_select_indices first."
            )
        return self.pool

    def with_replay(self, call: Call, embed: Callable[[Tensor], Tensor]) -> Call:
        """All that the sequences have to read for this call."""
        return join([*self._journal.last(self.replay), call], embed) if self._journal and self.replay else call

    def advance(self, call: Call) -> None:
        """Notes that the sequences have read `with_replay(call)`."""
        self.positions, self.replay, self.interrupted = self.positions + call.tokens.shape[1], 0, False
        self._text.append(Call(token_keys(call.tokens), call.real))
        if self._journal is not None and self.recording:
            self._journal.append(Call(call.tokens.clone(), call.real))
        elif self._journal is not None and self.pool is not None:
            self.pool.free(chain(*(snapshot.sequences for snapshot in self._snapshots)))
            self._journal, self._snapshots = None, []
