"""Tensors that loading skips, and that can still be read from the checkpoint later."""

import os
from dataclasses import dataclass

from torch import Tensor
from transformers.modeling_utils import load_state_dict

from ..compat.loader import LoadConfig
from .checked_load import stored_tensors
from .files import CheckpointError


@dataclass
class Deferred:
    """The tensors whose names begin with `prefix`: those of a state dict, or the files that hold some, with stamps."""

    prefix: str
    source: str
    tensors: dict[str, Tensor]
    files: dict[str, tuple[int, int] | None]

    @classmethod
    def find(
        cls, prefix: str, tensors: dict[str, Tensor] | None, files: list[str], config: LoadConfig
    ) -> "Deferred | None":
        if tensors is not None:
            own = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            return cls(prefix, "the state dict", own, {}) if own else None
        if config.sharded_metadata:  # its index saves reading every header again
            shards = {shard for name, shard in config.sharded_metadata["weight_map"].items() if name.startswith(prefix)}
            files = [file for file in files if os.path.basename(file) in map(os.path.basename, shards)]
        holding = [file for file in files if any(name.startswith(prefix) for name in stored_tensors(None, [file])[0])]
        stamps = {os.path.abspath(file): _stamp(file) for file in holding}
        return cls(prefix, str(config.pretrained_model_name_or_path), {}, stamps) if stamps else None

    def read(self) -> dict[str, Tensor]:
        """A file's tensors are memory-mapped, so the others in it cost nothing."""
        tensors = dict(self.tensors)
        for file, stamp in self.files.items():
            if _stamp(file) != stamp:
                raise CheckpointError(
                    f"{file} has been changed or removed since the model was loaded, so its `{self.prefix}` tensors "
                    "cannot be read. Load the model again, from a checkpoint that has them."
                )
            tensors.update({name: t for name, t in load_state_dict(file).items() if name.startswith(self.prefix)})
        return tensors


def _stamp(file: str) -> tuple[int, int] | None:
    return (os.path.getsize(file), os.stat(file).st_mtime_ns) if os.path.isfile(file) else None
