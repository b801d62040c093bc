"""What both forms of the sampling operation take and return."""

import math
import struct
from typing import NamedTuple

from torch import Tensor

# The columns of a row's settings, which are int32. The first three hold the bits of a float32.
TEMPERATURE, TOP_P, LOG_MIN_P, TOP_K, SEED_LOW, SEED_HIGH, POSITION, COLUMNS = range(8)
NO_TOKEN = -1  # is chosen where the scores hold NaN or allow no token
MIXERS = (0x7FEB352D, 0x846CA68B)  # the multipliers of a 32-bit hash with a low bias, which makes the seeded noise


def pack_settings(temperature: float, top_k: int, top_p: float, min_p: float, seed: int) -> tuple[int, ...]:
    """Returns a row's columns before POSITION. A temperature of 0 is greedy, and a top_k of 0 cuts nothing."""
    if not temperature:
        top_k, top_p, min_p = 0, 1.0, 0.0
    floats = (temperature and max(temperature, 1e-30), top_p, math.log(min_p) if min_p else -math.inf)
    return struct.unpack("<6i", struct.pack("<3fiQ", *floats, min(top_k, 2**31 - 1), seed))


class Needs(NamedTuple):
    """Says what any row asks for, so that the other passes over the vocabulary can be left out.

    logprobs: how many of the likeliest tokens to report beside the chosen one. None reports nothing.
    """

    draws: bool = False
    top_k: bool = False
    top_p: bool = False
    logprobs: int | None = None


class Choice(NamedTuple):
    """logprobs: (rows, 1 + top), of the token and then of `top_tokens` (rows, top), the likeliest first."""

    tokens: Tensor
    logprobs: Tensor | None = None
    top_tokens: Tensor | None = None
