"""What the recurrences share when they read drafts: a tile of a state, and each token's update to it.

A state is R rows of N values, in G groups of rows. In all three recurrences a token does
state[r, n] = state[r, n] * exp(decay[r]) + added[r] * vector[group of r, n], where Mamba-1 multiplies the decay by
rates[r, n]. So an update is 2 R + G N float32 values, in that order. It is all that a draft leaves behind.
"""

from ..access_triton import STATE_AT, address, load_float, logged_tokens, record
from ..narrow_triton import state_address
from ..ssd.forward import log_columns

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

TILE = 2048  # the values of a state that a program holds


@triton.jit
def load_state(
    table: tl.tensor, records: tl.tensor, index: int, group: int, row: tl.tensor, inside: tl.tensor, n: tl.tensor,
    R: tl.constexpr, G: tl.constexpr, N: tl.constexpr, P: tl.constexpr, NARROW: tl.constexpr,
) -> tuple:  # fmt: skip
    """A tile's pointers and values. With P, the rows of a head, it is Mamba-2's and its log is folded in."""
    slot, _, _, past = record(records, index)
    logged = logged_tokens(records, index) if P else 0
    states = state_address(table, NARROW) + slot * R * N + (row[:, None] * N + n[None, :])
    state = load_float(states, inside[:, None] & (n < N)[None, :] & (past > logged))
    if P:
        added, B, decay, width = log_columns(table, slot, 0, row, group * N + n, R // P, P, G, N)
        for j in range(logged):
            fade = tl.exp(load_float(decay + j * width + row // P, inside))
            outer = load_float(added + j * width, inside)[:, None] * load_float(B + j * width, n < N)[None, :]
            state = state * fade[:, None] + outer
    return states, state


@triton.jit
def update_parts(
    pending: tl.tensor, token: tl.tensor, group: int, row: tl.tensor, n: tl.tensor, R: tl.constexpr, G: tl.constexpr,
    N: tl.constexpr,
) -> tuple:  # fmt: skip
    """Pointers to a tile's share of a token's decay, added values and vector."""
    update = address(pending, STATE_AT, tl.float32) + token * (2 * R + G * N)
    return update + row, update + R + row, update + 2 * R + group * N + n
