"""The base of every model class: initialisation, loading and saving."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from .checked_load import allow_missing, checked_load
from .checkpoint_files import check_folder
from .config import HybridConfig
from .parallel import divide, plan_division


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
        if config._attn_implementation not in ("eager", "sdpa", "flash_attention_2"):
            raise ValueError(
                f"attn_implementation={config._attn_implementation!r} is not supported. "
                "Use 'sdpa' (the default), 'flash_attention_2' or 'eager'."
            )

    @torch.no_grad()
    def _init_weights(self, module: Any) -> None:
        """Our modules have `initialise`. transformers visits no parent on a Linear's behalf, so it carries a rule."""
        std = self.config.initializer_range
        if hasattr(module, "initialise"):
            module.initialise(std)
        elif hasattr(module, "initialiser"):
            module.initialiser(module)
        elif isinstance(module, (nn.Linear, nn.Embedding)) and module.weight.is_floating_point():
            loaded = getattr(module.weight, "_is_hf_initialized", False)
            init.normal_(module.weight, std=std)
            if getattr(module, "bias", None) is not None:
                init.zeros_(module.bias)
            if getattr(module, "padding_idx", None) is not None and not loaded:
                module.weight[module.padding_idx].zero_()

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *args: Any, allow_missing_weights: bool = False, **kwargs: Any
    ) -> Any:
        """As in transformers, but a tensor that the checkpoint lacks is an error, unless `allow_missing_weights`."""
        other_files = kwargs.get("variant") or kwargs.get("gguf_file") or kwargs.get("use_safetensors") is False
        if pretrained_model_name_or_path is not None and not other_files:
            check_folder(Path(pretrained_model_name_or_path, kwargs.get("subfolder") or ""))
        before = allow_missing.set(allow_missing_weights)
        try:
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        finally:
            allow_missing.reset(before)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        if expected_keys is None:  # they are given for an adapter
            return checked_load(model, state_dict, checkpoint_files, load_config)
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

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_remote_code():  # no code is copied, so a source checkpoint's auto_map would name absent files
            vars(self.config).pop("auto_map", None)
        return super().save_pretrained(*args, **kwargs)
