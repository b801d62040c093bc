"""What a mixer keeps for each sequence. They are tuples, so that specs from two copies of this code compare equal."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..ops.access import CONV, LOG, LOG_PERIOD, PAGE_TOKENS, STATE
from ..ops.numerics import ceil_div
from ..ops.ssd.log import entry_width


class RecurrentSpec(NamedTuple):
    """A state, and the last `conv_width - 1` inputs of each of `convs` convolutions.

    groups: of a Mamba-2 state, which then has a log too (see ops/ssd/log.py). 0 for other recurrences.
    seed: with one, the state is rounded stochastically to float16. Otherwise it is float32.
    """

    state: tuple[int, ...]
    conv_channels: int
    conv_width: int
    convs: int = 1
    groups: int = 0
    seed: int | None = None

    @property
    def narrow(self) -> bool:
        return self.seed is not None

    def dtype(self, column: int, model: torch.dtype) -> torch.dtype:
        """Returns the dtype of one part of a slot, given the model's."""
        return model if column >= CONV else torch.float16 if column == STATE and self.narrow else torch.float32

    def shapes(self) -> dict[int, tuple[int, ...]]:
        """The shape of each part of a slot, by its column in the address table."""
        shapes = {STATE: self.state, **{CONV + i: (self.conv_width - 1, self.conv_channels) for i in range(self.convs)}}
        if self.groups:
            heads, head_dim, size = self.state
            shapes[LOG] = (LOG_PERIOD - 1, entry_width(heads, head_dim, self.groups, size))
        return shapes

    def divided(self, parts: int) -> "RecurrentSpec":
        """One process's share under tensor parallelism."""
        state, groups = (self.state[0] // parts, *self.state[1:]), ceil_div(self.groups, parts)
        return self._replace(state=state, conv_channels=self.conv_channels // parts, groups=groups)


class KeyValueSpec(NamedTuple):
    """An entry of `width` values for each token, or for the last `window`, which counts the query itself.

    source: the layer whose entries this one attends on, if it keeps none of its own.
    scales: with them, the entries are e4m3. The keys are in units of the first, and the values of the second.
    """

    width: int
    window: int | None = None
    source: int | None = None
    scales: tuple[float, float] | None = None

    @property
    def narrow(self) -> bool:
        return self.scales is not None

    def dtype(self, model: torch.dtype) -> torch.dtype:
        return torch.uint8 if self.narrow else model

    def divided(self, parts: int) -> "KeyValueSpec":
        return self._replace(width=self.width // parts)


StateSpec = RecurrentSpec | KeyValueSpec
Specs = dict[int, StateSpec]  # by layer
Homes = Mapping[int, torch.device]  # under a device_map, where each layer runs
Integers = NDArray[np.int64]


def adopted(specs: Specs) -> Specs:
    """The same specs in our classes. A cache of the package may be filled by an export's model, and the reverse."""
    return {layer: (KeyValueSpec if hasattr(spec, "window") else RecurrentSpec)(*spec) for layer, spec in specs.items()}  # type: ignore[arg-type, misc]


def slot_bytes(specs: Specs, dtype: torch.dtype) -> int:
    recurrent = (spec for spec in specs.values() if isinstance(spec, RecurrentSpec))
    return sum(
        math.prod(shape) * spec.dtype(column, dtype).itemsize
        for spec in recurrent
        for column, shape in spec.shapes().items()
    )


def page_bytes(specs: Specs, dtype: torch.dtype) -> int:
    paged = (spec for spec in specs.values() if isinstance(spec, KeyValueSpec) and spec.source is None)
    return PAGE_TOKENS * sum(spec.width * spec.dtype(dtype).itemsize for spec in paged)
