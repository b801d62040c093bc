"""How many slots and pages a memory budget holds, and how large a pass may be."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from transformers import ContinuousBatchingConfig

from ...ops.access import PAGE_TOKENS
from ...ops.backends import has_kernels
from ...ops.memory import free_bytes
from ...ops.numerics import ceil_div, power_of_two
from ...state.specs import KeyValueSpec, RecurrentSpec, Specs, page_bytes, slot_bytes
from ..buckets import MAX_GRAPH_TOKENS

DEFAULT_REQUESTS, DEFAULT_SHARE = 256, 0.8
_SLOTS_SHARE = 0.7  # of the budget, at most; the rest is for pages
_FEWEST_SNAPSHOTS = 32
_LARGEST_PASS = 16384  # tokens. Each of a few hundred experts then has enough rows to keep the tensor cores busy
_ACTIVATIONS = 24  # in and outside graphs, a token's activations take about this many times its convolution's input


class Budget(NamedTuple):
    """requests: the requests that run at once. slots: theirs and the snapshots'. pages: the most in each page table.

    longest: the tokens that one request can have when it runs alone. tokens: the most in one pass.
    paced: the most in a pass while a caller waits for each next token, unless that is `tokens` too.
    """

    requests: int
    slots: int
    pages: int
    longest: float
    tokens: int
    paced: int | None = None


def _paged(specs: Specs) -> list[KeyValueSpec]:
    return [spec for spec in specs.values() if isinstance(spec, KeyValueSpec) and spec.source is None]


class _Room(NamedTuple):
    """The bytes that one device has to give, and those that a slot and a page take there.

    windows: the most that a slot's windows hold. unbounded: the part of a page that lies outside them.
    """

    memory: float
    slot: int
    page: int
    windows: int
    unbounded: int

    @classmethod
    def of(cls, memory: float, specs: Specs, dtype: torch.dtype) -> "_Room":
        pages = {i: ceil_div(size, PAGE_TOKENS) for i, spec in specs.items() if (size := getattr(spec, "window", 0))}
        windows = sum(count * page_bytes({i: specs[i]}, dtype) for i, count in pages.items())
        unbounded = page_bytes({i: spec for i, spec in specs.items() if i not in pages}, dtype)
        return cls(memory, max(1, slot_bytes(specs, dtype)), max(1, page_bytes(specs, dtype)), windows, unbounded)

    @property
    def slots(self) -> int:
        return int(_SLOTS_SHARE * self.memory // self.slot)

    def pages(self, slots: int) -> int:
        free = self.memory - slots * self.slot
        beside_full_windows = (free - slots * self.windows) // self.unbounded if self.unbounded else -1
        return int(max(free // self.page, beside_full_windows))


def plan_budget(
    config: ContinuousBatchingConfig,
    specs: Specs,
    dtype: torch.dtype,
    device: torch.device,
    expected: int | None,
    homes: Mapping[int, torch.device],
) -> Budget:
    """`expected` is how many will come in all, if that is known. A layer's state lies on its home, or on `device`."""
    share = DEFAULT_SHARE if config.max_memory_percent is None else config.max_memory_percent
    if not 0 < share <= 1:
        raise ValueError(
            f"`max_memory_percent` is {share}. It must be a share of the free memory, above 0 and up to 1."
        )
    page_size = getattr(config, "page_size", config.block_size)
    sizes = {name: getattr(config, name) for name in ("num_blocks", "max_batch_tokens", "max_requests_per_batch")}
    for name, size in {**sizes, "page_size": page_size, "max_queue_size": config.max_queue_size or None}.items():
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"`{name}` is {size!r}. It must be a whole number above 0.")
    tokens = config.max_batch_tokens or MAX_GRAPH_TOKENS
    requests = min(config.max_requests_per_batch or DEFAULT_REQUESTS, expected or tokens, tokens)
    snapshots = max(requests, _FEWEST_SNAPSHOTS) if config.allow_block_sharing else 0
    rooms = [
        _Room.of(
            share * free_bytes(home), {i: spec for i, spec in specs.items() if homes.get(i, device) == home}, dtype
        )
        for home in {homes.get(layer, device) for layer in specs} or {device}
    ]
    slots = min(requests + snapshots, *(room.slots for room in rooms))
    pages = min(room.pages(slots) for room in rooms)
    if slots < 1 or pages < 1:
        memory, each, *_ = min(rooms, key=lambda room: (min(room.slots, 1), room.pages(slots)))
        raise ValueError(
            f"{memory / 2**20:.1f} MiB, which is max_memory_percent={share} of the free memory, do not hold one "
            f"sequence's {each / 2**20:.1f} MiB of state beside its keys and values. Raise it, or free some memory."
        )
    longest: float = pages * PAGE_TOKENS
    if config.num_blocks is not None:
        longest = min(longest, config.num_blocks * page_size)
        pages = ceil_div(int(longest), PAGE_TOKENS)
    if all((spec.window or math.inf) <= longest for spec in _paged(specs)):
        longest = math.inf
    if config.max_batch_tokens or not has_kernels(device):  # a CPU gains nothing from larger passes
        return Budget(min(requests, slots), slots, pages, longest, tokens)
    spare = min(room.memory for room in rooms) * (1 - share) / share
    width = max((spec.conv_channels for spec in specs.values() if isinstance(spec, RecurrentSpec)), default=math.inf)
    fitting = power_of_two(int(spare / (_ACTIVATIONS * width * dtype.itemsize)) + 1) // 2
    return Budget(min(requests, slots), slots, pages, longest, min(max(fitting, tokens), _LARGEST_PASS), tokens)
