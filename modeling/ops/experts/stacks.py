"""Resolves one projection of all of a layer's experts to a stacked `Weight`."""

import math
import weakref
from collections.abc import Sequence
from itertools import chain, repeat
from operator import attrgetter

import torch
from torch import Tensor, nn

from ...compat.bitsandbytes import four_bit_tensors
from ...compat.peft_layers import Adapter, Factors, plain_loras
from ...compat.torch_modules import all_plain, parameter_of_each
from ..linear.formats import BITSANDBYTES, DENSE, Format
from ..linear.resolve import resolve_lora, resolve_weight
from ..linear.weight import Lora, Weight, dense_stack
from ..numerics import needs_grad
from ..transfer import upload

_TRAITS = attrgetter("__class__", "dtype", "shape", "device")
_Tables = dict[str, tuple[list[int], Tensor]]
# A graph reads a pointer table, so the table lives for as long as its experts do and their addresses hold.
_TABLES: weakref.WeakKeyDictionary[nn.Module, _Tables] = weakref.WeakKeyDictionary()


def resolve_stacked(data: Tensor, adapter: Adapter | None) -> Weight | None:
    """Resolves a parameter (experts, N, K) with its entry of `stacked_loras`."""
    lora = adapter and resolve_lora(adapter)
    if type(data) is not nn.Parameter or (adapter and lora is None):
        return None
    return dense_stack(data, lora and stacked_lora([(lora.A.data, lora.B.data, lora.scale)], len(data)))


def stacked_lora(adapters: Sequence[Factors], experts: int) -> Lora:
    """Views PEFT's factors as stacks. Several adapters become one, whose rank is the sum of theirs."""
    As = [A.unflatten(0, (experts, -1)) for A, _, _ in adapters]
    Bs = [B.unflatten(1, (-1, experts)).permute(2, 0, 1) for _, B, _ in adapters]
    if len(adapters) == 1:
        return Lora(dense_stack(As[0]), dense_stack(Bs[0]), adapters[0][2], 0.0)
    scaled = [B * scale for B, (_, _, scale) in zip(Bs, adapters)]
    return Lora(dense_stack(torch.cat(As, 1)), dense_stack(torch.cat(scaled, 2)), 1.0, 0.0)


def resolve_separate(owner: nn.Module, name: str, modules: Sequence[nn.Module]) -> Weight | None:
    """Resolves the projection `name` of separate experts, if its modules are frozen, alike and without a bias.

    A training step asks this of thousands of experts. So only the first is resolved, and the others are compared with
    it, one attribute of all modules at a time.
    """
    first = resolve_weight(modules[0], with_dropout=True)
    if first is None or not first.readable:
        return None
    try:
        bases, factors = plain_loras(modules) or ((), [])
        tensors = _tensors_of_each(bases, first.format)
    except KeyError:  # a module lacks a child or a parameter that the first has
        return None
    if not tensors or needs_grad(*tensors[0]) or not _fit_one_table(tensors + factors):
        return None
    tables = _TABLES.setdefault(owner, {})
    stack = _with_table(first, tensors, tables, name)
    if (lora := first.lora) is None:
        return stack
    As, Bs = factors
    if needs_grad(*As, *Bs):
        A, B = dense_stack(torch.stack(As)), dense_stack(torch.stack(Bs))
    else:
        A, B = _with_table(lora.A, [As], tables, f"{name}.A"), _with_table(lora.B, [Bs], tables, f"{name}.B")
    return stack._replace(lora=Lora(A, B, lora.scale, lora.dropout))


def _tensors_of_each(modules: Sequence[nn.Module], format: Format) -> list[list[Tensor]] | None:
    """Returns a list of all modules' data, and then one for each of their scales."""
    if not all_plain(modules) or set(parameter_of_each(modules, "bias")) != {None}:
        return None
    if format is BITSANDBYTES:
        return found[0] if (found := four_bit_tensors(modules)) else None
    if format is not DENSE and list(map(attrgetter("form"), modules)).count(format) < len(modules):
        return None
    return [parameter_of_each(modules, name) for name in format.parts if name]


def _fit_one_table(tensors: list[list[Tensor]]) -> bool:
    """Whether each list's tensors differ only in their values, and all lie on one device at multiples of 16 bytes."""
    if not all(len(set(map(_TRAITS, each))) == 1 and all(map(Tensor.is_contiguous, each)) for each in tensors):
        return False
    if len({each[0].device for each in tensors}) > 1:
        return False
    return tensors[0][0].is_cpu or math.gcd(16, *map(Tensor.data_ptr, chain.from_iterable(tensors))) == 16


def _with_table(first: Weight, tensors: list[list[Tensor]], tables: _Tables, key: str) -> Weight:
    def table() -> Tensor:
        addresses = list(map(Tensor.data_ptr, chain.from_iterable(zip(*tensors))))
        if key not in tables or tables[key][0] != addresses:
            tables[key] = addresses, upload(addresses, first.data.device).view(-1, len(tensors))
        return tables[key][1]

    # With gradients the addresses are read at each use, since FSDP moves weights between the forward and backward pass.
    current = table if torch.is_grad_enabled() else repeat(table()).__next__
    return first._replace(experts=len(tensors[0]), table=current)
