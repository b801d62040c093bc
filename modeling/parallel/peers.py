"""Keeps in step the processes that run one batch together. A difference between them would hang, or mix up tokens."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from ..ops.devices import on_device
from ..runtime.layer_loop import Decoder
from ..runtime.others import Limits
from ..runtime.padded_pass import Wanted
from ..runtime.resolved import resolve_model
from .collectives import over_nccl
from .divided import divided_blocks
from .link import Link
from .pipeline import NO_TRAINING, Pipeline
from .portion import Portion


class Peers:
    """groups: those of tensor and of pipeline parallelism. `runtime.others.Others` describes the other attributes."""

    def __init__(self, groups: list[ProcessGroup], pipeline: Pipeline | None, capturable: bool) -> None:
        self.groups, self.pipeline, self.capturable, self.limits = groups, pipeline, capturable, Limits()
        self.portion: Portion | None = None if pipeline is None else pipeline.portion
        self._blocks: list[tuple[str, list[nn.Module]]] = []

    @cached_property
    def link(self) -> Link:
        return Link(self.groups)

    def note_blocks(self, model: PreTrainedModel) -> None:
        self._blocks = divided_blocks(model.base_model)

    @torch.compiler.disable
    def begin(self, model: Decoder, tokens: Tensor, real: Tensor | None, wanted: Wanted, training: bool) -> None:
        """Refuses a forward that the divided model cannot run, and checks that all processes have the same input."""
        self._check_usable(model)
        if self.pipeline is not None and training:
            raise ValueError(NO_TRAINING)
        if self.pipeline is not None and wanted.inner:
            raise ValueError(
                "output_hidden_states, output_attentions and output_router_logits are not supported under pp_size. "
                "Set them to False, or load the model with tp_size or device_map."
            )
        if self.groups:
            marks = (None if tokens.ndim == 3 else tokens, real)
            self._agree(model, *tokens.shape[:2], wanted.kept, *map(_checksum, marks))

    def check_batchable(self, model: PreTrainedModel) -> None:
        if math.prod(group.size() for group in self.groups) != dist.get_world_size():
            raise ValueError(
                "Continuous batching is not supported where fsdp_size or dp_replicate_size is combined with tp_size or "
                "ep_size. Call generate() with a padded batch, or load the model without them."
            )
        self._check_usable(model.base_model)

    def _check_usable(self, model: Decoder) -> None:
        assert isinstance(model, nn.Module)
        if "link" in vars(self):
            self.link.check()
            if self.link.busy:
                raise ValueError(
                    "While a manager runs under tp_size, pp_size or ep_size, nothing else may call the model: neither "
                    "forward, generate() or another manager, nor a request's `guidance_scale`. Stop the manager first."
                )
        if any(list(model.get_submodule(path).modules()) != modules for path, modules in self._blocks):
            raise ValueError(
                "A block that is split by tp_size or ep_size cannot take adapters. Merge them into the checkpoint "
                "first, or train them under FSDP2."
            )

    def broadcast(self, tensor: Tensor) -> None:
        """Fills it with the first process's values. Over NCCL the host does not wait for them."""
        for group in self.groups:
            dist.broadcast(tensor, group=group, group_src=0)

    def _most(self, numbers: list[int], device: torch.device) -> list[int]:
        """The largest that any process has in each place."""
        most = torch.tensor(numbers, dtype=torch.long, device="cpu")
        for group in self.groups:
            most = most.to(device if over_nccl(group) else "cpu")
            dist.all_reduce(most, dist.ReduceOp.MAX, group)
        return most.tolist()

    def _agree(self, model: Decoder, *numbers: int) -> None:
        """Chooses the form of pass that all processes can run, and checks that they hold the same numbers."""
        resolved = resolve_model(model)
        both_ways = [*numbers, *(-number for number in numbers)]
        found, flags = self._most([*resolved.own_limits(), *both_ways], _device(model)), len(Limits._fields)
        if found[flags:] != both_ways:
            raise ValueError(
                "The processes that share a model by tp_size or pp_size were given different inputs. Pass the same "
                "tokens, mask and settings in all of them. For a batch in each process, use fsdp_size."
            )
        self.limits = Limits(*map(bool, found[:flags]))
        resolved.follow(self.limits)

    def lead_generation(self, model: PreTrainedModel) -> None:
        model.generate = partial(self._generate, model, model.generate)

    def _generate(
        self, whole: PreTrainedModel, generate: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Every process samples for itself, so all take on the random state of the first."""
        configs = (whole.generation_config, *args, kwargs.get("generation_config"))
        if kwargs.get("max_time") is not None or any(getattr(c, "max_time", None) is not None for c in configs):
            raise ValueError(
                "max_time would stop each process of tp_size or pp_size at another token, and leave the others "
                "waiting. Use max_new_tokens."
            )
        self._check_usable(whole.base_model)
        self._agree(whole.base_model)
        device, generators = _device(whole.base_model), [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        states = [generator.get_state() for generator in generators]
        with on_device(device):
            for group in self.groups:
                dist.broadcast_object_list(states, group=group, group_src=0)
            for generator, state in zip(generators, states):
                generator.set_state(state)
            return generate(*args, **kwargs)


def _device(model: Decoder) -> torch.device:
    return next(model.get_input_embeddings().parameters()).device


def _checksum(values: Tensor | None) -> int:
    if values is None:
        return 0
    return int((values.flatten() * torch.arange(1, values.numel() + 1, device=values.device)).sum())
