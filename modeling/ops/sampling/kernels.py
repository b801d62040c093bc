"""Sampling without a sort. Each program takes one block of a row, and the next kernel merges the blocks' results.

Top-k and top-p each find their lowest score by a radix search: a pass counts or weighs the tokens by four more bits of
their scores. The search is exact, and takes four passes in bfloat16 and eight in float32. Nothing is summed by
atomics, so a result repeats.

Where no log-probability is wanted, top-p first draws without its cut. That token is also the winner under the cut if
the cut keeps it, which one pass can tell. So only the other rows, about 1 - p of them, are searched and drawn again.
"""

import torch
from torch import Tensor

from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div, power_of_two
from .settings import COLUMNS, MIXERS, NO_TOKEN, Choice, Needs

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

BLOCK = 2048
_DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8}  # of four bits, in which two scores can differ
_TEMPERATURE, _TOP_P, _LOG_MIN_P, _TOP_K, _SEED_LOW, _SEED_HIGH, _POSITION = map(tl.constexpr, range(COLUMNS))
_FIRST_MIXER, _SECOND_MIXER, _NO_TOKEN = map(tl.constexpr, (*MIXERS, NO_TOKEN))
_ONCE, _UNCUT, _AGAIN = map(tl.constexpr, range(3))  # the modes of `_draw`
_COLUMNS, _NEVER = tl.constexpr(COLUMNS), tl.constexpr(float("-inf"))


@triton.jit
def _block(scores: tl.tensor, stride: int, V: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Returns this program's tokens and their scores. Adding 0 makes the two zeros one."""
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(scores + tl.program_id(0).to(tl.int64) * stride + token, token < V, 0.0).to(tl.float32)
    return token, tl.where(token < V, tl.where(x == 0, 0.0, x), _NEVER)


@triton.jit
def _setting(settings: tl.tensor, column: tl.constexpr) -> tl.tensor:
    value = tl.load(settings + column)
    return value.to(tl.float32, bitcast=True) if column < _TOP_K else value


@triton.jit
def _of_blocks(parts: tl.tensor, other: tl.constexpr, SPLITS: tl.constexpr, blocks: tl.constexpr) -> tl.tensor:
    """Loads what each block of this row left in `parts`."""
    block = tl.arange(0, SPLITS)
    return tl.load(parts + tl.program_id(0) * blocks + block, block < blocks, other)


@triton.jit
def _first_highest(values: tl.tensor, tokens: tl.tensor) -> tuple:
    highest = tl.max(values, 0)
    return highest, tl.min(tl.where(values == highest, tokens, 2**31 - 1), 0)


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    """Maps floats to unsigned integers of the same order."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _narrowed(
    search: tl.tensor, digit: int, goal: float, BY_MASS: tl.constexpr, SPLITS: tl.constexpr, blocks: tl.constexpr
) -> tuple:
    """Merges one pass of a search. `search` holds, for each pass, each block's 16 bins and then where the pass began.

    Returns the digits of the lowest key so far, what the keys above them leave of the goal, and the pass's bins.
    """
    at = search + digit * (blocks + 1) * 16
    block, value = tl.arange(0, SPLITS)[:, None], tl.arange(0, 16)
    by_block = tl.load(at + block * 16 + value[None, :], block < blocks, 0.0)
    bins = tl.sum(by_block, 0)
    prefix = tl.load(at + blocks * 16).to(tl.uint32, bitcast=True)
    left = tl.where(digit == 0, goal * tl.sum(bins, 0) if BY_MASS else goal, tl.load(at + blocks * 16 + 1))
    from_top = tl.sum(tl.where(value[None, :] >= value[:, None], bins[None, :], 0.0), 1)
    # Where rounding leaves the goal out of reach, the search takes the lowest bin that holds a token.
    found = tl.maximum(
        tl.max(tl.where((from_top >= left) & (bins > 0), value, 0), 0), tl.min(tl.where(bins > 0, value, 15), 0)
    )
    left -= tl.sum(tl.where(value > found, bins, 0.0), 0)
    return prefix * 16 + found.to(tl.uint32), left, tl.sum(tl.where(value[None, :] == found, by_block, 0.0), 1)


@triton.jit
def _top_k_floor(
    searches: tl.tensor, settings: tl.tensor, DIGITS: tl.constexpr, SPLITS: tl.constexpr, blocks: tl.constexpr
) -> tl.tensor:
    floor, top_k = tl.full((), 0, tl.uint32), _setting(settings, _TOP_K)
    if top_k > 0:
        floor = _narrowed(searches, DIGITS - 1, top_k.to(tl.float32), False, SPLITS, blocks)[0]
    return floor


@triton.jit
def _maxima(
    scores: tl.tensor, stride: int, highest: tl.tensor, tokens: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    token, x = _block(scores, stride, V, BLOCK)
    best, where = _first_highest(tl.where(x == x, x, _NEVER), token)
    part = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(highest + part, best)
    tl.store(tokens + part, tl.where(tl.max((x != x).to(tl.int32), 0) > 0, _NO_TOKEN, where))


@triton.jit(do_not_specialize=["digit", "settings_stride"])
def _search_pass(
    scores: tl.tensor, stride: int, settings: tl.tensor, settings_stride: int, highest: tl.tensor, searches: tl.tensor,
    digit: tl.int32, BY_MASS: tl.constexpr, DIGITS: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
    SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Counts this block's tokens, or with BY_MASS weighs them, by the next digit of their keys."""
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    blocks: tl.constexpr = (V + BLOCK - 1) // BLOCK
    size: tl.constexpr = DIGITS * (blocks + 1) * 16
    settings += tl.program_id(0) * settings_stride
    searches += tl.program_id(0).to(tl.int64) * 2 * size
    search = searches + size if BY_MASS else searches
    goal = _setting(settings, _TOP_P) if BY_MASS else _setting(settings, _TOP_K).to(tl.float32)
    if (goal >= 1) if BY_MASS else (goal == 0):
        return
    token, x = _block(scores, stride, V, BLOCK)
    key, prefix, left = _key(x), tl.full((), 0, tl.uint32), goal
    weight = (token < V).to(tl.float32)
    if BY_MASS:
        weight = tl.exp((x - tl.max(_of_blocks(highest, _NEVER, SPLITS, blocks), 0)) / _setting(settings, _TEMPERATURE))
    if digit > 0:
        prefix, left, _ = _narrowed(search, digit - 1, goal, BY_MASS, SPLITS, blocks)
    elif BY_MASS:  # top-p's goal is a share of what top-k has kept
        floor = _top_k_floor(searches, settings, DIGITS, SPLITS, blocks)
        weight = tl.where(key >> (32 - 4 * DIGITS) >= floor, weight, 0.0)
    value = (key >> (28 - 4 * digit).to(tl.uint32)) - prefix * 16  # above 15 for the keys that begin otherwise
    at = search + digit * (blocks + 1) * 16
    bins, sums = tl.arange(0, 16), tl.zeros((16,), tl.float32)
    for own in tl.static_range(16):
        sums = tl.where(bins == own, tl.sum(tl.where(value == own, weight, 0.0), 0), sums)
    tl.store(at + tl.program_id(1) * 16 + bins, sums)
    if tl.program_id(1) == 0:
        tl.store(at + blocks * 16, prefix.to(tl.float32, bitcast=True))
        tl.store(at + blocks * 16 + 1, left)


@triton.jit
def mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full((), _FIRST_MIXER, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full((), _SECOND_MIXER, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _seeded_noise(settings: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An unlikely token wins by a tiny noise, so a series gives those their digits."""
    position = _setting(settings, _POSITION).to(tl.uint32, bitcast=True)
    first = mixed(_setting(settings, _SEED_LOW).to(tl.uint32, bitcast=True) + mixed(position))
    second = mixed(_setting(settings, _SEED_HIGH).to(tl.uint32, bitcast=True) ^ first)
    bits = mixed(mixed(token.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return tl.where(u < 2.0**-5, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))


@triton.jit(do_not_specialize=["top", "mode", "settings_stride"])
def _draw(
    scores: tl.tensor, stride: int, settings: tl.tensor, settings_stride: int, highest: tl.tensor, searches: tl.tensor,
    noise: tl.tensor, bids: tl.tensor, bidders: tl.tensor, masses: tl.tensor, top_values: tl.tensor,
    top_tokens: tl.tensor, top: int, mode: int, DIGITS: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
    SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Applies the cuts. Leaves the block's best bid, the mass of the tokens that it keeps, and its `top` likeliest."""
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    blocks: tl.constexpr = (V + BLOCK - 1) // BLOCK
    size: tl.constexpr = DIGITS * (blocks + 1) * 16
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(0) * blocks + tl.program_id(1)
    settings += row * settings_stride
    temperature, top_p = _setting(settings, _TEMPERATURE), _setting(settings, _TOP_P)
    if (mode == _AGAIN) & (top_p >= 1):
        return
    token, x = _block(scores, stride, V, BLOCK)
    scaled = (x - tl.max(_of_blocks(highest, _NEVER, SPLITS, blocks), 0)) / tl.where(temperature > 0, temperature, 1.0)
    weight = tl.exp(scaled)
    if temperature > 0:
        key = _key(x) >> (32 - 4 * DIGITS)
        kept = key >= _top_k_floor(searches + row * 2 * size, settings, DIGITS, SPLITS, blocks)
        kept &= scaled >= _setting(settings, _LOG_MIN_P)
        if (top_p < 1) & (mode != _UNCUT):
            floor, left, tied = _narrowed(searches + (row * 2 + 1) * size, DIGITS - 1, top_p, True, SPLITS, blocks)
            ties = (key == floor).to(tl.int32)
            before = tl.sum(tl.where(tl.arange(0, SPLITS) > tl.program_id(1), tied, 0.0), 0)
            before += (tl.sum(ties, 0) - tl.cumsum(ties, 0)) * weight
            kept &= (key > floor) | ((key == floor) & ((before < left) | (before == 0)))
        scaled, weight = tl.where(kept, scaled, _NEVER), tl.where(kept, weight, 0.0)
        drawn = _seeded_noise(settings, token) if noise is None else tl.load(noise + row * V + token, token < V, 1.0)
        bid, bidder = _first_highest(tl.where(kept, scaled - tl.log(drawn), _NEVER), token)
        tl.store(bids + part, bid)
        tl.store(bidders + part, bidder)
    tl.store(masses + part, tl.sum(weight, 0))
    for place in range(top):
        value, where = _first_highest(scaled, token)
        tl.store(top_values + part * top + place, value)
        tl.store(top_tokens + part * top + place, where)
        scaled = tl.where(token == where, _NEVER, scaled)


@triton.jit(do_not_specialize=["settings_stride"])
def _weigh_ahead(
    scores: tl.tensor, stride: int, settings: tl.tensor, settings_stride: int, highest: tl.tensor, searches: tl.tensor,
    bids: tl.tensor, bidders: tl.tensor, ahead: tl.tensor, totals: tl.tensor, DIGITS: tl.constexpr, V: tl.constexpr,
    BLOCK: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the block's weights that top-k keeps, and apart from that those which may rank before the drawn token."""
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    blocks: tl.constexpr = (V + BLOCK - 1) // BLOCK
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(0) * blocks + tl.program_id(1)
    settings += row * settings_stride
    if _setting(settings, _TOP_P) >= 1:
        return
    token, x = _block(scores, stride, V, BLOCK)
    drawn = _first_highest(_of_blocks(bids, _NEVER, SPLITS, blocks), _of_blocks(bidders, 0, SPLITS, blocks))[1]
    own = tl.load(scores + row * stride + drawn, drawn < V, 0.0).to(tl.float32)
    floor = _top_k_floor(searches + row * 2 * DIGITS * (blocks + 1) * 16, settings, DIGITS, SPLITS, blocks)
    weight = tl.exp((x - tl.max(_of_blocks(highest, _NEVER, SPLITS, blocks), 0)) / _setting(settings, _TEMPERATURE))
    tl.store(totals + part, tl.sum(tl.where(_key(x) >> (32 - 4 * DIGITS) >= floor, weight, 0.0), 0))
    tl.store(ahead + part, tl.sum(tl.where((x >= own) & (token != drawn), weight, 0.0), 0))


@triton.jit(do_not_specialize=["settings_stride"])
def _drop_idle_cuts(
    settings: tl.tensor, settings_stride: int, ahead: tl.tensor, totals: tl.tensor, remaining: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Copies a row's settings, with a top-p of 1 if that cut keeps the drawn token beyond any doubt from rounding."""
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    blocks: tl.constexpr = (V + BLOCK - 1) // BLOCK
    settings += tl.program_id(0) * settings_stride
    column, goal = tl.arange(0, 8), _setting(settings, _TOP_P) * tl.sum(_of_blocks(totals, 0.0, SPLITS, blocks), 0)
    idle = tl.sum(_of_blocks(ahead, 0.0, SPLITS, blocks), 0) < 0.9999 * goal
    copied = tl.where(idle & (column == _TOP_P), 0x3F800000, tl.load(settings + column, column < _COLUMNS))
    tl.store(remaining + tl.program_id(0) * _COLUMNS + column, copied, column < _COLUMNS)


@triton.jit(do_not_specialize=["settings_stride"])
def _finish(
    scores: tl.tensor, stride: int, settings: tl.tensor, settings_stride: int, highest: tl.tensor, tokens: tl.tensor,
    bids: tl.tensor, bidders: tl.tensor, masses: tl.tensor, targets: tl.tensor, chosen: tl.tensor, logs: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`logs` gets the token's log-probability, and the log of the mass by which the likeliest are to be divided."""
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    blocks: tl.constexpr = (V + BLOCK - 1) // BLOCK
    row = tl.program_id(0).to(tl.int64)
    temperature = _setting(settings + row * settings_stride, _TEMPERATURE)
    firsts = _of_blocks(tokens, 0, SPLITS, blocks)
    best, token = _first_highest(_of_blocks(highest, _NEVER, SPLITS, blocks), firsts)
    failed = (tl.min(firsts, 0) < 0) | (best == _NEVER) | ((temperature > 0) & (best == -_NEVER))
    if temperature > 0:
        token = _first_highest(_of_blocks(bids, _NEVER, SPLITS, blocks), _of_blocks(bidders, 0, SPLITS, blocks))[1]
    tl.store(chosen + row, tl.where(failed, _NO_TOKEN, token))
    if logs is not None:
        reported = token if targets is None else tl.load(targets + row)
        score = tl.load(scores + row * stride + reported, ~failed, float("nan")).to(tl.float32)
        mass = tl.log(tl.sum(_of_blocks(masses, 0.0, SPLITS, blocks), 0))
        tl.store(logs + 2 * row, (score - best) / tl.where(temperature > 0, temperature, 1.0) - mass)
        tl.store(logs + 2 * row + 1, mass)


def sample_in_triton(
    scores: Tensor, settings: Tensor, needs: Needs, noise: Tensor | None, targets: Tensor | None
) -> Choice:
    (rows, size), digits, top = scores.shape, _DIGITS[scores.dtype], needs.logprobs or 0
    block = min(BLOCK, power_of_two(size))
    blocks = ceil_div(size, block)
    grid, sizes = (rows, blocks), {"V": size, "BLOCK": block, "SPLITS": max(2, power_of_two(blocks)), "overlap": True}

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return scores.new_empty((rows, *shape), dtype=dtype)

    inputs = (scores, scores.stride(0), settings, settings.stride(0), highest := empty(torch.float32, blocks))
    tokens, chosen = empty(torch.int32, blocks), empty(torch.int64)
    launch(_maxima, grid, scores, scores.stride(0), highest, tokens, V=size, BLOCK=block, overlap=True)
    drawn = (highest, tokens, highest)  # greedy rows never read these
    if needs.draws or needs.logprobs is not None:
        searches = empty(torch.float32, 2, digits, blocks + 1, 16)
        drawn = (empty(torch.float32, blocks), empty(torch.int32, blocks), empty(torch.float32, blocks))
        likeliest = [empty(dtype, blocks * max(top, 1)) for dtype in (torch.float32, torch.int64)]

        def search(by_mass: bool) -> None:
            for digit in range(digits):
                launch(_search_pass, grid, *inputs, searches, digit, BY_MASS=by_mass, DIGITS=digits, **sizes)

        def draw(mode: tl.constexpr) -> None:
            launch(_draw, grid, *inputs, searches, noise, *drawn, *likeliest, top, mode.value, DIGITS=digits, **sizes)

        if needs.top_k:
            search(by_mass=False)
        if drawn_first := needs.top_p and needs.logprobs is None:
            draw(_UNCUT)
            sums, remaining = (empty(torch.float32, blocks), drawn[2]), empty(torch.int32, COLUMNS)
            launch(_weigh_ahead, grid, *inputs, searches, *drawn[:2], *sums, DIGITS=digits, **sizes)
            launch(_drop_idle_cuts, (rows,), *inputs[2:4], *sums, remaining, num_warps=1, **sizes)
            inputs = (*inputs[:2], remaining, COLUMNS, highest)
        if needs.top_p:
            search(by_mass=True)
        draw(_AGAIN if drawn_first else _ONCE)
    logs = None if needs.logprobs is None else empty(torch.float32, 2)
    launch(_finish, (rows,), *inputs, tokens, *drawn, targets, chosen, logs, num_warps=1, **sizes)
    if logs is None:
        return Choice(chosen)
    if not top:
        return Choice(chosen, logs[:, :1], chosen.new_empty(rows, 0))
    values, places = likeliest[0].topk(top)
    return Choice(chosen, torch.cat([logs[:, :1], values - logs[:, 1:]], dim=1), likeliest[1].gather(1, places))
