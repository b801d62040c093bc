"""The one cache of all families, as transformers and users see it."""

from collections.abc import Sequence
from typing import NoReturn, TypeGuard

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..compat.torch_compile import handle_of
from ..state.cache_rows import CacheRows

# The name under which generate() passes the cache, and under which outputs hold it, depends on the version.
CACHE_KEY = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
CACHE_NAMES = ("past_key_values", "cache", "cache_params")  # Nemotron's own code uses the last
_LAYOUT = 3  # each export has a class of its own, and those with the same number can use each other's caches


class HybridCache(Cache):
    """Recurrent states, and pages of keys and values or latents, for real tokens only.

    It takes its shape from the first forward that it is passed to. `copy.deepcopy` gives an independent cache.
    """

    _hybrid_layout = _LAYOUT
    is_compileable = False  # True would make generate() compile the model
    is_croppable = True

    def __init__(self, config: PreTrainedConfig | None = None) -> None:
        """`config` is accepted because transformers' caches take one."""
        super().__init__(layers=[])
        self._rows, self._handle = CacheRows(), handle_of(self)

    def reset(self) -> None:
        """Empties the cache."""
        recording, self._rows = self._rows.recording, CacheRows()
        if recording:
            self._rows.start_recording()

    def __repr__(self) -> str:
        return f"HybridCache(rows={self.batch_size}, positions={self._rows.positions}, bytes={self.nbytes})"

    def __bool__(self) -> bool:
        return self._rows.positions > 0  # the inherited length counts transformers' layers, of which there are none

    def __deepcopy__(self, memo: dict[int, object]) -> "HybridCache":
        twin = object.__new__(type(self))
        twin.__setstate__({**vars(self), "layers": [], "_rows": self._rows.copy()})
        return twin

    def __copy__(self) -> "HybridCache":
        return self.__deepcopy__({})  # steps write in place, so a copy that shared storage would be corrupted

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__ = {**state, "_handle": handle_of(self)}

    @property
    def nbytes(self) -> int:
        """The memory that the states take."""
        return 0 if self._rows.pool is None else self._rows.pool.nbytes

    @property
    def batch_size(self) -> int:
        return len(self._rows.sequences) or -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The positions read so far, padding included."""
        return self._rows.positions

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self._rows.positions + query_length, 0

    def update(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A HybridCache serves hybridlm's models only. Give this model a DynamicCache.")

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        """Keeps these rows, in this order. A row may be named more than once."""
        if self:
            self._rows.select(np.arange(self.batch_size)[torch.as_tensor(indices).cpu().numpy()].tolist())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self:
            self._rows.select([row for row in range(self.batch_size) for _ in range(repeats)])

    def activate_past_recording(self, **options: object) -> None:
        """From here on, `crop` can return to any position."""
        self._rows.start_recording()

    def is_recording_past(self, layer_idx: int = 0) -> bool:
        return self._rows.recording

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last n positions, given -n. A positive number is the length to keep."""
        count, rows = int(tokens_to_remove), self._rows
        count = -count if count <= 0 else max(0, rows.positions - count)
        if count == 0:
            return
        if count == rows.positions:
            return self.reset()
        if count > rows.recorded:
            raise ValueError(
                f"Cannot drop {count} positions: a recurrent state can only return to what was recorded, here the "
                f"last {rows.recorded}. Call cache.activate_past_recording() before reading them, or keep a "
                "copy.deepcopy."
            )
        rows.roll_back(count)


def rows_of(cache: HybridCache) -> CacheRows:
    """For the runtime, which drives the rows itself."""
    return cache._rows


def cache_handle(cache: HybridCache) -> Tensor:
    return cache._handle


def is_hybrid(cache: object) -> TypeGuard[HybridCache]:
    return getattr(cache, "_hybrid_layout", None) == _LAYOUT


def given_cache(arguments: dict[str, object]) -> Cache | None:
    """Takes the cache out of a call's keyword arguments, under whichever name it has."""
    given = {name: cache for name in CACHE_NAMES if (cache := arguments.pop(name, None)) is not None}
    if len(given) > 1 and any(cache is not next(iter(given.values())) for cache in given.values()):
        raise ValueError(f"{' and '.join(given)} are names of one argument, but hold different caches. Pass one.")
    return next(iter(given.values()), None)


def as_hybrid(cache: Cache) -> HybridCache:
    """Returns `cache` itself. An empty cache of another class becomes a HybridCache, so its owner sees it fill."""
    if is_hybrid(cache):
        return cache
    name = type(cache).__name__
    if not isinstance(cache, Cache) or "Quantized" in name or getattr(cache, "offloading", False):
        kind = f"An offloaded {name}" if getattr(cache, "offloading", False) else f"A {name}"
        raise ValueError(f"{kind} is not supported as the cache. Pass none, or a HybridCache.")
    if any(map(_holds_something, cache.layers)) or (not cache.layers and cache.get_seq_length()):
        raise ValueError(
            f"This {name} is filled, and lacks the states that this model keeps. Pass the cache that this model "
            "returned, or none. Prefix tuning makes such a cache, and cannot adapt recurrent layers: use prompt "
            "tuning or LoRA."
        )
    vars(cache).clear()
    cache.__class__ = HybridCache
    HybridCache.__init__(cache)
    return cache


def _holds_something(layer: object) -> bool:
    previous = getattr(layer, "has_previous_state", False)
    if any(previous.values()) if isinstance(previous, dict) else previous:
        return True
    return hasattr(layer, "get_seq_length") and int(layer.get_seq_length()) > 0
