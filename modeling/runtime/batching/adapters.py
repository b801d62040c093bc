"""Finds the adapters that can share a pass, and makes the one model in which each token names its own."""

import weakref
from collections import Counter
from typing import NamedTuple, cast

from torch import nn

from ...compat.peft_layers import applies, base_of, is_adapter_layer, is_lora_layer, loras_under, with_adapter
from ...layers.experts import ExpertList, Experts, stacked_up_name
from ...layers.mixed_experts import MixedExperts, stacks_of
from ...layers.mla import MLA
from ...ops.backends import has_triton_steps, say_once
from ...ops.linear.entry import MixedLinear
from ...ops.linear.factors import Factors, can_mix, tabulate
from ...ops.linear.resolve import resolve_lora
from ...ops.linear.weight import Lora
from ..ends import Ends, LanguageModel
from ..layer_loop import Decoder, roots
from ..resolved import ResolvedModel
from ..runner import ModelRunner
from ..watch import walk

BASE = "__base__"  # PEFT's name for no adapter
_DOWN = "down_proj"
_Loras = dict[tuple[nn.Module, str], Lora]  # by their layers and the parameters that they change


class _Decoders(NamedTuple):
    """Both share the model's weights. `bare` has no adapter, and `mixed` those of `rows`."""

    rows: dict[str | None, int]
    bare: Decoder
    mixed: Decoder


# They last as long as the model is unchanged, so that a later manager finds their graphs.
_DECODERS = weakref.WeakKeyDictionary[ResolvedModel, _Decoders]()


class Mixture(NamedTuple):
    """rows: the number by which a token names each adapter that can share a pass. None stands for the active ones, and
    0 for no adapter.
    """

    rows: dict[str | None, int]
    bare: ModelRunner
    mixed: ModelRunner

    @classmethod
    def of(cls, model: LanguageModel, own: ModelRunner) -> "Mixture | None":
        """Returns None where all adapters take turns. `own` is the runner of the model as it is."""
        assert own.ends is not None
        configs, like = getattr(model, "peft_config", {}), own.ends.like
        if not (configs and own.is_whole and has_triton_steps(like) and own.works_in_place(like, False)):
            return None
        if own.ends.observed or not any(map(is_adapter_layer, walk(roots(own.model)))):
            return None
        try:
            ends = Ends.of(cast(LanguageModel, with_adapter(cast(nn.Module, model), None)))
        except ValueError:  # no request can name an adapter
            return None
        outer = list(filter(is_adapter_layer, walk([model.get_input_embeddings(), model.get_output_embeddings()])))
        if own.resolved not in _DECODERS:
            _DECODERS[own.resolved] = _decoders(own.model, [None, *configs])
        rows, bare, mixed = _DECODERS[own.resolved]
        count, kinds = max(rows.values()) + 1, {name: config.peft_type for name, config in configs.items()}
        if set(kinds.values()) != {"LORA"}:  # other methods need not keep their tensors where `applies` looks
            rows = {name: row for name, row in rows.items() if kinds.get(name) == "LORA"}
        rows = {name: row for name, row in rows.items() if not any(applies(layer, name) for layer in outer)}
        if len(configs) > 1 and (apart := [name for name in configs if name not in rows]):
            say_once(
                f"requests for the adapters {', '.join(map(repr, apart))} take turns with all others, which is slower. "
                "Only plain LoRA of one dtype shares a pass, and not on kv_b_proj, separate experts, the embedding or "
                "the head."
            )
        return cls(rows | {BASE: 0}, ModelRunner(bare, ends), ModelRunner(mixed, ends, adapters=count))


def _decoders(decoder: Decoder, names: list[str | None]) -> _Decoders:
    modules = walk(roots(decoder))
    wrapped = {part for module in modules if is_adapter_layer(module) for part in walk([module])[1:]}
    layers = [module for module in modules if is_adapter_layer(module) and module not in wrapped]
    # These projections do not read a pass's tokens: separate experts read their own, and kv_b_proj reads the cache.
    others = [m.kv_b_proj if isinstance(m, MLA) else m for m in modules if isinstance(m, (MLA, ExpertList))]
    barred = set(walk(others))
    found = {name: loras for name in names if (loras := _loras(layers, barred, name)) is not None}
    dtypes = {name: {lora.A.data.dtype for lora in loras.values()} for name, loras in found.items()}
    usual = {dtype for dtype, _ in Counter(d for own in dtypes.values() for d in own).most_common(1)}
    numbers: dict[tuple[int, ...], int] = {(): 0}  # the active adapter shares its number with its name
    rows, by_row = dict[str | None, int](), {0: _Loras()}
    for name, loras in found.items():
        if dtypes[name] <= usual:
            rows[name] = numbers.setdefault(tuple(id(lora.A.data) for lora in loras.values()), len(numbers))
            by_row[rows[name]] = loras

    def factors(layer: nn.Module, parameter: str, experts: int = 1) -> Factors | None:
        own = [loras.get((layer, parameter)) for loras in by_row.values()]
        return tabulate(own, experts) if any(own) else None

    def stand_in(layer: nn.Module) -> nn.Module | None:
        if layer not in adapted:
            return None
        if is_lora_layer(layer):
            return MixedLinear(base_of(layer), cast(Factors, factors(layer, "weight")))
        base = cast(Experts, layer.get_base_layer())  # type: ignore[operator]
        return MixedExperts(base, *(factors(layer, name, base.count) for name in (stacked_up_name(base.names), _DOWN)))

    adapted = {layer for loras in by_row.values() for layer, _ in loras}
    bare, mixed = with_adapter(cast(nn.Module, decoder), None), with_adapter(cast(nn.Module, decoder), None, stand_in)
    return _Decoders(rows | {BASE: 0}, cast(Decoder, bare), cast(Decoder, mixed))


def _loras(layers: list[nn.Module], barred: set[nn.Module], name: str | None) -> _Loras | None:
    """Returns what an adapter adds to each layer, or None if the kernels cannot express all of it."""
    loras = _Loras()
    for layer in layers:
        if any(applies(part, name) for part in walk([layer]) if is_adapter_layer(part)):
            found = None if layer in barred else loras_under(layer, name)
            if not (found and found[1] and (is_lora_layer(layer) or stacks_of(found[0]))):
                return None
            for parameter, adapter in found[1].items():
                if not (lora := resolve_lora(adapter)) or not can_mix(lora):
                    return None
                loras[layer, parameter] = lora
    return loras
