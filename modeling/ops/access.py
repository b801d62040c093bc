"""The two ways in which an operation finds a layer's state.

`Slots` is for the in-place kernels, on a GPU or a CPU: the tokens of all sequences lie in one row.
`RecurrentRows` and `KeyValueRows` serve everything else: each sequence is a row, and the state is read out of the
pool and written back, so that gradients pass through it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .segments import Segments

# The columns of a sequence's record: its slot, where its new tokens start, their count, the tokens before them, how
# many of those are still in the log (see ssd/log.py), and the tokens, old and new, of the sequences before it.
SLOT, START, COUNT, PAST, LOGGED, EARLIER, COLUMNS = range(7)
# The columns of a layer's row in the address table. A recurrent layer has up to three convolutions from CONV on, and
# then the seed with which a narrow state is rounded.
STATE, LOG, CONV, SEED = 0, 1, 2, 5
ENTRIES, PAGE_TABLE, PAGE_COLUMNS = range(3)
ADDRESSES = 6
PAGE_TOKENS = 64
LOG_PERIOD = 8  # steps between two writes of a Mamba-2 state
MAX_VERIFIED = 16  # tokens of a sequence in a pass over drafts

# From a batch's segments and an initial state, or None for zeros, to the outputs and the final state.
Scan = Callable[[Segments, Tensor | None], tuple[Tensor, Tensor | None]]


def page_size(window: int | None) -> int:
    return min(PAGE_TOKENS, window or PAGE_TOKENS)


class Drafts(NamedTuple):
    """A pass that changes no state. Each sequence reads `width` tokens, of which a commit later takes the first few.

    Each token has a record among the decodes, with its sequence's past. pending: the layer's row of a second address
    table, which says where the pass leaves what the commit needs (see state/pending.py).
    """

    pending: Tensor
    width: int


class Chunk(NamedTuple):
    """A prefill as the host knows it: where its new tokens start in the pass, their count, and the tokens before."""

    start: int
    tokens: int
    past: int


class Slots(NamedTuple):
    """One layer's state, as the kernels see it. A record whose count is 0 is padding and changes nothing.

    table: the layer's row of the address table. A recurrent layer whose addresses are 0 keeps no state.
    decodes: the records (sequences, COLUMNS) of the sequences that decode one token, or None.
    prefills: those of the sequences that read any number of tokens, or None.
    window: of an attention layer. Token p has the cell p % window of its sequence's pages.
    writes: false for a layer that attends on another layer's entries.
    gather: returns the stored entries of the prefills, end to end. It is None where the pass may become a graph, or
        has too few queries to repay that copy.
    chunks: the prefills whose entries `gather` returns.
    narrow: the state is float16, or the entries are e4m3.
    rows: if it is not 0, the layer has a hook, and so holds its tokens as (rows, time). The operation flattens them.
    """

    table: Tensor
    decodes: Tensor | None
    prefills: Tensor | None
    window: int | None = None
    writes: bool = True
    gather: Callable[[], Tensor] | None = None
    drafts: Drafts | None = None
    rows: int = 0
    narrow: bool = False
    chunks: Sequence[Chunk] = ()

    def flattened(self, operation: Callable[..., Tensor], *arguments: object) -> Tensor:
        """Calls `operation` on each tensor as (1, tokens, ...) and the flat slots. Returns (rows, time, ...)."""
        flat = (x.contiguous().flatten(0, 1)[None] if isinstance(x, Tensor) else x for x in arguments)
        return operation(*flat, self._replace(rows=0))[0].unflatten(0, (self.rows, -1))


class Rows(Protocol):
    """Operations on rows want each row's real tokens at its front. `compact` puts them there if they are not."""

    @property
    def segments(self) -> Segments: ...

    @property
    def caching(self) -> bool: ...

    def compact(self, x: Tensor) -> Tensor: ...

    def restore(self, x: Tensor) -> Tensor: ...


class RecurrentRows(Rows, Protocol):
    def advance(self, part: int, scan: Scan) -> Tensor:
        """Runs `scan` from the rows' STATE, or the last inputs of convolution CONV + i, and moves that part on."""


class KeyValueRows(Rows, Protocol):
    @property
    def window(self) -> int | None: ...

    @property
    def past(self) -> tuple[int, ...] | None:
        """How many earlier entries `extend` puts before each row's new ones. None when no row has any."""

    @property
    def past_on_device(self) -> Tensor: ...

    @property
    def weights(self) -> list[tuple[Tensor, int | None]] | None:
        """Collects each layer's attention weights and window, if the caller asked for them."""

    def extend(self, new: Tensor) -> Tensor:
        """Stores the compacted entries (rows, time, width), and returns all that their queries can see."""


Recurrent = Slots | RecurrentRows
KeyValue = Slots | KeyValueRows
