"""transformers' private hooks of a model class, under names of our own."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .loader import LoadConfig, LoadResult


class TransformersModel(PreTrainedModel):
    _supports_sdpa = True
    _supports_flash_attn = True
    _skip_keys_device_placement = ["past_key_values", "cache"]

    def initialise_module(self, module: nn.Module) -> None:
        raise NotImplementedError

    def read_checkpoint(self, tensors: dict[str, Tensor] | None, files: list[str], config: LoadConfig) -> LoadResult:
        raise NotImplementedError

    def read_adapter(self, tensors: dict[str, Tensor] | None, files: list[str], config: LoadConfig) -> LoadResult:
        raise NotImplementedError

    def respell(self, tensors: dict[str, Tensor], prefix: str) -> None:
        """May rename or take, in place, the tensors that load_state_dict is about to read."""
        raise NotImplementedError

    def layer_class_names(self) -> list[str]:
        """An inner model returns the classes of the modules that a device map must not split."""
        raise NotImplementedError

    def unused_tensors(self) -> list[str]:
        """An inner model returns patterns for the names of a checkpoint's tensors that loading need not report."""
        raise NotImplementedError

    @classmethod
    def declare_tied(cls, head: str, embedding: str) -> None:
        """Names the two weights that are one under `tie_word_embeddings`."""
        cls._tied_weights_keys = {head: embedding}

    @property
    def has_custom_loss(self) -> bool:
        """Whether the caller has set `loss_function`."""
        return hasattr(self, "_loss_function")

    def resized_head(self, head: nn.Linear, rows: int) -> nn.Linear:
        return self._get_resized_lm_head(head, rows, mean_resizing=False)

    def post_init(self) -> None:
        super().post_init()
        # Each head asks its inner model, since transformers looks only at children and Kimi-K3's is a grandchild.
        self._no_split_modules.update(self.base_model.layer_class_names())
        self._keys_to_ignore_on_load_unexpected.update(self.base_model.unused_tensors())

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        self.initialise_module(module)

    @staticmethod
    def _load_pretrained_model(
        model: "TransformersModel",
        state_dict: dict[str, Tensor] | None,
        checkpoint_files: list[str] | None,
        load_config: LoadConfig,
        expected_keys: Iterable[str] | None = None,
    ) -> LoadResult:
        read = model.read_checkpoint if expected_keys is None else model.read_adapter
        return read(state_dict, checkpoint_files or [], load_config)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
        self.respell(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
