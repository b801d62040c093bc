"""transformers' outputs, whose cache can also be read under the name that Nemotron's publisher gives it."""

from dataclasses import dataclass

from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast

from .cache import CACHE_KEY, HybridCache


@dataclass
class HybridModelOutput(MoeModelOutputWithPast):
    @property
    def cache_params(self) -> HybridCache | None:
        return getattr(self, CACHE_KEY)


@dataclass
class HybridCausalLMOutput(MoeCausalLMOutputWithPast):
    @property
    def cache_params(self) -> HybridCache | None:
        return getattr(self, CACHE_KEY)
