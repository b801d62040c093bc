"""Reads a checkpoint one tensor at a time."""

from typing import Protocol

from safetensors import safe_open
from torch import Tensor

from modeling.loading.files import CheckpointError, Shapes
from modeling.loading.spellings import Spellings
from modeling.loading.tensors import quantised_module
from modeling.loading.unused import used_names
from modeling.loading.writing import MODELOPT_FILE

from .checkpoint import Checkpoint


class Weights(Protocol):
    """A model's tensors under the hub's names, with one for each expert. Each is read when it is asked for."""

    shapes: Shapes

    def __getitem__(self, name: str) -> Tensor: ...


class StoredWeights:
    """The `Weights` of a checkpoint. `way_out` ends the error for one that is quantised."""

    def __init__(self, checkpoint: Checkpoint, way_out: str) -> None:
        (paths, shapes), model = checkpoint.checked_weights(), checkpoint.empty_model(stack_experts=False)
        declared = (
            getattr(checkpoint.config, "quantization_config", None) or (checkpoint.folder / MODELOPT_FILE).exists()
        )
        if declared or any(map(quantised_module, used_names(model, shapes))):
            raise CheckpointError(f"{checkpoint.folder} is quantised already. {way_out}")
        # Pages that were read through a memory map would stay resident. A file closes with its last reference.
        files = [safe_open(path, "pt", backend="pread") for path in paths]  # type: ignore[call-arg]
        self._homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self._sources = Spellings(model).sources(shapes, in_memory=True)
        self.shapes = {name: source.shape(shapes) for name, source in self._sources.items()}

    def __getitem__(self, name: str) -> Tensor:
        source = self._sources[name]
        return source.read(self._homes[source.name]).contiguous()
