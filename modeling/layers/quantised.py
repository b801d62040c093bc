"""A projection and an embedding whose weights stay in a checkpoint's 8-bit or 4-bit format."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.backends import has_cpu_kernels
from ..ops.linear.dequantise import dequantise
from ..ops.linear.formats import Format
from ..ops.linear.quantised import quantised_linear
from ..ops.linear.weight import Lora, Weight, quantised_weight


def dtype_after(fn: Callable[[Tensor], Tensor], dtype: torch.dtype) -> torch.dtype:
    """Returns what `Module._apply(fn)` makes of a dtype, so that a cast also reaches modules without a float weight."""
    return fn(torch.empty(0, dtype=dtype, device="cpu")).dtype


class QuantisedLinear(nn.Linear):
    """The codes and scales are frozen parameters, since buffers are not offloaded. PEFT adapts it as a Linear.

    rounds_inputs: its checkpoint declares FP8 activations.
    """

    def __init__(
        self, linear: nn.Linear, form: Format, tensors: dict[str, Tensor], rounds_inputs: bool = False
    ) -> None:
        nn.Module.__init__(self)
        self.rounds_inputs = rounds_inputs
        self.form, self.in_features, self.out_features = form, linear.in_features, linear.out_features
        self.compute_dtype = linear.weight.dtype  # PEFT creates the adapters in this dtype
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self.register_parameter("bias", linear.bias)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and name != "bias":  # from_pretrained makes every float tensor trainable
            param.requires_grad_(False)
        super().register_parameter(name, param)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        """`weight` is the codes in every format, since PEFT asks it for the layer's device."""
        return super().__getattr__(self.form.codes if name == "weight" else name)

    def initialise(self, std: float) -> None:
        """Does nothing, because a quantised weight only ever comes from a checkpoint."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantisedLinear":
        """`model.to(dtype)` moves the quantised tensors and leaves their types."""

        def keeping_type(tensor: Tensor) -> Tensor:
            if any(tensor is part for part in (*self._tensors(), *self.buffers())):
                probe = fn(tensor.new_empty(0))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        self.compute_dtype = dtype_after(fn, self.compute_dtype)
        return super()._apply(keeping_type, recurse)

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.form.parts if name]

    def stored(self, lora: Lora | None = None) -> Weight:
        return quantised_weight(self.form, *self._tensors(), bias=self.bias, lora=lora, rounds=self.rounds_inputs)

    def forward(self, x: Tensor) -> Tensor:
        return quantised_linear(x, self.stored())

    def unpacked(self, dtype: torch.dtype) -> nn.Linear:
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        linear.weight, linear.bias = nn.Parameter(dequantise(self.stored(), dtype).contiguous()), self.bias
        return linear

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.form.name}"


class QuantisedEmbedding(nn.Embedding):
    """An embedding in one of GGUF's types, whose rows hold their own scales. It unpacks the rows that it looks up."""

    def __init__(self, embedding: nn.Embedding, form: Format, codes: Tensor) -> None:
        super().__init__(embedding.num_embeddings, embedding.embedding_dim, embedding.padding_idx, device="meta")
        self.form, self.compute_dtype = form, embedding.weight.dtype
        self.weight = nn.Parameter(codes, requires_grad=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantisedEmbedding":
        self.compute_dtype = dtype_after(fn, self.compute_dtype)
        return super()._apply(fn, recurse)

    def stored(self) -> Weight:
        return quantised_weight(self.form, self.weight)

    def forward(self, ids: Tensor) -> Tensor:
        if (
            ids.is_cpu
            and type(ids) is Tensor
            and has_cpu_kernels(torch.empty(0, dtype=self.compute_dtype, device="cpu"))
        ):
            from ..ops.linear.cpu import cpu_embedding

            return cpu_embedding(ids, self.stored(), self.compute_dtype)
        shape = (*ids.shape, self.embedding_dim)
        if not ids.numel():
            return ids.new_empty(shape, dtype=self.compute_dtype)
        return self.form.values(F.embedding(ids.flatten(), self.weight)).to(self.compute_dtype).view(shape)

    def unpacked(self, dtype: torch.dtype) -> nn.Embedding:
        weight = dequantise(self.stored(), dtype)
        return nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=self.padding_idx)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.form.name}"
