"""A layer's quantised experts in two tensors, so that neither a pass nor an adapter handles a module for each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat.bitsandbytes import FourBit, four_bit_parts
from ..compat.peft_layers import Factors
from ..compat.torch_modules import hooked, tensors
from ..ops.activation.entry import activate
from ..ops.experts.entry import experts_of_stacks, one_by_one, readable_stacks
from ..ops.experts.stacks import stacked_lora
from ..ops.linear.formats import Format
from ..ops.linear.resolve import resolve_weight
from ..ops.linear.weight import Lora, Weight, dense_stack
from ..ops.numerics import ceil_div
from ..ops.transfer import upload
from .experts import ExpertList, stacked_projections, with_own_storage
from .mlp import MLP
from .quantised import QuantisedLinear, dtype_after

_ALIGNMENT = 128  # bytes. The kernels need 16, and read whole cache lines.
_Parts = dict[str, Tensor]


@dataclass(frozen=True)
class _Quantised:
    """The settings of a QuantisedLinear, as `FourBit` has those of bitsandbytes' layer."""

    N: int
    K: int
    dtype: torch.dtype
    form: Format
    rounds: bool

    def build(self, parts: _Parts) -> nn.Module:
        like = nn.Linear(self.K, self.N, bias=False, device="meta", dtype=self.dtype)
        layer = QuantisedLinear(like, self.form, {name: parts[name] for name in self.form.parts if name}, self.rounds)
        for name in (name for name in parts if name not in self.form.parts):
            layer.register_buffer(name, parts[name])
        return layer


def _describe(module: nn.Module) -> tuple[_Quantised | FourBit, _Parts] | None:
    """Returns a projection's settings and tensors, beginning with those of its `Weight`."""
    if hooked(module) or getattr(module, "bias", None) is not None:
        return None
    if type(module) is not QuantisedLinear:
        return four_bit_parts(module)
    if module.form.block_bytes:  # a GGUF file stays memory-mapped
        return None
    settings = _Quantised(
        module.out_features, module.in_features, module.compute_dtype, module.form, module.rounds_inputs
    )
    return settings, module.stored().named_tensors() | dict(module.named_buffers())


@dataclass(frozen=True)
class _Projection:
    """Says where one projection lies in each row of the parameter `stack`.

    places: each tensor's first and last byte, dtype and shape.
    like: the `Weight` without its tensors, or None if no kernel reads it. It has `scales` tensors beside the codes.
    """

    stack: str
    settings: _Quantised | FourBit
    places: dict[str, tuple[slice, torch.dtype, torch.Size]]
    like: Weight | None
    scales: int

    def parts(self, row: Tensor) -> _Parts:
        return {name: row[span].view(dtype).view(shape) for name, (span, dtype, shape) in self.places.items()}


class QuantisedExperts(nn.Module):
    """Its frozen parameters have the names of those of `Experts`, so that the same `target_parameters` find them.

    Each is (experts, bytes). A row holds one expert's codes and scales as its checkpoint has them, so no cast of the
    model changes them. A state dict has views of those, under the checkpoint's names.
    """

    def __init__(self, experts: ExpertList, described: dict[str, list[tuple[_Quantised | FourBit, _Parts]]]) -> None:
        super().__init__()
        first = cast(MLP, experts[0])
        self.count, self.activation, self.names = len(experts), first.activation, first.names
        self.projections: dict[str, _Projection] = {}
        # A graph reads a pointer table, so the table lives for as long as the address of its stack holds.
        self._tables: dict[str, tuple[object, list[Tensor]]] = {}
        for stack, names in stacked_projections(self.names).items():
            end = 0
            for name in names:
                (settings, parts), places = described[name][0], {}
                for key, part in parts.items():
                    places[key] = slice(end, end + part.nbytes), part.dtype, part.shape
                    end += ceil_div(part.nbytes, _ALIGNMENT) * _ALIGNMENT
                like = resolve_weight(first.get_submodule(name))
                hollow = like and like._replace(data=torch.empty(0), scales=(), experts=self.count)
                self.projections[name] = _Projection(stack, settings, places, hollow, len(like.scales) if like else 0)
            rows = next(first.parameters()).data.new_zeros(self.count, end, dtype=torch.uint8)
            for name in () if rows.is_meta else names:
                for row, (_, parts) in zip(rows, described[name]):
                    for key, place in self.projections[name].parts(row).items():
                        place.copy_(parts[key].detach())
            self.register_parameter(stack, nn.Parameter(rows, requires_grad=False))
        self.compute_dtype = self.projections[self.names[0]].settings.dtype
        self.rounds_inputs = any(getattr(module, "rounds_inputs", False) for module in first.children())
        self.weight_count = sum(2 * p.nbytes if self.in_four_bits else p.numel() for p in experts.parameters())
        self.train(experts.training)

    @classmethod
    def of(cls, experts: ExpertList) -> "QuantisedExperts | None":
        """Returns a stacked copy, unless the experts differ in more than their values, or one has a hook or a bias."""
        if (mlps := experts.plain_mlps()) is None:
            return None
        described, devices = {}, set()
        for name in experts.names:
            described[name] = found = list(filter(None, (_describe(mlp.get_submodule(name)) for mlp in mlps)))
            kinds = {(own, *((key, t.dtype, t.shape) for key, t in parts.items())) for own, parts in found}
            if len(found) < len(mlps) or len(kinds) > 1:
                return None
            devices |= {part.device for _, parts in found for part in parts.values()}
        return cls(experts, described) if len(devices) == 1 and not tensors([experts, *mlps]) else None

    @property
    def in_four_bits(self) -> bool:
        """Whether bitsandbytes quantised them."""
        return isinstance(self.projections[self.names[0]].settings, FourBit)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantisedExperts":
        self.compute_dtype = dtype_after(fn, self.compute_dtype)
        return super()._apply(fn, recurse)

    def requires_grad_(self, requires_grad: bool = True) -> "QuantisedExperts":
        return self

    def hollow(self, stack: str) -> Tensor:
        """Returns a tensor without values, of the shape, dtype and device that the parameter has in `Experts`."""
        held = [own.settings for own in self.projections.values() if own.stack == stack]
        one = getattr(self, stack).new_empty((), dtype=self.compute_dtype)
        return one.expand(self.count, sum(own.N for own in held), held[0].K)

    def _parts(self, name: str, expert: int) -> _Parts:
        own = self.projections[name]
        return own.parts(getattr(self, own.stack).detach()[expert])

    def _apart(self, name: str, expert: int) -> _Parts:
        return {key: with_own_storage(part) for key, part in self._parts(name, expert).items()}

    def _module(self, name: str, parts: _Parts) -> nn.Module:
        module = self.projections[name].settings.build(parts)
        if isinstance(module, QuantisedLinear):
            module.rounds_inputs &= self.rounds_inputs
            module.compute_dtype = self.compute_dtype
        return module

    def separate(self) -> ExpertList:
        """Returns the same experts as separate MLPs, which share this module's memory."""
        down = self.projections[self.names[-1]].settings
        with torch.device("meta"):
            mlps = [MLP(down.N, down.K, self.activation, self.names) for _ in range(self.count)]
        for expert, mlp in enumerate(mlps):
            for name in self.names:
                mlp.add_module(name, self._module(name, self._apart(name, expert)))
        return ExpertList(mlps).train(self.training)

    def _located(self, name: str) -> list[Tensor]:
        """Returns the pointer table, and a stand-in for the codes and each scale, of which kernels read only the dtype.

        Views in their place would keep a stack's memory after it has been moved or offloaded.
        """
        own = self.projections[name]
        rows = getattr(self, own.stack)
        place = rows.device, (first := rows.data_ptr())
        if name not in self._tables or self._tables[name][0] != place:
            spans, dtypes, _ = zip(*list(own.places.values())[: 1 + own.scales])
            addresses = [first + expert * rows.stride(0) + span.start for expert in range(self.count) for span in spans]
            table = upload(addresses, rows.device).view(self.count, -1)
            self._tables[name] = place, [table, *(table.new_empty(1, dtype=dtype) for dtype in dtypes)]
        return self._tables[name][1]

    def _table(self, name: str) -> Tensor:
        return self._located(name)[0]

    def stacks(self, loras: dict[str, Lora] | None = None) -> list[Weight] | None:
        """Returns a stacked `Weight` for each projection, or None if no kernel reads them."""
        stacks = []
        for name, own in self.projections.items():
            if (like := own.like) is None:
                return None
            _, data, *scales = self._located(name)  # the table cannot be uploaded while a graph is captured
            stacks.append(
                like._replace(
                    data=data, scales=tuple(scales), lora=(loras or {}).get(name), table=partial(self._table, name),
                    rounds=like.rounds and self.rounds_inputs,
                )
            )  # fmt: skip
        return stacks

    def _loras(self, adapters: Sequence[tuple[str, Factors]]) -> dict[str, Lora]:
        """A gate and an up projection share their A, and each has its rows of B."""
        loras = {}
        for stack, names in stacked_projections(self.names).items():
            if factors := [own for target, own in adapters if target == stack]:
                lora = stacked_lora(factors, self.count)
                Bs = lora.B.data.chunk(len(names), 1) if len(names) > 1 else [lora.B.data]
                loras.update({name: lora._replace(B=dense_stack(B)) for name, B in zip(names, Bs)})
        return loras

    @torch.compiler.disable
    def forward(
        self, x: Tensor, chosen: Tensor, weights: Tensor, adapters: Sequence[tuple[str, Factors]] = ()
    ) -> Tensor:
        """adapters: the LoRA factors that are on, each with the name of its parameter."""
        loras = self._loras(adapters)
        if stacks := readable_stacks(x, chosen, partial(self.stacks, loras)):
            return experts_of_stacks(x, chosen, weights, stacks, self.activation)
        # Indexing a trained factor would make a gradient of all the experts' size for each expert.
        factors = {name: (lora.A.data.unbind(), lora.B.data.unbind(), lora.scale) for name, lora in loras.items()}

        def project(name: str, expert: int, rows: Tensor) -> Tensor:
            y = self._module(name, self._parts(name, expert))(rows)
            if name not in factors:
                return y
            As, Bs, scale = factors[name]
            return (y + scale * F.linear(F.linear(rows.to(As[expert].dtype), As[expert]), Bs[expert])).to(y.dtype)

        def run(expert: int, tokens: Tensor, rows: Tensor) -> Tensor | None:
            if not len(rows):
                return None
            gate, *up = (project(name, expert, tokens[rows]) for name in self.names[:-1])
            return project(self.names[-1], expert, activate(gate, up[0] if up else None, self.activation))

        return one_by_one(x, chosen, weights, self.count, run)

    @torch.no_grad()
    def add(self, stack: str, factors: Factors) -> None:
        """Adds an adapter's product to bitsandbytes' weights, and rounds them again, as PEFT does for a projection."""
        if not self.in_four_bits:
            raise ValueError("An adapter cannot be added to these quantised experts. Call model.dequantize() first.")
        if not all(factor.isfinite().all() for factor in factors[:2]) or not math.isfinite(factors[2]):
            raise ValueError("The adapter holds NaN or infinity, so it is not merged. Use an earlier checkpoint.")
        for name, lora in self._loras([(stack, factors)]).items():
            for expert, (A, B) in enumerate(zip(lora.A.data, lora.B.data)):
                settings = cast(FourBit, self.projections[name].settings)
                settings.add(self._parts(name, expert), lora.scale * (B.float() @ A.float()))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for expert, name in product(range(self.count), self.names):
            parts = self._apart(name, expert)
            stored = self._module(name, parts).state_dict() if self.in_four_bits else parts
            destination.update({f"{prefix}{expert}.{name}.{key}": tensor for key, tensor in stored.items()})

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, object],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Copies into the stacks, even with `assign`."""
        own = {name.removeprefix(prefix): tensor for name, tensor in state_dict.items() if name.startswith(prefix)}
        try:
            report = self.separate().load_state_dict(own, strict=False)
        except RuntimeError as error:
            errors.append(f"In {prefix[:-1]}: {error}")
            return
        if own:
            torch.autograd.graph.increment_version(list(self.parameters()))
        missing.extend(prefix + name for name in report.missing_keys)
        unexpected.extend(prefix + name for name in report.unexpected_keys)

    def extra_repr(self) -> str:
        settings = self.projections[self.names[0]].settings
        return f"{self.count} experts, {settings.quant_type if isinstance(settings, FourBit) else settings.form.name}"
