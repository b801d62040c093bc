"""Causal softmax attention on a layer's cache: grouped, differential and latent."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...compat.torch_modules import hooked
from ..access import KeyValue, KeyValueRows, Slots
from ..backends import has_cpu_kernels
from ..linear.resolve import resolve_dense
from ..modules import DifferenceModule
from ..narrow import narrow_entries
from .dense import attention_dense, attention_weights
from .torch_form import attend_one

LARGEST_PROMPT_HEAD = 256  # of the in-place kernel, whose tiles have to fit into shared memory
_FEWEST_EXPANDED = 128  # on a CPU, fewer new tokens do not repay projecting all of MLA's keys and values
_MAX_EXPANDED, _HEADS_AT_ONCE = 2**31, 4  # if the keys and values would take more bytes, a few heads go at a time


Units = tuple[float, float] | None  # of the keys and of the values, where a cache holds them in e4m3


class Settings(NamedTuple):
    scale: float
    dropout: float
    implementation: str
    units: Units = None


def _in_use(units: Units, state: KeyValue) -> Units:
    return units if isinstance(state, Slots) or state.caching else None


def _narrowed(k: Tensor, v: Tensor, units: tuple[float, float], state: KeyValue) -> tuple[Tensor, Tensor]:
    if isinstance(state, Slots):
        from ..narrow_triton import round_entries

        return round_entries(k, v, units)
    return narrow_entries(k, units[0]), narrow_entries(v, units[1])


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def visible(k: Tensor, v: Tensor, state: KeyValue, units: Units = None) -> tuple[Tensor, Tensor]:
    """From the new keys and values (rows, time, heads, size) to the ones that `attention` takes.

    Rows get their earlier entries joined to them. The kernels read and write the pool themselves.
    For a narrow cache the new ones are rounded first, so a token is the same whether it is read now or later.
    """
    if units := _in_use(units, state):
        k, v = _narrowed(k, v, units, state)
    if isinstance(state, Slots):
        return k, v
    if not state.caching:
        return state.compact(k), state.compact(v)
    entries = state.extend(state.compact(torch.cat([k, v], dim=2).flatten(2)))
    keys, values = entries.unflatten(2, (2, *k.shape[2:])).unbind(2)
    return keys, values


def attention(q: Tensor, k: Tensor, v: Tensor, state: KeyValue, settings: Settings) -> Tensor:
    """q (rows, time, heads, size) on the keys and values that `visible` returned."""
    if units := _in_use(settings.units, state):
        return _times(
            attention(q, k, v, state, settings._replace(scale=settings.scale * units[0], units=None)), units[1]
        )
    if isinstance(state, Slots) and state.rows:
        return state.flattened(partial(attention, settings=settings), q, k, v)
    if isinstance(state, Slots) and has_cpu_kernels(q):
        from .cpu import attend_on_cpu

        return attend_on_cpu(q, torch.cat([k, v], dim=2).flatten(2), v.shape[2], v.shape[3], state, settings.scale)
    if isinstance(state, Slots):
        from .step import attention_in_place

        return attention_in_place(q, k, v, state, settings.scale)
    return _attend_rows(q, k, v, state, settings)


def differential_attention(
    q: Tensor, k: Tensor, v: Tensor, difference: DifferenceModule, state: KeyValue, settings: Settings
) -> Tensor:
    """Heads 2p and 2p + 1 score against the two halves of one double-width key, and read one double-width value.

    Padding their queries to [q, 0] and [0, q] makes that ordinary attention, which reads the cache once.
    """
    if isinstance(state, Slots) and state.rows:
        return state.flattened(partial(differential_attention, settings=settings), q, k, v, difference)
    if isinstance(state, Slots) and not has_cpu_kernels(q) and settings.units in (None, (1, 1)):
        from .step import differential_in_place

        return differential_in_place(q, k, v, difference, state, settings.scale)
    first, second = q.unflatten(2, (-1, 2)).unbind(3)
    q = torch.cat([F.pad(first, (0, k.shape[-1])), second], dim=-1).view(*q.shape[:3], -1)
    return difference(attention(q, k, v, state, settings))


def latent_attention(
    q: Tensor, latent: Tensor, rope: Tensor, kv_b_proj: nn.Linear, state: KeyValue, settings: Settings
) -> Tensor:
    """Each head's key is a projection of the latent (the nope part), then `rope`, which all heads share.

    The cache holds the latent and `rope`. For few queries, kv_b_proj is absorbed into the queries and the output, so
    that attention reads the latents alone. For many, projecting all keys and values takes less arithmetic.
    """
    if isinstance(state, Slots) and state.rows:
        return state.flattened(partial(latent_attention, settings=settings), q, latent, rope, kv_b_proj)
    (_, time, heads, size), rank = q.shape, latent.shape[-1]
    nope, unit = size - rope.shape[-1], 1.0
    if units := _in_use(settings.units, state):
        (latent, rope), unit = _narrowed(latent, rope, (units[0], units[0]), state), units[0]
    in_units = settings._replace(scale=settings.scale * unit)

    def expanded(entries: Tensor, taken: slice | None = None) -> tuple[Tensor, Tensor, Tensor]:
        entries = _times(entries, unit)
        if taken is None:
            kv = kv_b_proj(entries[..., :rank])
        else:
            parts = (
                t if t is None else t.unflatten(0, (heads, -1))[taken].flatten(0, 1) for t in _affine(kv_b_proj, q)
            )
            kv = F.linear(entries[..., :rank], *parts)  # type: ignore[arg-type]
        kv = kv.unflatten(-1, (len(range(heads)[taken or slice(None)]), -1))
        return kv[..., :nope], kv[..., nope:], entries[..., rank:]

    def with_rope(k: Tensor, rope: Tensor) -> Tensor:
        return torch.cat([k, rope[:, :, None].expand(-1, -1, heads, -1)], dim=-1)

    def attend_absorbed(attend: Callable[[Tensor], Tensor]) -> Tensor:
        absorbed = _Absorbed(kv_b_proj, q, nope)
        return absorbed.output(_times(attend(torch.cat([absorbed.queries, q[..., nope:]], dim=-1)), unit))

    if isinstance(state, Slots) and has_cpu_kernels(q):
        from .cpu import attend_on_cpu, store_on_cpu

        new, slots = torch.cat([latent, rope], dim=-1), state
        if state.gather is None or state.decodes is not None or time < _FEWEST_EXPANDED:
            return attend_absorbed(lambda queries: attend_on_cpu(queries, new, 1, rank, slots, settings.scale))
        store_on_cpu(new, state)
        k, v, rope = expanded(state.gather())
        entries = torch.cat([with_rope(k, rope).flatten(2), v.flatten(2)], dim=-1)
        return attend_on_cpu(q, entries, heads, v.shape[-1], state, settings.scale, gathered=True)
    if isinstance(state, Slots):
        from .pages import Operands
        from .prefill import attend_gathered, store_prefills
        from .step import attention_in_place

        def on_latents(slots: Slots, count: int) -> Tensor:
            absorbed, rotary = _Absorbed(kv_b_proj, q[:, :count], nope), (q[:, :count, :, nope:], rope[:, :count])
            o = attention_in_place(absorbed.queries, latent[:, :count, None], None, slots, in_units.scale, rotary)
            return absorbed.output(_times(o, unit))

        if state.gather is None:
            return on_latents(state, time)
        store_prefills(latent, rope, state)
        entries, parts = state.gather(), []
        whole = entries.shape[1] * kv_b_proj.out_features * q.itemsize <= _MAX_EXPANDED
        for taken in (
            [slice(None)] if whole else [slice(i, i + _HEADS_AT_ONCE) for i in range(0, heads, _HEADS_AT_ONCE)]
        ):
            k, v, k_rope = expanded(entries, None if whole else taken)
            operands = Operands(q[:, :, taken, :nope], k, v, (q[:, :, taken, nope:], k_rope))
            parts.append(attend_gathered(operands, state, settings.scale))
        o = parts[0] if whole else torch.cat(parts, dim=2)
        if state.decodes is not None:  # their tokens come first
            o[:, : len(state.decodes)] = on_latents(state._replace(prefills=None, gather=None), len(state.decodes))
        return o

    entries = state.compact(torch.cat([latent, rope], dim=-1))
    entries = state.extend(entries) if state.caching else entries
    if _is_decoding(time, state, settings) and not hooked(kv_b_proj):
        keys, rows = entries[:, :, None], state
        return attend_absorbed(lambda queries: _attend_rows(queries, keys, keys[..., :rank], rows, in_units))
    k, v, rope = expanded(entries)
    return _attend_rows(q, with_rope(k, rope), v, state, settings)


def _affine(linear: nn.Linear, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the weight and bias. An adapted or quantised module gives its bias for 0, and the weight beside it."""
    if weight := resolve_dense(linear):
        return weight.data, weight.bias
    answers = linear(torch.eye(linear.in_features + 1, linear.in_features, dtype=like.dtype, device=like.device))
    return (answers[:-1] - answers[-1]).T, answers[-1]


class _Absorbed:
    """kv_b_proj, applied to the queries before attention and to its output after."""

    def __init__(self, kv_b_proj: nn.Linear, q: Tensor, nope: int) -> None:
        matrix, bias = _affine(kv_b_proj, q)
        by_head = matrix.unflatten(0, (q.shape[2], -1))
        self.queries, self._to_value = _by_head(q[..., :nope], by_head[:, :nope]), by_head[:, nope:].mT
        # The keys' bias adds the same to all of a query's scores, so only the values' has an effect.
        self._bias = None if bias is None else bias.view(q.shape[2], -1)[:, nope:]

    def output(self, mixed: Tensor) -> Tensor:
        o = _by_head(mixed, self._to_value)
        return o if self._bias is None else o + self._bias


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    """(rows, time, heads, in) times (heads, in, out)."""
    return torch.bmm(x.flatten(0, 1).transpose(0, 1), weight).transpose(0, 1).unflatten(0, x.shape[:2])


def _is_decoding(time: int, state: KeyValueRows, settings: Settings) -> bool:
    return time == 1 and state.past is not None and state.weights is None and not settings.dropout


def _attend_rows(q: Tensor, k: Tensor, v: Tensor, state: KeyValueRows, settings: Settings) -> Tensor:
    q, segments, past, window = state.compact(q), state.segments, state.past, state.window
    if _is_decoding(q.shape[1], state, settings):
        return attend_one(q, k, v, state.past_on_device + 1, settings.scale)
    if state.weights is not None:
        state.weights.append(
            (attention_weights(q, k, segments, scale=settings.scale, past=past, window=window), window)
        )
    options = {name: value for name, value in settings._asdict().items() if name != "units"}
    return state.restore(attention_dense(q, k, v, segments, past=past, window=window, **options))
