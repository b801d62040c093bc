"""Works with transformers' quantisers, and mends what compressed-tensors and GPTQModel would get wrong silently."""

from collections.abc import Callable, Collection
from functools import partial, wraps

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from .imports import once_imported

_BITSANDBYTES_READERS = {"Bnb4bitDeserialize", "Bnb8bitDeserialize"}


class RoundingQuantiser(HfQuantizer):
    """Has transformers' loader round each of `weights` to 8 bits on its device. The model does not keep this quantiser.

    `rounded` gives the tensors that stand for a weight, by their names in its module.
    """

    is_trainable = False

    def __init__(
        self,
        settings: QuantizationConfigMixin,
        weights: Collection[str],
        rounded: Callable[[Tensor], dict[str, Tensor]],
    ) -> None:
        super().__init__(settings, pre_quantized=False)
        self.weights, self.rounded = weights, rounded

    def is_serializable(self) -> bool:
        return True

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: object) -> bool:
        return param_name in self.weights

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        return 1 if param_name in self.weights else param.element_size()

    def get_quantize_ops(self) -> "RoundingQuantiser":
        return self

    def convert(self, tensors: dict[str, Tensor | list[Tensor]], **_: object) -> dict[str, Tensor]:
        ((name, weight),) = tensors.items()
        parts = self.rounded(weight[0] if isinstance(weight, list) else weight)
        return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}


def is_left_out(path: str, patterns: list[str]) -> bool:
    """Whether `modules_to_not_convert` names the module, by transformers' rules."""
    return not should_convert_module(path, patterns)


def is_converted(module: nn.Module) -> bool:
    """Whether one of transformers' quantisers has prepared the module for quantised weights."""
    replaced = type(module).__module__.startswith(("bitsandbytes.", "gptqmodel.", "transformers.integrations."))
    return replaced or getattr(getattr(module, "quantization_scheme", None), "weights", None) is not None


def decompress_for_inner_model(model: PreTrainedModel) -> None:
    """compressed-tensors applies its scales when the outer model is first called, and TRL calls only the inner one."""
    if hasattr(model, "ct_decompress_hook") and model.base_model is not model:
        model.base_model.register_forward_pre_hook(partial(_decompress, model))


def _decompress(model: PreTrainedModel, *_: object) -> None:
    if hasattr(model, "ct_decompress_hook"):
        model.hf_quantizer.compressor.decompress_model(model)


def keep_bitsandbytes_savable(model: PreTrainedModel) -> None:
    """A save reverses the rules of the load. The one that reads bitsandbytes' layout has no reverse, and needs none."""
    if rules := getattr(model, "_weight_conversions", None):
        kinds = ({type(step).__name__ for step in getattr(rule, "operations", ())} for rule in rules)
        model._weight_conversions = [rule for rule, own in zip(rules, kinds) if not own & _BITSANDBYTES_READERS]


def before_merging(kind: type, prepare: Callable[[PreTrainedModel], None]) -> None:
    """Has PEFT call `prepare` before it adds an adapter to the weights of a model of class `kind`."""

    def prepared(merge: Callable[..., object]) -> Callable[..., object]:
        @wraps(merge)
        def merging(tuner: nn.Module, *args: object, **kwargs: object) -> object:
            if isinstance(tuner.model, kind):
                prepare(tuner.model)
            return merge(tuner, *args, **kwargs)

        return merging

    def patch() -> None:
        try:
            from peft.tuners.tuners_utils import BaseTuner
        except ImportError:  # peft.py warns of such a version
            return
        for name in filter(partial(hasattr, BaseTuner), ("merge_and_unload", "merge_adapter")):
            setattr(BaseTuner, name, prepared(getattr(BaseTuner, name)))

    once_imported("peft", patch)


def prepare_gptq_for_saving(model: PreTrainedModel) -> None:
    """GPTQModel shifts the zero points as it loads, and its faster kernels also rearrange the weights in place."""
    layers = [module for module in model.modules() if hasattr(module, "qzero_format")]
    for layer in layers:
        stored_form = (torch.int32, (layer.in_features * layer.bits // 32, layer.out_features))
        keeps_order = type(layer).__name__.startswith(("Torch", "Triton"))
        if not keeps_order or (layer.qweight.dtype, layer.qweight.shape) != stored_form:
            raise ValueError(
                f"{type(layer).__name__} has rearranged the GPTQ weights, so they would not load again. "
                "Copy the source checkpoint, or use `hybridlm export`. Adapters can still be saved."
            )
    if any(layer.qzero_format() == 2 for layer in layers):
        model.config.quantization_config.format = "gptq_v2"
