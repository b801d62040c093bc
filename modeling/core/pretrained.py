"""The base of every model class: initialisation and loading."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.distributed import DistributedConfig

from ..compat.bitsandbytes import keep_exact_on_cpus, weight_count
from ..compat.config import attention_implementation
from ..compat.dispatch import drop_idle_hooks
from ..compat.distributed import set_sharding_plan
from ..compat.gguf import load_requested_adapter
from ..compat.loader import (
    DeviceMap,
    LoadConfig,
    LoadResult,
    MaxMemory,
    distributed_shards,
    load_result,
    was_loaded,
)
from ..compat.peft import loading_adapter, patch_peft, set_adapter_tensors
from ..compat.quantisers import before_merging, decompress_for_inner_model, keep_bitsandbytes_savable
from ..compat.torch_modules import everything_in, keep_mode
from ..layers.layer import Layer
from ..layers.quantised_experts import QuantisedExperts
from ..layers.time_step import like_parameter
from ..loading.adapters import AdapterFitter
from ..loading.checked_load import checked_load
from ..loading.files import CheckpointError, check_folder, listed, skipped_generation_settings
from ..loading.gguf.file import open_gguf
from ..loading.gguf.load import gguf_arguments, load_gguf
from ..loading.quantised.fp8 import requested_fp8
from ..loading.quantised.library import NeedsLibrary
from ..loading.quantised.modules import (
    dequantise_float8_head,
    dequantise_for_merge,
    dequantise_layers,
    dequantise_model,
    dequantise_unused,
    gguf_layers,
    keep_activations_wide,
    report_library,
    unstack_experts,
)
from ..loading.quantised.settings import Loading, requested, stored_settings
from ..loading.reading import mapped_tensors
from ..loading.spellings import Spellings
from ..loading.stacking import separately, stack_quantised
from ..loading.unused import UnusedTensors, unused_test
from ..ops.attention.dense import IMPLEMENTATIONS
from ..ops.backends import TRITON_TRIALS, say_once
from ..ops.trial import try_kernels
from ..parallel.checkpoints import load_divided
from ..parallel.modes import Settings, check_settings, distribute, sharding_plan
from .config import HybridConfig
from .narrow_caches import Choice, NarrowCaches
from .saving import SavingModel


def _is_unquantised(weight: Tensor | None) -> bool:
    return weight is not None and weight.is_floating_point() and weight.itemsize > 1


def _part_pattern(part: str) -> str:
    return rf"(^|\.){re.escape(part)}\."


def _is_foreign(config: object) -> bool:
    """Whether it is not our config. Its class cannot tell, since remote code may load two copies of these files."""
    return isinstance(config, PreTrainedConfig) and not hasattr(config, "_loading")


class HybridPreTrainedModel(SavingModel):
    base_model_prefix = "model"
    supports_gradient_checkpointing = True

    def __init__(self, config: HybridConfig) -> None:
        if _is_foreign(config):
            raise TypeError(
                f"{type(self).__name__} is hybridlm's class, but its config is from {type(config).__module__}. "
                f"Pass {type(self).__name__}.config_class.from_dict(config.to_dict())."
            )
        config.check()  # from_pretrained sets its overrides after the config was built
        super().__init__(config)
        self._unused = UnusedTensors()
        if self.can_generate():
            self.generation_config.eos_token_id = config.end_tokens(self.generation_config.eos_token_id)
        if (implementation := attention_implementation(self.config)) not in IMPLEMENTATIONS:
            raise ValueError(
                f"attn_implementation={implementation!r} is not supported. "
                "Use 'sdpa' (the default), 'flash_attention_2' or 'eager'."
            )

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "hf_device_map":  # the last thing that accelerate's dispatch_model does, whoever called it
            drop_idle_hooks([module for module in self.modules() if isinstance(module, Layer)])  # a head's too

    def post_init(self) -> None:
        loading, quantised = self.config._loading.get(), getattr(self.config, "quantization_config", None) is not None
        if loading and (quantised or not loading.stack_experts or (loading.fp8 and not loading.fp8.dequantize)):
            unstack_experts(self, for_good=not loading.stack_experts)
        super().post_init()
        set_sharding_plan(self, sharding_plan(self))

    def unused_tensors(self) -> list[str]:
        """The declared parts, and the head of a class other than the one that loads the checkpoint."""
        heads = [r"^(language_model\.)?lm_head\.", r"^score\."] if self.config.architectures else []
        return [*map(_part_pattern, self.config.unused_parts()), *heads]

    def initialise_module(self, module: nn.Module) -> None:
        """Our modules have `initialise`. transformers visits a Linear alone, so a special one has an `initialiser`."""
        std = self.config.initializer_range
        if callable(initialise := getattr(module, "initialise", None)):
            initialise(std)
        elif callable(initialiser := getattr(module, "initialiser", None)):
            initialiser(module)
        elif isinstance(module, (nn.Linear, nn.Embedding)) and _is_unquantised(getattr(module, "weight", None)):
            weight = module.weight
            init.normal_(weight, std=std)
            if getattr(module, "bias", None) is not None:
                init.zeros_(module.bias)
            if isinstance(module, nn.Embedding) and module.padding_idx is not None and not was_loaded(weight):
                # The padding row is zeroed by a product, since indexing a sharded weight would change a copy.
                real = torch.arange(len(weight), device=weight.device) != module.padding_idx
                weight.mul_(like_parameter(real[:, None].to(weight.dtype), weight))

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str] | None,
        *args: object,
        config: PreTrainedConfig | str | os.PathLike[str] | None = None,
        device_map: DeviceMap = None,
        max_memory: MaxMemory = None,
        allow_missing_weights: bool = False,
        stack_experts: bool = True,
        keep_unused_tensors: bool = True,
        fp8_activations: bool = True,
        state_dtype: Choice = None,
        state_seed: int | None = None,
        kv_cache_dtype: Choice = None,
        **kwargs: object,
    ) -> PreTrainedModel | tuple[PreTrainedModel, dict[str, object]]:
        """As in transformers, but a tensor that the checkpoint lacks is an error, unless `allow_missing_weights`.

        Without `stack_experts` each expert is a module, for tools that look for Linear layers.
        Tensors that the model does not use stay in host memory for later saves, unless `keep_unused_tensors` is False.
        Without `fp8_activations`, activations stay wide even if the checkpoint declares them in FP8.
        state_dtype="float16" and kv_cache_dtype="fp8" make the caches narrow. `state_seed` seeds the first's rounding.
        """
        source, narrow = pretrained_model_name_or_path, NarrowCaches.of(state_dtype, kv_cache_dtype, state_seed)
        if not isinstance(fp8_activations, bool):
            raise ValueError(f"`fp8_activations` is {fp8_activations!r}. It must be True or False.")
        if isinstance(config, PreTrainedConfig) and _is_foreign(config):
            config = cls.config_class.from_dict(config.to_dict())
        if gguf := open_gguf(source, kwargs):
            config, kwargs = gguf_arguments(gguf, cls.config_class, config, kwargs)
            pretrained_model_name_or_path = None
        other_files = kwargs.get("variant") or kwargs.get("use_safetensors") is False
        folder = pretrained_model_name_or_path and Path(
            pretrained_model_name_or_path, str(kwargs.get("subfolder") or "")
        )
        if folder and not other_files:
            check_folder(Path(folder))
        from_file = cls.can_generate() and kwargs.get("generation_config") is None
        if from_file and folder and (keys := skipped_generation_settings(Path(folder))):
            kwargs["generation_config"] = GenerationConfig.from_dict(keys)
        if (fp8 := requested_fp8(kwargs.get("quantization_config"))) is not None:
            del kwargs["quantization_config"]
        by_library = kwargs.get("quantization_config") is not None
        if by_library:
            kwargs["quantization_config"] = requested(kwargs["quantization_config"])
        loading = getattr(config, "_loading", HybridConfig._loading)
        kwargs.update(config=config, device_map=device_map, max_memory=max_memory)
        load = partial(super().from_pretrained, pretrained_model_name_or_path, *args, **kwargs)
        arguments = Loading(
            device_map, max_memory, stack_experts, allow_missing_weights, keep_unused_tensors, by_library, fp8, gguf
        )
        outer = loading.set(arguments)
        try:
            result = load()
        except NeedsLibrary as reason:
            report_library(pretrained_model_name_or_path or "the state dict", reason)
            loading.set(replace(arguments, by_library=True))
            result = load()
        finally:
            loading.reset(outer)
        model = result[0] if isinstance(result, tuple) else result
        if gguf:
            model.name_or_path = model.base_model.name_or_path = model.config.name_or_path = str(source or gguf.repo)
            load_requested_adapter(model, kwargs)
        narrow.apply(model.base_model)
        if state_dtype is None and getattr(model.config, "mamba_ssm_cache_dtype", None) not in (
            None,
            "auto",
            "float32",
        ):
            say_once("`mamba_ssm_cache_dtype` has no effect. For float16 states, pass state_dtype='float16'.")
        stack_quantised(model)
        if not fp8_activations:
            keep_activations_wide(model)
        keep_exact_on_cpus(model)
        keep_bitsandbytes_savable(model)
        decompress_for_inner_model(model)
        dequantise_float8_head(model)
        if not keep_unused_tensors:
            if not model.undeclare_unused(model.config):
                del model._modelopt_settings
        elif folder and (shards := distributed_shards(Path(folder))):
            model.unused.read(None, shards, unused_test(model, ()), copy=model.should_save_on_this_rank(True))
        if from_file:
            _complete_tokens(model.generation_config, model.config)
        return result

    def read_checkpoint(self, tensors: dict[str, Tensor] | None, files: list[str], config: LoadConfig) -> LoadResult:
        if (loading := self.config._loading.get()) and loading.gguf:
            return load_gguf(self, loading.gguf, loading, config)
        if (peers := self.base_model.peers) is not None:
            return load_divided(self, peers, tensors, files, config)
        return checked_load(self, tensors, files, config)

    def respell(self, tensors: dict[str, Tensor], prefix: str) -> None:
        """Trainer resumes by load_state_dict, perhaps from a checkpoint that another class saved."""
        ours = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
        self.take_unused(ours)
        respelled = Spellings(self).respelled(ours, in_memory=self.base_model is self)
        tensors.update({prefix + name: tensor for name, tensor in respelled.items()})

    def take_unused(self, tensors: dict[str, Tensor]) -> None:
        """Moves a state dict's unused tensors to those that a save writes. A state dict may have them or not."""
        parts = [re.compile(_part_pattern(part)) for part in self.config.unused_parts()]
        names = {name for name in tensors if name in self.unused or any(part.search(name) for part in parts)}
        if names := names and names - self.state_dict().keys():
            self.unused.read({name: tensors.pop(name) for name in names}, [], names.__contains__)

    def load_adapter(
        self, peft_model_id: str | None = None, adapter_name: str | None = None, *args: object, **kwargs: object
    ) -> object:
        """As in transformers, but an adapter that would not load whole is an error, and is removed again."""
        self._incoming_adapter = name = "default" if adapter_name is None else adapter_name
        is_new = name not in getattr(self, "peft_config", ())
        try:
            with loading_adapter(*_adapter_source(peft_model_id, kwargs)):
                return super().load_adapter(peft_model_id, name, *args, **kwargs)
        except CheckpointError:
            if is_new:
                self.delete_adapter(name)
            raise

    def read_adapter(self, tensors: dict[str, Tensor] | None, files: list[str], config: LoadConfig) -> LoadResult:
        """PEFT reads the adapter, since transformers would stack those of separate experts and drop some others."""
        name, tensors = self._incoming_adapter, mapped_tensors(files, config) if tensors is None else tensors
        if offloaded := [key for key, weight in self.named_parameters() if weight.is_meta and name in key.split(".")]:
            raise CheckpointError(
                f"The adapter's {listed(offloaded)} would be lost, since those layers are offloaded. Merge the adapter "
                "into the weights first, or load the model without offloading."
            )
        return load_result(set_adapter_tensors(self, tensors, name, config.ignore_mismatched_sizes))

    @classmethod
    def prepare_distribute_model(
        cls, distributed_config: Settings | None, device_map: DeviceMap = None, **kwargs: object
    ) -> tuple[object, ...]:
        if distributed_config is not None:
            check_settings(distributed_config, device_map)
        return super().prepare_distribute_model(distributed_config, device_map=device_map, **kwargs)

    @classmethod
    def maybe_distribute_model(
        cls, model: PreTrainedModel, distributed_config: DistributedConfig, mesh: object
    ) -> PreTrainedModel:
        """The plans depend on the number of processes, so they are made here."""
        shard = super().maybe_distribute_model
        return model if mesh is None else distribute(model, distributed_config, lambda own: shard(model, own, mesh))

    # Trainer calls the next three in every step, and LoRA on separate experts makes tens of thousands of modules.
    def train(self, mode: bool = True) -> "HybridPreTrainedModel":
        if self.training is not mode:
            return super().train(mode)
        keep_mode(self)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for weight in everything_in(self)[1]:
            weight.grad = None

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """As in transformers. Like a sharded weight, another process's module counts, though never as trainable."""
        absent = 0 if only_trainable or self._portion is None else self._portion.absent
        modules, weights = everything_in(self)
        counted = {id(weight): weight for weight in weights if not only_trainable or weight.requires_grad}
        for module in () if only_trainable else modules:
            if isinstance(module, QuantisedExperts):
                absent += module.weight_count - sum(weight.numel() for weight in module.parameters())
        for module in modules if exclude_embeddings else ():
            if isinstance(module, nn.Embedding):
                counted.pop(id(module.weight), None)
        return sum(map(weight_count, counted.values())) + absent

    def set_use_kernels(self, use_kernels: bool, *args: object, **kwargs: object) -> None:
        """No layer of ours has a kernel on the hub, so loading needs neither the `kernels` package nor a network."""
        super().set_use_kernels(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HybridPreTrainedModel":
        """Only a CPU reads GGUF's types, so they are unpacked on the way to another device."""
        if recurse and (paths := gguf_layers(self)):
            if not (moved := fn(torch.empty(0, device="cpu"))).is_cpu:
                say_once(f"a GGUF file's weights stay packed only on a CPU, so they are unpacked for {moved.device}.")
                dequantise_layers(self, paths, self._trains_weights(), moved.device)
        return super()._apply(fn, recurse)

    def _trains_weights(self) -> bool:
        """Whether the model's own weights train. Under an adapter they do not."""
        return next(self.base_model.final_norm.parameters()).requires_grad

    def unpack_ends(self) -> None:
        """Unpacks a GGUF file's embedding and head, for code that reads or changes their weights."""
        if not (packed := gguf_layers(self)):
            return
        ends = [end for end in (self.get_input_embeddings(), self.get_output_embeddings()) if end is not None]
        inside = {module for end in ends for module in end.modules()}
        paths = [path for path in packed if self.get_submodule(path) in inside]
        dequantise_layers(self, paths, self._trains_weights())

    def resize_token_embeddings(self, *args: object, **kwargs: object) -> nn.Embedding:
        self.unpack_ends()
        return super().resize_token_embeddings(*args, **kwargs)

    def dequantize(self, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """As in transformers, and for the weights that our own quantised layers hold too."""
        if not hasattr(self, "_modelopt_settings"):
            with separately(self):
                settings, model = stored_settings(self.config), super().dequantize(dtype or self.dtype)
            dequantise_unused(self, settings.to_dict() if hasattr(settings, "to_dict") else settings)
            return model
        dequantise_model(self if dtype is None else self.to(dtype))
        return self


def _adapter_source(name: str | None, arguments: dict[str, Any]) -> tuple[object, dict[str, object]]:
    """Returns what load_adapter will read, and its options for a download."""
    settings = {**getattr(arguments.get("load_config"), "__dict__", {}), **arguments}
    source = settings.get("adapter_state_dict") or name or settings.get("pretrained_model_name_or_path")
    return source, {**(settings.get("download_kwargs") or {}), **(settings.get("adapter_kwargs") or {})}


def _complete_tokens(settings: GenerationConfig, config: HybridConfig) -> None:
    """transformers takes a generation_config.json in place of the config's tokens, even one that names none."""
    ends = settings.eos_token_id
    if any(isinstance(token, str) for token in (ends if isinstance(ends, list) else [ends])):
        raise CheckpointError(f"In generation_config.json, `eos_token_id` is {ends!r}. Give token ids, without quotes.")
    if ends is None:
        for name in ("bos_token_id", "pad_token_id"):
            if getattr(settings, name) is None:
                setattr(settings, name, getattr(config, name))
    settings.eos_token_id = config.end_tokens(ends)


def _adapter_fitter(model: HybridPreTrainedModel) -> AdapterFitter:
    if model._portion is not None:
        raise ValueError(
            "A model whose layers or experts are divided by pp_size or ep_size cannot take adapters. Merge them into "
            "the checkpoint first, or load the model with device_map."
        )
    return AdapterFitter(model)


patch_peft(HybridPreTrainedModel, _adapter_fitter)
before_merging(HybridPreTrainedModel, dequantise_for_merge)
TRITON_TRIALS.append(try_kernels)
