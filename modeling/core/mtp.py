"""A multi-token prediction head: a few layers that take a token and the hidden state before it to the token after it.

It shares the model's embedding and `lm_head`, and is built only when it is first used.
"""

import copy
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat.dispatch import run_on
from ..layers.layer import Layer, Mixer
from ..layers.router import Router
from ..loading.tensors import quantised_module
from ..ops.backends import say_once
from ..ops.memory import free_bytes
from ..runtime.ends import home_device
from ..runtime.padded_pass import Wanted, padded_pass
from ..runtime.resolved import drop_stale_graphs
from ..state.batch import Batch, Tail
from .cache import CACHE_NAMES
from .config import HybridConfig
from .heads import HybridForCausalLM, Inputs
from .inputs import document_starts, read_mask
from .losses import IGNORED, divisor
from .model import HybridModel
from .outputs import HybridModelOutput

TRAINED_DEPTH = 2  # drafts in a row, so that the head also learns to go on from its own output
HEAD_NOT_TRAINED = (
    "`mtp_loss_coef` does not train the drafting head here. It adds to the loss that a causal model's forward computes "
    "from `labels`, and this caller computes its own. In a subclass of TRL's SFTTrainer, set "
    "`compute_loss = transformers.Trainer.compute_loss`."
)
_IN_HEAD = re.compile(r"(?:^|\.)(mtp\..+)")
_LOADING = threading.Lock()


class DraftingHead(nn.Module):
    """A decoder whose input is a token's embedding joined to a hidden state. Its last layer norms the output."""

    peers = None

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.routed = [any(isinstance(module, Router) for module in layer.modules()) for layer in self.layers]
        stateless = max((module.index + 1 for module in self.modules() if isinstance(module, Mixer)), default=0)
        self.positionwise_from = stateless if stateless < len(self.layers) else None

    @property
    def blocks(self) -> Sequence[Layer]:
        return self.layers  # type: ignore[return-value]

    def get_input_embeddings(self) -> nn.Module:
        return nn.Identity()

    def final_modules(self) -> list[nn.Module]:
        return []

    def begin(self, embeddings: Tensor) -> Tensor:
        return embeddings

    def finish(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> Tensor:
        return residual

    def cut_shared(self, shared: list[Tensor], tail: Tail) -> list[Tensor]:
        return shared

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DraftingHead":
        super()._apply(fn, recurse)
        drop_stale_graphs(self)
        return self


class HeadLoader(HybridModel):
    """A model that is the head alone, so that from_pretrained reads it with all its checks and formats."""

    def __init__(self, config: HybridConfig) -> None:
        super().__init__(config)
        self.mtp, self.embed_tokens, self.norm = self.new_head(config), nn.Identity(), nn.Identity()
        self.post_init()

    @staticmethod
    def new_head(config: HybridConfig) -> DraftingHead:
        raise NotImplementedError

    @property
    def blocks(self) -> Sequence[Layer]:
        return self.mtp.blocks

    def unused_tensors(self) -> list[str]:
        """A checkpoint may hold further heads after the first."""
        return [_IN_HEAD.pattern]


class BeforeDraftingHead(HybridModel):
    """The inner model of a `WithDraftingHead`."""

    def unused_tensors(self) -> list[str]:
        return [*super().unused_tensors(), _IN_HEAD.pattern]

    def _forward(self, *arguments: object) -> HybridModelOutput | tuple[object, ...]:
        """Only the causal model passes `kept_positions`. TRL bypasses it, and so would not train the head."""
        extra = arguments[-1]
        if self.config.mtp_loss_coef and self.training and isinstance(extra, Mapping) and "kept_positions" not in extra:
            say_once(HEAD_NOT_TRAINED)
        return super()._forward(*arguments)  # type: ignore[arg-type]


class WithDraftingHead(HybridForCausalLM):
    """Its config has `num_nextn_predict_layers` and `mtp_loss_coef`. With the latter, the head is one of its modules.

    Otherwise the head's tensors are among the unused ones. The head that drafting builds from them stays outside the
    model's modules, so that drafting changes no state dict, adapter or optimiser.
    """

    loader_class: ClassVar[type[HeadLoader]]
    drafting_path: ClassVar[str] = "mtp"
    _frozen_head: DraftingHead | None = None

    @classmethod
    def aliases(cls) -> dict[str, str]:
        return {**super().aliases(), "mtp": cls.drafting_path}

    def build_head(self, config: HybridConfig) -> None:
        super().build_head(config)
        self._trains_head = bool(config.mtp_loss_coef)
        if self._trains_head:
            self.attach(self.drafting_path, self.loader_class.new_head(config))

    def drafting_head(self) -> DraftingHead:
        if self._trains_head:
            return self.mtp
        with _LOADING:
            head = self.__dict__["_frozen_head"] = self._frozen_head or self._load_head()
        return head

    def _load_head(self) -> DraftingHead:
        tensors = {match[1]: tensor for name, tensor in self.unused.items() if (match := _IN_HEAD.search(name))}
        if not (declared := self.config.head_pattern) or not tensors:
            cause = "it was loaded without `mtp.` tensors" if declared else "its config declares no head"
            raise ValueError(
                f"use_mtp=True needs a multi-token prediction head, and this {self.config.model_type} model has none: "
                f"{cause}. Draft with prompt_lookup_num_tokens or assistant_model, or train one with `mtp_loss_coef`."
            )
        config: HybridConfig = copy.deepcopy(self.config)
        config.mtp_loss_coef = 1.0  # the head is then no unused part, and its format counts
        config.__dict__.pop("distributed_config", None)  # every process has the whole head
        if not any(map(quantised_module, tensors)):
            config.__dict__.pop("quantization_config", None)
        with torch.inference_mode(False):
            options = {"config": config, "state_dict": tensors, "dtype": self.dtype, "keep_unused_tensors": False}
            loader = self.loader_class.from_pretrained(None, **options)
            assert isinstance(loader, HeadLoader)
            home = home_device(self)
            others = {weight.device for weight in self.parameters() if weight.device.type == home.type} - {home}
            # A device_map has kept no room for the head, so it goes where the most is left.
            device = max([home, *others], key=free_bytes) if others else home
            head = loader.mtp.requires_grad_(False).to(device)
            if device != home:
                run_on(head.layers, device)
            return head

    def take_unused(self, tensors: dict[str, Tensor]) -> None:
        if any(map(_IN_HEAD.search, tensors)):
            self._frozen_head = None
        super().take_unused(tensors)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "WithDraftingHead":
        if self._frozen_head is not None:
            self._frozen_head._apply(fn)
        return super()._apply(fn, recurse)

    def drafting_loss(
        self, inputs: Inputs, extra: Mapping[str, object], hidden: Tensor, targets: Tensor | None
    ) -> Tensor | None:
        """The head's mean cross entropy over the depths. Position s joins token s to the output at the one before."""
        if not self.config.mtp_loss_coef:
            return None
        if targets is None:
            say_once(HEAD_NOT_TRAINED)
            return None
        ids, mask, position_ids, _, embeddings, *_ = inputs
        (rows, time, _), device = hidden.shape, hidden.device
        if not self._trains_head:
            raise ValueError("`mtp_loss_coef` was set after the model was built. Pass it to from_pretrained.")
        if targets.numel() != rows * time or any(extra.get(name) for name in CACHE_NAMES) or inputs[3] or inputs[6]:
            raise ValueError("`mtp_loss_coef` needs a label for every position, and no filled cache. Set it to 0.")
        marks = read_mask(mask, rows, time, 0)
        starts = document_starts(marks, rows, time, position_ids, extra)
        real = torch.ones(rows, time, dtype=torch.bool, device="cpu") if marks.real is None else marks.real
        ranks, targets = _ranks(real, starts), targets.reshape(rows, time).to(device)
        embeddings = self.get_input_embeddings()(ids) if embeddings is None else embeddings
        embeddings = embeddings.to(hidden).masked_fill(~real[..., None].to(device), 0)
        ignored: int = extra.get("ignore_index", IGNORED)  # type: ignore[assignment]
        # The divisor is that of the model's own loss, so that accumulated batches add up to one large batch.
        count, losses = divisor(targets, ignored, extra.get("num_items_in_batch")), []  # type: ignore[arg-type]
        for depth in range(1, TRAINED_DEPTH + 1):
            joined, read = torch.cat([embeddings, F.pad(hidden[:, :-1], (0, 0, 1, 0))], dim=-1), ranks >= depth
            later = None if starts is None else (ranks == depth) & (read.cumsum(dim=1) > 1)
            hidden = padded_pass(self.mtp, joined, read, later, Wanted(), None)[0].to(embeddings)
            losses.append(self._token_loss(hidden, targets.masked_fill(~read.to(device), ignored), ignored, count))
        return self.config.mtp_loss_coef * torch.stack(losses).mean()

    def _token_loss(self, hidden: Tensor, targets: Tensor, ignored: int, count: Tensor) -> Tensor:
        if (loss := self._loss_in_chunks(hidden, targets, ignored, count)) is not None:
            return loss
        logits = self.logits(hidden).flatten(0, 1).float()
        total = F.cross_entropy(logits, targets.flatten().to(logits.device), ignore_index=ignored, reduction="sum")
        return total / count.to(total.device)


def _ranks(real: Tensor, starts: Tensor | None) -> Tensor:
    """How many real tokens come before each in its document; -1 at padding."""
    before = real.cumsum(dim=1) - 1
    first = 0 if starts is None else torch.where(starts, before, 0).cummax(dim=1).values
    return torch.where(real, before - first, -1)
