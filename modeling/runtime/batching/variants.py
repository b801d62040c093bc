"""The model as each request's adapter makes it. A pass reads requests of one adapter, and the adapters take turns."""

from typing import NamedTuple, cast

from torch import nn

from ...compat.peft_layers import with_adapter
from ..resolved import Decoder, ResolvedModel
from ..runner import fixed, resolve_model
from ..stepper import LanguageModel, Stepper

BASE = "__base__"  # PEFT's name for no adapter


class Variant(NamedTuple):
    """The model as the requests of one adapter see it. It is valid for as long as the model stays as it is."""

    model: LanguageModel
    decoder: Decoder
    stage: ResolvedModel
    stepper: Stepper | None

    @classmethod
    def of(cls, model: LanguageModel, stage: ResolvedModel) -> "Variant":
        with fixed(model.get_decoder(), stage):
            return cls(model, model.get_decoder(), stage, Stepper.of(model))

    def with_adapter(self, name: str) -> "Variant":
        """It shares every weight and has graphs of its own. Raises a ValueError if the model cannot take the name."""
        check_adapter(self.model, name)
        model = cast(LanguageModel, with_adapter(cast(nn.Module, self.model), None if name == BASE else name))
        return self.of(model, resolve_model(model.get_decoder()))


def check_adapter(model: LanguageModel, name: str) -> None:
    names = [*getattr(model, "peft_config", ()), BASE]
    if name not in names:
        raise ValueError(f"`adapter` is {name!r}, but the model has only {', '.join(map(repr, names))}. Load it first.")
