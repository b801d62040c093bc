"""The base of every model class: initialisation, loading and saving."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from ..compat.bitsandbytes import keep_exact_on_cpus
from ..loading.checked_load import checked_load
from ..loading.files import check_folder
from ..loading.names import without_idle_rules
from ..loading.quant_libraries import dequantise_float8_head, dequantise_for_inner_model, prepare_gptq_for_saving
from ..loading.quant_settings import Loading, requested, unsupported
from ..loading.quantised import MODELOPT_FILE, dequantise_model, unstack_experts
from ..ops.attention.dense import IMPLEMENTATIONS
from ..parallel.tensor import divide, plan_division
from .config import HybridConfig


def _is_unquantised(weight: torch.Tensor | None) -> bool:
    return weight is not None and weight.is_floating_point() and weight.itemsize > 1


class HybridPreTrainedModel(PreTrainedModel):
    config: Any
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _skip_keys_device_placement = ["past_key_values", "cache"]

    def __init__(self, config: HybridConfig) -> None:
        config.check()  # from_pretrained sets its overrides after the config was built
        super().__init__(config)
        if config._attn_implementation not in IMPLEMENTATIONS:
            raise ValueError(
                f"attn_implementation={config._attn_implementation!r} is not supported. "
                "Use 'sdpa' (the default), 'flash_attention_2' or 'eager'."
            )

    def post_init(self) -> None:
        loading, quantised = self.config._loading.get(), getattr(self.config, "quantization_config", None) is not None
        if loading and (quantised or not loading.stack_experts):
            unstack_experts(self)
        super().post_init()
        for key in ("_no_split_modules", "_keys_to_ignore_on_load_unexpected"):  # it gathers them from children only
            getattr(self, key).update(getattr(self.base_model, key))

    @torch.no_grad()
    def _init_weights(self, module: Any) -> None:
        """Our modules have `initialise`. transformers visits no parent on a Linear's behalf, so it carries a rule."""
        std = self.config.initializer_range
        if hasattr(module, "initialise"):
            module.initialise(std)
        elif hasattr(module, "initialiser"):
            module.initialiser(module)
        elif isinstance(module, (nn.Linear, nn.Embedding)) and _is_unquantised(getattr(module, "weight", None)):
            loaded = getattr(module.weight, "_is_hf_initialized", False)
            init.normal_(module.weight, std=std)
            if getattr(module, "bias", None) is not None:
                init.zeros_(module.bias)
            if isinstance(module, nn.Embedding) and module.padding_idx is not None and not loaded:
                module.weight[module.padding_idx].zero_()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Any,
        *args: Any,
        allow_missing_weights: bool = False,
        stack_experts: bool = True,
        **kwargs: Any,
    ) -> Any:
        """As in transformers, but a tensor that the checkpoint lacks is an error, unless `allow_missing_weights`.

        Without `stack_experts` each expert is a module, as in a quantised model, so that a QLoRA adapter fits.
        """
        other_files = kwargs.get("variant") or kwargs.get("use_safetensors") is False
        if pretrained_model_name_or_path is not None and not other_files:
            check_folder(Path(pretrained_model_name_or_path, kwargs.get("subfolder") or ""))
        if kwargs.get("gguf_file"):
            raise unsupported("GGUF")
        if kwargs.get("quantization_config") is not None:
            kwargs["quantization_config"] = requested(kwargs["quantization_config"])
        loading = getattr(kwargs.get("config"), "_loading", HybridConfig._loading)
        outer = loading.set(
            Loading(kwargs.get("device_map"), kwargs.get("max_memory"), stack_experts, allow_missing_weights)
        )
        try:
            result = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        finally:
            loading.reset(outer)
        model = result[0] if isinstance(result, tuple) else result
        keep_exact_on_cpus(model)
        dequantise_for_inner_model(model)
        dequantise_float8_head(model)
        return result

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        if expected_keys is None:  # they are given for an adapter
            return checked_load(model, state_dict, checkpoint_files, load_config)
        load_config = without_idle_rules(model, load_config)
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, expected_keys)

    @classmethod
    def maybe_distribute_model(cls, model: Any, distributed_config: Any, *args: Any, **kwargs: Any) -> Any:
        """The plan depends on the number of processes, so it is made here. A caller's own plan replaces it."""
        size = getattr(distributed_config, "tp_size", None) or 1
        blocks = plan_division(model, size) if size > 1 and not isinstance(distributed_config.tp_plan, dict) else []
        model = super().maybe_distribute_model(model, distributed_config, *args, **kwargs)
        if blocks:
            divide(blocks, model._device_mesh)
        return model

    def set_use_kernels(self, use_kernels: Any, *args: Any, **kwargs: Any) -> None:
        """No layer of ours has a kernel on the hub, so loading needs neither the `kernels` package nor a network."""
        super().set_use_kernels(False)

    def dequantize(self, dtype: torch.dtype | None = None) -> Any:
        """As in transformers, and for quantised weights too."""
        if not hasattr(self, "_modelopt_settings"):
            return super().dequantize(dtype or self.dtype)
        dequantise_model(self if dtype is None else self.to(dtype))
        return self

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_remote_code():  # no code is copied, so a source checkpoint's auto_map would name absent files
            vars(self.config).pop("auto_map", None)
        if not getattr(self, "_hf_peft_config_loaded", False):
            prepare_gptq_for_saving(self)
        if (settings := getattr(self, "_modelopt_settings", None)) and not Path(save_directory).is_file():
            Path(save_directory).mkdir(parents=True, exist_ok=True)  # other engines read the formats from this file
            Path(save_directory, MODELOPT_FILE).write_text(json.dumps(settings, indent=2))
        return super().save_pretrained(save_directory, *args, **kwargs)
