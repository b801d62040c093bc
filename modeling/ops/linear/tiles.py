"""Sorts a pass's tokens into tiles of one adapter each, for the kernels of mixed.py.

An entry of a tile is (adapter << 32) + token, or -1. A tile's entries come first, so an empty one begins with -1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class TileConfig(NamedTuple):
    """Serves passes of up to `tokens`. The fewer they are, the more `splits` of K it takes to occupy the GPU."""

    tokens: float
    rows: int
    splits: int
    BLOCK_K: int
    BLOCK_N: int


CONFIGS = [TileConfig(320, 16, 8, 256, 256), TileConfig(2048, 32, 4, 256, 256), TileConfig(np.inf, 64, 2, 128, 128)]


class Tiles(NamedTuple):
    entries: Tensor
    config: TileConfig
    adapter_of: Tensor  # each token


TILES: ContextVar[Tiles] = ContextVar("tiles")


@contextmanager
def using_tiles(tiles: Tiles) -> Iterator[None]:
    outer = TILES.set(tiles)
    try:
        yield
    finally:
        TILES.reset(outer)


def tile_config(tokens: int) -> TileConfig:
    return next(config for config in CONFIGS if tokens <= config.tokens)


def tile_entries(tokens: int, adapters: int, config: TileConfig) -> int:
    """Returns the entries that suffice however the tokens are divided among this many adapters."""
    return (tokens + min(adapters, tokens) * (config.rows - 1)) // config.rows * config.rows


def read_tiles(metadata: Tensor, tokens: int, adapters: int) -> tuple[Tiles, Tensor]:
    """Returns the tiles that `write_tiles` put at the metadata's start, and what follows them."""
    config = tile_config(tokens)
    sizes = [tile_entries(tokens, adapters, config), tokens, tokens % 2]
    entries, adapter_of, _, rest = metadata.split([*sizes, len(metadata) - sum(sizes)])
    return Tiles(entries, config, adapter_of), rest


def write_tiles(adapter_of: NDArray[np.int64], tokens: int, adapters: int) -> NDArray[np.int64]:
    """`adapter_of` has each token's adapter. The padding after them, up to `tokens`, gets adapter 0, which is none."""
    adapter_of = np.concatenate([adapter_of, np.zeros(tokens - len(adapter_of), dtype=np.int64)])
    config = tile_config(tokens)
    order, gaps = adapter_of.argsort(kind="stable"), -np.bincount(adapter_of) % config.rows
    entries, in_order = np.full(tile_entries(tokens, adapters, config), -1, dtype=np.int64), adapter_of[order]
    entries[np.arange(tokens) + (gaps.cumsum() - gaps)[in_order]] = (in_order << 32) + order
    return np.concatenate([entries, adapter_of, adapter_of[: tokens % 2]])  # an even size keeps the rest aligned
