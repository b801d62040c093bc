"""Mixins for the text model inside a multimodal checkpoint. Its config is a `NestedConfig`."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .nested_config import NestedConfig
from .outputs import HybridModelOutput

_GENERATING = ContextVar("generating", default=False)


@torch.compiler.disable
def _refuse_placeholders(config: NestedConfig, ids: Tensor) -> None:
    """A placeholder would be embedded like any token, and the model would answer about media that it never saw."""
    if not (_GENERATING.get() or ids.is_meta):
        known = torch.tensor(list(config.placeholders()), device=ids.device)
        config.refuse_placeholders(ids[torch.isin(ids, known)].unique().tolist())


class TextOnly:
    """For every class of such a family. `base_model_prefix` is a dotted path."""

    config: NestedConfig

    if not TYPE_CHECKING:  # it would stand for every method that transformers provides

        def __getattr__(self, name: str) -> Tensor | nn.Module:
            """Other libraries find the inner model by getattr(model, model.base_model_prefix)."""
            return self.get_submodule(name) if name == type(self).base_model_prefix else super().__getattr__(name)


class TextOnlyModel(TextOnly):
    def _forward(self, *arguments: object) -> HybridModelOutput | tuple[object, ...]:
        """A compiled step has to stay one graph, and its token comes from the model itself."""
        if isinstance(ids := arguments[0], Tensor) and self.config.placeholders():
            if not (torch.compiler.is_compiling() and ids.shape[-1] == 1):
                _refuse_placeholders(self.config, ids)
        return super()._forward(*arguments)  # type: ignore[misc]


class TextOnlyGeneration(TextOnly):
    def generate(self, *args: object, **kwargs: object) -> object:
        """Only the prompt is checked. A placeholder that the model itself writes must not end the call."""
        for ids in (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids")):
            if isinstance(ids, Tensor) and self.config.placeholders():
                _refuse_placeholders(self.config, ids)
        outer = _GENERATING.set(True)
        try:
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        finally:
            _GENERATING.reset(outer)
