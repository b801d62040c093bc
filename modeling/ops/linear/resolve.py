"""Resolves a projection module to the `Weight` that its call multiplies by. A module that does not resolve is called.

Nothing is cached: a module may change between any two calls, and a check for that would cost as much as resolving.
"""

from torch import nn

from ...compat.bitsandbytes import four_bit_tensors
from ...compat.peft_layers import Adapter, plain_lora
from ...compat.torch_modules import hooked, linear_parameters
from .formats import BITSANDBYTES, DENSE
from .weight import Lora, Weight


def resolve_dense(module: nn.Module, lora: Lora | None = None) -> Weight | None:
    """Resolves only a plain nn.Linear, for callers that hand `data` and `bias` to torch. FSDP may have flattened it."""
    found = linear_parameters(module)
    if found is None or len(shape := found[0].shape) != 2:
        return None
    N, K = shape
    return Weight(DENSE, found[0], (), N, K, K, found[1], lora)


def resolve_weight(module: nn.Module, with_dropout: bool = False) -> Weight | None:
    """Resolves a dense or quantised projection, with its LoRA adapter if one is on.

    A quantised result is `readable`. An adapter whose dropout is on resolves only for a caller that applies it.
    """
    base, adapter = plain_lora(module) or (module, None)
    lora = adapter and resolve_lora(adapter)
    if adapter and (lora is None or (lora.dropout and not with_dropout)):
        return None
    if type(base) is nn.Linear:
        return resolve_dense(base, lora)
    weight = None if hooked(base) else _resolve_quantised(base, lora)
    return weight if weight and weight.readable else None


def resolve_lora(adapter: Adapter) -> Lora | None:
    A, B = resolve_dense(adapter[0]), resolve_dense(adapter[1])
    if A and B and A.bias is None and B.bias is None and A.data.is_contiguous() and B.data.is_contiguous():
        return Lora(A, B, adapter[2], adapter[3])
    return None


def _resolve_quantised(module: nn.Module, lora: Lora | None) -> Weight | None:
    if stored := getattr(type(module), "stored", None):  # QuantisedLinear, which ops cannot import
        return stored(module, lora)
    if not isinstance(module, nn.Linear) or (found := four_bit_tensors([module])) is None:
        return None
    (codes, *scales), N, K = [each[0] for each in found[0]], module.out_features, module.in_features
    return Weight(BITSANDBYTES, codes, tuple(scales), N, K, found[1], module.bias, lora)
