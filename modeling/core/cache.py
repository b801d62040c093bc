"""The one cache of all families."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..layers.state import State
from ..state.journal import Journal, Snapshot

# The name under which generate() passes the cache, and under which outputs hold it, depends on the version.
CACHE_KEY = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class HybridCache(Cache):
    """Recurrent states, rings for windows, latents and keys and values, for real tokens only.

    It takes its shape from the first forward that it is passed to. `copy.deepcopy` gives an independent cache.
    """

    is_hybrid_cache = True  # each exported repo has a class of its own, so isinstance will not do
    is_compileable = False  # True would make generate() compile the model
    is_croppable = True

    def __init__(self, config: Any = None) -> None:
        """`config` is accepted because transformers' caches take one."""
        super().__init__(layers=[])
        self._journal: Journal | None = None
        self.reset()

    def reset(self) -> None:
        """Empties the cache."""
        self._states: dict[int, State] = {}
        self._seen = 0  # positions, padding included
        self._lengths: Tensor | None = None  # (rows,) real tokens in the states
        self._padded = self._packed = False
        self._torn = False  # set while a forward changes the states, so it stays set if that forward fails
        self._holds_beams = False  # the rows are a search's unfinished beams, not the sequences that it returned
        self._sizes: Any = None  # of the model that filled it
        self._table: Any = None  # the fused step's addresses; whatever moves a state clears them
        if self._journal is not None:
            self._journal = None if self._journal.closing else Journal(self._snapshot())

    def __repr__(self) -> str:
        return f"HybridCache(rows={self.batch_size}, positions={self._seen}, bytes={self.nbytes})"

    def __bool__(self) -> bool:
        return self._seen > 0  # the inherited length counts transformers' layers, of which there are none

    def __deepcopy__(self, memo: dict[int, Any]) -> "HybridCache":
        twin = object.__new__(type(self))
        twin.__dict__ = {**vars(self), "layers": []}
        twin._change(torch.clone)
        return twin

    def __copy__(self) -> "HybridCache":
        return self.__deepcopy__({})  # steps write in place, so a copy that shared storage would be corrupted

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_table": None}

    @property
    def nbytes(self) -> int:
        """The memory that the states take."""
        return sum(tensor.nbytes for state in self._states.values() for tensor in state.tensors())

    @property
    def batch_size(self) -> int:
        return -1 if self._lengths is None else len(self._lengths)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The positions read so far, padding included."""
        return self._seen

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self._seen + query_length, 0

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A HybridCache serves hybridlm's models only. Give this model a DynamicCache.")

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keeps these rows, in this order. A row may be named more than once."""
        indices = torch.as_tensor(indices)
        self._change(lambda tensor: tensor[indices.to(tensor.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def activate_past_recording(self, **options: Any) -> None:
        """From here on, `crop` can return to any position."""
        if self._journal is None:
            self._journal = Journal(self._snapshot())
        self._journal.closing = False

    def is_recording_past(self, layer_idx: int = 0) -> bool:
        return self._journal is not None

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last n positions, given -n. A positive number is the length to keep."""
        count = int(tokens_to_remove)
        count = -count if count <= 0 else max(0, self._seen - count)
        if count == 0:
            return
        if count == self._seen:
            return self.reset()
        reach = 0 if self._journal is None else self._seen - self._journal.snapshots[0].seen
        if self._journal is None or count > reach:
            raise ValueError(
                f"Cannot drop {count} positions: a recurrent state can only return to what was recorded, here the "
                f"last {reach}. Call cache.activate_past_recording() before reading them, or keep a copy.deepcopy."
            )
        snapshot = self._journal.rewind(self._seen, count).map(torch.clone)
        self._states = {**self._states, **snapshot.states} if snapshot.seen else {}
        self._lengths = torch.zeros_like(self._lengths) if snapshot.lengths is None else snapshot.lengths  # type: ignore[arg-type]
        self._seen, self._table = self._seen - count, None

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        lengths = None if self._lengths is None else change(self._lengths)
        states = {layer: state.map(change) for layer, state in self._states.items()}
        self._journal = None if self._journal is None else self._journal.map(change)
        self._lengths, self._states, self._table = lengths, states, None

    def _snapshot(self) -> Snapshot:
        overwritten = {layer: state for layer, state in self._states.items() if getattr(state, "window", 1) is not None}
        return Snapshot(self._seen, self._lengths if self._seen else None, overwritten).map(torch.clone)

    def _agrees_with(self, mask: Tensor) -> bool:
        """Whether a mask over the cached positions counts the tokens that were read as real."""
        if self._packed or self._lengths is None:
            return True
        lengths = self._lengths
        for tokens, real in [] if self._journal is None else self._journal.owed_calls():
            lengths = lengths + (tokens.shape[1] if real is None else real.sum(dim=1).to(lengths.device))
        return torch.equal((mask[:, : self._seen] != 0).sum(dim=1).to(lengths.device), lengths)


def as_hybrid(cache: Any) -> HybridCache:
    """Returns `cache` itself. An empty cache of another class becomes a HybridCache, so its owner sees it fill."""
    if getattr(cache, "is_hybrid_cache", False):
        return cache
    name = type(cache).__name__
    if not isinstance(cache, Cache) or "Quantized" in name or getattr(cache, "offloading", False):
        kind = f"An offloaded {name}" if getattr(cache, "offloading", False) else f"A {name}"
        raise ValueError(f"{kind} is not supported as the cache. Pass none, or a HybridCache.")
    if any(_holds_something(layer) for layer in cache.layers):
        raise ValueError(
            f"This {name} is filled, and lacks the states that this model keeps. Pass the cache that this model "
            "returned, or none."
        )
    vars(cache).clear()
    cache.__class__ = HybridCache
    HybridCache.__init__(cache)
    return cache


def _holds_something(layer: Any) -> bool:
    previous = getattr(layer, "has_previous_state", False)
    if any(previous.values()) if isinstance(previous, dict) else previous:
        return True
    return hasattr(layer, "get_seq_length") and int(layer.get_seq_length()) > 0
