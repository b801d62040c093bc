"""PEFT's wrapper of `target_parameters`, for quantised experts, whose weights cannot take the adapter's product."""

from collections.abc import Sequence

from torch import Tensor

from .peft_layers import Factors

try:
    from peft.tuners import lora
    from peft.tuners.tuners_utils import check_adapters_to_merge
except ImportError as error:
    raise ImportError("Adapters need PEFT.") from error


class ParamWrapper(lora.ParamWrapper):
    """Hands its factors down to the experts. Once those are dequantised it is PEFT's own, which goes by this name."""

    def is_quantised(self) -> bool:
        return hasattr(self.get_base_layer(), "hollow")

    def factors(self, name: str, sign: int = 1) -> Factors:
        return self.lora_A[name].weight, self.lora_B[name].weight, sign * self.scaling[name]

    def get_param(self) -> Tensor:
        return self.get_base_layer().hollow(self.parameter_name) if self.is_quantised() else super().get_param()

    def forward(
        self, x: Tensor, *args: Tensor, adapters: Sequence[tuple[str, Factors]] = (), **kwargs: object
    ) -> Tensor:
        if not self.is_quantised():
            return super().forward(x, *args, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        if self.disable_adapters and self.merged:
            self.unmerge()
        active = () if self.disable_adapters or self.merged else self.active_adapters
        own = [(self.parameter_name, self.factors(name)) for name in active if name in self.lora_A]
        return self.base_layer(x, *args, adapters=(*adapters, *own))

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if not self.is_quantised():
            return super().merge(safe_merge, adapter_names)
        for name in check_adapters_to_merge(self, adapter_names):
            if name in self.lora_A:
                self.get_base_layer().add(self.parameter_name, self.factors(name))
                self.merged_adapters.append(name)

    def unmerge(self) -> None:
        if not self.is_quantised():
            return super().unmerge()
        while self.merged_adapters:
            self.get_base_layer().add(self.parameter_name, self.factors(self.merged_adapters.pop(), -1))
