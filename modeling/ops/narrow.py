"""The rounding of narrow caches: float16 recurrent states, and e4m3 keys and values. narrow_triton.py is its twin.

A state is rounded stochastically, since with rounding to nearest a slow decay or a small update would be lost at every
token. The noise is a hash of the seed, the layer, the sequence's length and the value's place in the state. So a
request's result depends on no other request, and on no random generator.
"""

import torch
from torch import Tensor

from .linear.formats import FLOAT8

LARGEST_FLOAT8, LARGEST_FLOAT16 = 448.0, 65504.0
NOISE_BITS = 13  # the mantissa bits that float16 lacks
# The first is 2^32 over the golden ratio, so its multiples spread evenly. The others are small enough for 63 bits.
MULTIPLIERS = (0x9E3779B1, 0x45D9F3B, 0x2C1B3C6D)
_WORD = 2**32 - 1


def layer_seed(seed: int, layer: int) -> int:
    return (seed * MULTIPLIERS[1] + layer) * MULTIPLIERS[2] & _WORD


def _mixed(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * MULTIPLIERS[1] & _WORD
    return (x ^ x >> 15) * MULTIPLIERS[2] & _WORD


def _noise(index: Tensor, seed: int, lengths: Tensor) -> Tensor:
    """Returns uniform numbers from 0 up to 1."""
    key = _mixed(seed + lengths * MULTIPLIERS[0] & _WORD)
    x = key + index * MULTIPLIERS[0] & _WORD
    return (((x ^ x >> 16) * MULTIPLIERS[1] & _WORD) >> 32 - NOISE_BITS) * 2.0**-NOISE_BITS


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (x - x.detach()) if x.requires_grad else rounded


def narrow_state(states: Tensor, seed: int, lengths: Tensor) -> Tensor:
    """Rounds (rows, ...) to float16, up or down with the probabilities that make the result unbiased."""
    x = states.detach().float().flatten(1).clamp(-LARGEST_FLOAT16, LARGEST_FLOAT16)
    spacing = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(2.0**-14, 2.0**15) * 2.0**-10
    noise = _noise(torch.arange(x.shape[1], device=x.device), seed, lengths[:, None])
    rounded = ((x.abs() / spacing + noise).floor() * spacing).copysign(x)
    return _straight_through(states, rounded.view(states.shape)).half()


def narrow_entries(x: Tensor, scale: float) -> Tensor:
    """Returns x / scale as the nearest values of e4m3, in x's dtype, which holds them exactly."""
    units = x if scale == 1 else x.float() / scale
    rounded = units.detach().clamp(-LARGEST_FLOAT8, LARGEST_FLOAT8).to(FLOAT8).to(x.dtype)
    return _straight_through(units, rounded).to(x.dtype)


def to_codes(entries: Tensor) -> Tensor:
    """A pool holds e4m3 as bytes, since torch can index those on every device."""
    return entries.detach().to(FLOAT8).view(torch.uint8)


def from_codes(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.view(FLOAT8).to(dtype)
