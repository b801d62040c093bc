"""The base classes of decoder layers and of the mixers that keep a state."""

from torch import Tensor, nn

from ..compat.checkpointing import CheckpointingLayer
from ..ops.access import Recurrent
from ..state.batch import Batch
from ..state.padded_batch import PaddedBatch
from ..state.specs import RecurrentSpec, StateSpec
from .checkpointing import Block, Checkpoint, block_outputs, run_long


class Mixer(nn.Module):
    """Mixes over time. `index` is its layer, and `spec` what it keeps for each sequence."""

    # Children whose weights the in-place kernels read themselves, so those run only while these are not wrapped.
    read_by_kernels: tuple[str, ...] = ()
    # Children that those kernels fuse or call on flat tokens. Like the others, they then have no hook.
    fused_by_kernels: tuple[str, ...] = ()

    def __init__(self, index: int, spec: StateSpec) -> None:
        super().__init__()
        self.index, self.spec = index, spec

    @property
    def has_prefill_kernels(self) -> bool:
        """Whether the in-place kernels take several tokens of a sequence at this mixer's sizes and settings."""
        return True


class RecurrentMixer(Mixer):
    spec: RecurrentSpec

    def state(self, batch: Batch) -> Recurrent:
        return batch.recurrent(self.index, self.spec)


class Layer(CheckpointingLayer):
    """A decoder layer. One with a single block writes `run`, and one with two writes `run_mixer` and `run_mlp`.

    `shared` holds the tensors that layers hand on beside the hidden states, and a layer may only append to them. They
    and the router's logits are positional arguments and results because reentrant checkpointing passes gradients
    through nothing else.
    """

    shares = 0  # how many tensors it hands on
    shared_width = 0  # their last axis, wherever a pipeline may be cut after this layer
    adapt_checkpoint = staticmethod(Checkpoint)

    @property
    def older_names(self) -> dict[str, str]:
        """From the paths that some checkpoints give this layer's modules to today's. They are read, never written."""
        return {}

    @property
    def has_two_blocks(self) -> bool:
        return type(self).run is Layer.run

    def run(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        """Takes and returns the residual stream and a block's output apart, so that the next norm can add them."""
        residual, hidden, *handed_on = self.run_mixer(residual, hidden, batch, *shared)
        return self.run_mlp(residual, hidden, batch, *handed_on)

    def run_mixer(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def run_mlp(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def outputs(self, residual: Tensor, batch: Batch, *shared: Tensor) -> list[Tensor]:
        return block_outputs(self.run, residual, batch, shared)

    def _long_blocks(self) -> list[tuple[Block, bool]]:
        """Returns the parts of `run` on a long sample, each with whether it attends, and so needs all of it."""
        attends = any(isinstance(part, Mixer) and not isinstance(part, RecurrentMixer) for part in self.modules())
        return (
            [(self.run_mixer, True), (self.run_mlp, False)]
            if attends and self.has_two_blocks
            else [(self.run, attends)]
        )

    def forward(self, residual: Tensor, batch: Batch, *shared: Tensor) -> Tensor | tuple[Tensor, ...]:
        if isinstance(batch, PaddedBatch) and batch.chunk_length:
            outputs = run_long(self._long_blocks(), self.checkpoint, residual, batch, shared)
        else:
            replayed = batch.replay and batch.replay(self, residual, *shared)
            outputs = replayed or self.outputs(residual, batch, *shared)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]
