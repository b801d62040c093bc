"""save_pretrained: transformers' own, with every tensor of the source and a config that describes what was written."""

import copy
import json
import os
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig

from ..compat.base_model import TransformersModel
from ..compat.loader import has_adapters, renamed_on_save
from ..compat.quantisers import prepare_gptq_for_saving
from ..loading.names import auto_classes_of
from ..loading.quantised.modules import gguf_layers, has_quantised_layers, refuse_offloaded, with_gguf_unpacked
from ..loading.quantised.settings import unmistakable
from ..loading.unused import UnusedTensors, as_buffers
from ..loading.writing import CONFIG, MODELOPT_FILE, replacing
from ..parallel.checkpoints import gather_portions
from ..parallel.portion import Portion
from .config import HybridConfig


@dataclass(frozen=True)
class _Save:
    """A running save of a whole model.

    written: the folder that this process fills, if any. Its files end up in `destination`.
    architectures: the config's, before transformers overwrote them.
    """

    destination: Path
    written: Path | None
    architectures: list[str] | None
    keep_unused: bool


class SavingModel(TransformersModel):
    """`stored_prefix` is the inner model's prefix in the source, where a save has to put that back."""

    config: HybridConfig
    stored_prefix: str | None = None
    _unused: UnusedTensors
    _save: _Save | None = None

    @property
    def unused(self) -> UnusedTensors:
        """The inner model holds them, so that a save of it alone has them too."""
        return self.base_model._unused

    @property
    def _portion(self) -> Portion | None:
        peers = self.base_model.peers
        return None if peers is None else peers.portion

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "50GB",
        variant: str | None = None,
        *args: object,
        keep_unused_tensors: bool = True,
        **kwargs: object,
    ) -> None:
        """As in transformers, but the source's tensors that the model does not use are written too.

        With `keep_unused_tensors=False` they are left out, and the saved config no longer declares them.
        """
        destination, whole = Path(save_directory), not has_adapters(self)
        if destination.is_file():
            raise NotADirectoryError(f"{destination} is a file. Name a folder for the model.")
        if whole:
            prepare_gptq_for_saving(self)
            refuse_offloaded(self, gguf_layers(self))
        if push_to_hub:
            kwargs.setdefault("repo_id", destination.name)
        writes, by_all = self.should_save_on_this_rank(is_main_process), kwargs.get("distributed_checkpoint")
        place = replacing(destination, variant) if writes and not by_all else nullcontext(destination)
        architectures, renamings = self.config.architectures, self._renamings(keep_unused_tensors) if whole else {}
        with place as folder, renamed_on_save(self, renamings):
            written = folder if writes and whole else None
            self._save = _Save(destination, written, architectures, whole and keep_unused_tensors)
            try:
                options = (is_main_process, state_dict, push_to_hub, max_shard_size, variant)
                super().save_pretrained(folder, *options, *args, **kwargs)
            finally:
                self._save, self.config.architectures = None, architectures or self.config.architectures
        if not by_all:
            self.barrier_after_gathered_checkpoint_save(getattr(self.config, "distributed_config", None))

    def _renamings(self, keep_unused: bool) -> dict[str, str]:
        """Maps the beginnings of our names to those in the source."""
        if self.stored_prefix is None:
            return {}
        if self.base_model is not self:
            return {f"{self.base_model_prefix}.": self.stored_prefix}
        return {f"{name}.": f"{self.stored_prefix}{name}." for name, _ in self.named_children() if keep_unused}

    def gather_sharded_state_dict_for_save(
        self,
        model: PreTrainedModel,
        tensors: dict[str, Tensor],
        settings: DistributedConfig | None,
        *,
        save_on_this_rank: bool = True,
    ) -> dict[str, Tensor]:
        """transformers calls this after it has written the config, and before it writes any tensor."""
        gather = partial(super().gather_sharded_state_dict_for_save, model, tensors, settings)
        if self._portion is None:
            tensors = gather(save_on_this_rank=save_on_this_rank)
        else:
            tensors = gather_portions(self, self.base_model.peers, lambda wanted: gather(save_on_this_rank=wanted))
        if (save := self._save) is None or save.written is None:
            return tensors
        tensors = with_gguf_unpacked(self, tensors)
        if save.keep_unused:
            tensors = tensors | {name: tensor for name, tensor in self.unused.items() if name not in tensors}
        self._describe(save, save.written, tensors)
        return tensors

    def save_distributed_checkpoint(self, model: PreTrainedModel, *args: object, **kwargs: object) -> None:
        """Each process writes its own shards. One of them is chosen for a tensor that all have."""
        assert (save := self._save) is not None
        if save.written is not None:
            self._describe(save, save.written, ())
        with as_buffers(model, self.unused if save.keep_unused else {}):
            super().save_distributed_checkpoint(model, *args, **kwargs)

    def barrier_after_gathered_checkpoint_save(self, settings: DistributedConfig | None) -> None:
        if self._save is not None:  # the processes meet later, once the files are in their place
            return
        if self._portion is None:
            super().barrier_after_gathered_checkpoint_save(settings)
        else:
            torch.distributed.barrier()

    def undeclare_unused(self, config: HybridConfig) -> bool:
        """Makes `config` describe this model without its unused tensors. Returns whether that is still quantised."""
        config.undeclare_unused()
        quantised = has_quantised_layers(self) or getattr(self, "hf_quantizer", None) is not None
        if not quantised and hasattr(self, "_modelopt_settings") and self._portion is None:
            config.__dict__.pop("quantization_config", None)
            return False
        return True

    def _describe(self, save: _Save, folder: Path, names: Collection[str]) -> None:
        """Writes the config again, and the file from which other engines read ModelOpt's formats."""
        config, modelopt = copy.deepcopy(self.config), getattr(self, "_modelopt_settings", None)
        if not save.keep_unused and not self.undeclare_unused(config):
            modelopt = None
        if self._still_fits(save):
            config.architectures = save.architectures
        if not self.is_remote_code() and not _has_code(save.destination, vars(config).get("auto_map")):
            config.__dict__.pop("auto_map", None)
        if (settings := config.__dict__.pop("quantization_config", None)) is not None:  # TRL fails on a null
            config.quantization_config = unmistakable(settings, names)
        config.to_json_file(folder / CONFIG)
        if modelopt:
            (folder / MODELOPT_FILE).write_text(json.dumps(modelopt, indent=2))

    def _still_fits(self, save: _Save) -> bool:
        """Whether the source's `architectures` name a class that reads this save. A new head needs its own name."""
        kinds = auto_classes_of(save.architectures)
        if self.base_model is not self:
            return f"AutoModel{self.loss_type}" in kinds
        heads = (tensor for name, tensor in self.unused.items() if name.endswith("lm_head.weight"))
        resized = any(len(head) != self.config.vocab_size for head in heads)
        return "AutoModel" in kinds or bool(kinds and self._renamings(save.keep_unused) and not resized)


def _has_code(folder: Path, auto_map: object) -> bool:
    """Whether the folder holds every file that an `auto_map` names. A save of the package's classes copies none."""
    references = auto_map.values() if isinstance(auto_map, dict) else [None]
    return all(isinstance(name, str) and (folder / f"{name.partition('.')[0]}.py").is_file() for name in references)
