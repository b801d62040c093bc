"""What a pass over drafts leaves for its commit, in place of changing the pool. No state is stored for a draft."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.access import ADDRESSES, COLUMNS, CONV, ENTRIES, LOG, STATE
from ..ops.backends import has_cpu_kernels
from ..ops.transfer import Readback
from .sequence import Progress, Sequence
from .specs import Homes, Integers, KeyValueSpec, RecurrentSpec, Specs, StateSpec

Kinds = dict[StateSpec, list[int]]  # the layers that keep each kind of state


class QueuedCommit(NamedTuple):
    """A commit of drafts whose counts have not reached the host. hidden: (sequences, width or 1, hidden)."""

    sequences: list[Sequence]
    hidden: Tensor
    counts: Tensor
    readback: Readback


def update_shape(spec: RecurrentSpec) -> tuple[int, int, int]:
    """The rows, groups and width of a state, as ops/drafts/updates.py sees it."""
    *heads, rows, size = spec.state
    return math.prod(heads) * rows, spec.groups or math.prod(heads), size


def has_rates(spec: RecurrentSpec) -> bool:
    """Mamba-1's state has no heads, and each of its values decays at its own rate."""
    return len(spec.state) == 2


def _part_bytes(spec: StateSpec, tokens: int, itemsize: int) -> dict[int, int]:
    if isinstance(spec, KeyValueSpec):
        return {ENTRIES: tokens * spec.width * itemsize} if spec.source is None else {}
    rows, groups, size = update_shape(spec)
    inputs = {CONV + index: tokens * spec.conv_channels * itemsize for index in range(spec.convs)}
    return {STATE: 4 * tokens * (2 * rows + groups * size), LOG: 4 * rows * size * has_rates(spec), **inputs}


class Pending:
    """Holds each token's update (STATE), convolution inputs (CONV) or entry, and Mamba-1's rates (LOG).

    commit: the last commit, by whose counts the sequences' lengths lag behind until `synchronize`.
    """

    def __init__(self, specs: Specs) -> None:
        self._specs, self._tokens, self._memory = specs, 0, list[Tensor]()
        self._table = np.zeros((max(specs, default=0) + 1, ADDRESSES), dtype=np.int64)
        self.commit: QueuedCommit | None = None

    def synchronize(self) -> None:
        """Moves the sequences on by the last commit, and waits for its counts if they are not here yet."""
        commit, self.commit = self.commit, None
        if commit is not None:
            outputs, width = commit.hidden.flatten(0, 1), commit.hidden.shape[1]
            for row, (sequence, count) in enumerate(zip(commit.sequences, commit.readback.result().tolist())):
                if count:
                    output = (outputs, row * width + min(count, width) - 1)
                    sequence.progress = Progress(sequence.length + count, 0, output)

    def addresses(self, tokens: int, like: Tensor, homes: Homes) -> Integers:
        """Returns an address table with room for this many tokens. Making more room discards what is pending."""
        if tokens > self._tokens:
            self._tokens, self._memory = tokens, []
            for layer, spec in self._specs.items():
                for column, size in _part_bytes(spec, tokens, like.itemsize).items():
                    self._memory.append(torch.empty(size, dtype=torch.uint8, device=homes.get(layer, like.device)))
                    self._table[layer, column] = self._memory[-1].data_ptr()
        return self._table


def commit_pending(kinds: Kinds, dtype: torch.dtype, counts: Tensor, metadata: Tensor) -> Tensor:
    """Applies each sequence's first counts[i] updates. It returns the counts only because a graph has an output.

    metadata: the rows of the pool's table for the layers of `kinds`, those of the pending table, and the records.
    """
    like, sizes = counts.new_empty(1, dtype=dtype), [len(layers) for layers in kinds.values()]
    if has_cpu_kernels(like):
        from ..ops.drafts.cpu import commit_entries, commit_histories, commit_states
    else:
        from ..ops.drafts.commit import commit_entries, commit_histories, commit_states
    tables, records = metadata.tensor_split([2 * sum(sizes) * ADDRESSES])
    for spec, (table, pending) in zip(kinds, tables.view(2, -1, ADDRESSES).split(sizes, dim=1)):
        layers = (table, pending, records.view(-1, COLUMNS), counts)
        narrow: dict = {"narrow": True} if spec.narrow else {}  # the CPU's kernels never get a narrow cache
        if isinstance(spec, KeyValueSpec):
            commit_entries(like, *layers, spec.width, spec.window, **narrow)
        else:
            commit_states(*layers, *update_shape(spec), spec.state[1] if spec.groups else 0, has_rates(spec), **narrow)
            commit_histories(like, *layers, spec.convs, spec.conv_channels, spec.conv_width)
    return counts


def layers_by_kind(specs: Specs, homes: Homes) -> dict[torch.device | None, Kinds]:
    """Groups the layers that keep something by their device under a device_map, and then by what they keep."""
    groups: dict[torch.device | None, Kinds] = {}
    for layer, spec in specs.items():
        if not isinstance(spec, KeyValueSpec) or spec.source is None:
            groups.setdefault(homes.get(layer), {}).setdefault(spec, []).append(layer)
    return groups
