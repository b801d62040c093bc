"""The language-model and classification heads."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_outputs import SequenceClassifierOutputWithPast, TokenClassifierOutput
from transformers.utils import ModelOutput

from ..compat.architectures import list_as_causal
from ..compat.generation import with_signature
from ..compat.torch_modules import is_offloaded
from ..layers.checkpointing import chunk_length
from ..ops.linear.entry import project
from ..ops.linear.resolve import resolve_dense
from ..runtime.layer_loop import Decoder
from ..runtime.watch import is_observed
from .balancing import balancing_loss
from .cache import CACHE_KEY
from .config import HybridConfig
from .generation import HybridGenerationMixin
from .losses import IGNORED, divisor, labelled, mean_loss, mean_loss_of_module
from .model import HybridModel
from .outputs import HybridCausalLMOutput, HybridModelOutput
from .pretrained import HybridPreTrainedModel

Inputs = tuple[Tensor | None, Tensor | None, Tensor | None, Cache | None, Tensor | None, bool | None, Cache | None]
Output: TypeAlias = ModelOutput | tuple[object, ...]
_INPUTS = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "use_cache", "cache")


class WithHead(HybridPreTrainedModel):
    """Holds the inner model, of `inner_class`, under `base_model_prefix`. It answers to `model` in every family."""

    inner_class: ClassVar[type[HybridModel]]

    def __init__(self, config: HybridConfig) -> None:
        super().__init__(config)
        self.attach(self.base_model_prefix, self.inner_class(config))
        self.build_head(config)
        self.post_init()

    if not TYPE_CHECKING:  # a type checker would take it for the source of every inherited method

        def __getattr__(self, name: str) -> Tensor | nn.Module:
            path = self.aliases().get(name, name)
            return super().__getattr__(name) if path == name else self.get_submodule(path)

    def __setattr__(self, name: str, value: object) -> None:
        path = self.aliases().get(name, name)
        if path != name and isinstance(value, nn.Module):
            self.attach(path, value)
        else:
            super().__setattr__(name, value)

    @classmethod
    def aliases(cls) -> dict[str, str]:
        """Maps each name by which other libraries reach a module to its path here."""
        return {"model": cls.base_model_prefix}

    def build_head(self, config: HybridConfig) -> None:
        raise NotImplementedError

    def attach(self, path: str, module: nn.Module) -> None:
        """Adds a module under a dotted name."""
        *parents, name = path.split(".")
        owner: nn.Module = self
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.ModuleDict())  # llmcompressor refuses any other module without a forward
            owner = owner.get_submodule(parent)
        nn.Module.__setattr__(owner, name, module)

    @property
    def base_model(self) -> HybridModel:
        return self.get_submodule(self.base_model_prefix)

    def get_decoder(self) -> HybridModel:
        return self.base_model

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.base_model.set_input_embeddings(value)

    def read(self, inputs: Inputs, extra: Mapping[str, object], **options: object) -> HybridModelOutput:
        return self.base_model(**dict(zip(_INPUTS, inputs)), **{**extra, **options, "return_dict": True})

    def deliver(self, output: ModelOutput, extra: Mapping[str, object]) -> Output:
        return output if self.base_model.option(extra, "return_dict") else output.to_tuple()


class HybridForCausalLM(WithHead, HybridGenerationMixin):
    head_path: ClassVar[str] = "lm_head"

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls, "inner_class"):  # a base of families' classes
            return
        list_as_causal(cls.__name__)
        embedding = f"{cls.base_model_prefix}.{cls.inner_class.embedding_name}"
        cls.declare_tied(f"{cls.head_path}.weight", f"{embedding}.weight")

    @classmethod
    def aliases(cls) -> dict[str, str]:
        return {"model": cls.base_model_prefix, "lm_head": cls.head_path}

    def build_head(self, config: HybridConfig) -> None:
        self.loss_type = "ForCausalLM"
        self.attach(self.head_path, nn.Linear(config.hidden_size, self.head_rows(), bias=False))

    def head_rows(self) -> int:
        return self.config.vocab_size

    def get_output_embeddings(self) -> nn.Linear:
        return self.get_submodule(self.head_path)

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.attach(self.head_path, value)

    def resize_token_embeddings(self, *args: object, **kwargs: object) -> nn.Embedding:
        """As in transformers, and the head keeps the number of rows that loading will expect."""
        embeddings, rows = super().resize_token_embeddings(*args, **kwargs), self.head_rows()
        if rows != self.config.vocab_size:
            self.set_output_embeddings(self.resized_head(self.get_output_embeddings(), rows))
        return embeddings

    @with_signature
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = 0,
        cache: Cache | None = None,
        output_router_logits: bool | None = None,
        skip_logits: bool | None = None,
        **extra: object,
    ) -> Output:
        """In training with labels the logits are left out, unless `skip_logits` is False."""
        inputs = (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache, cache)
        return self._forward(inputs, labels, logits_to_keep, output_router_logits, skip_logits, extra)

    def _has_our_forward(self) -> bool:
        """Whether a step may go around `forward`, because no subclass or wrapper has put its own in its place.

        accelerate's wrapper, which moves the arguments between devices, does not count.
        """
        ours = (HybridForCausalLM.forward, HybridForCausalLM.logits, HybridModel.forward)
        outer, inner = (
            getattr(module.forward, "__wrapped__", None) if is_offloaded(module) else module.forward
            for module in (self, self.base_model)
        )
        methods = (outer, self.logits, inner)
        return all(getattr(method, "__func__", None) is function for method, function in zip(methods, ours))

    def logits(self, hidden: Tensor) -> Tensor:
        head, scale = self.get_output_embeddings(), getattr(self.config, "logit_scale", 1.0)
        logits = (project(hidden, head) if isinstance(hidden, Tensor) else head(hidden))[..., : self.config.vocab_size]
        return logits if scale == 1 else logits * scale

    def plain_head(self) -> Tensor | None:
        """The head's weight, if a loss may read that in place of the logits."""
        head, size = resolve_dense(self.get_output_embeddings()), self.config.vocab_size
        if not head or head.bias is not None:
            return None
        return head.data if len(head.data) == size else head.data[:size]

    def _loss_in_chunks(
        self, hidden: Tensor, targets: Tensor, ignored: int, count: Tensor | int | None
    ) -> Tensor | None:
        """Returns the loss without the full logits, or None if the head has to be called on the whole sample.

        A head that is not plain is called on chunks only if the sample is long, and no hook has to see all of it.
        """
        if (weight := self.plain_head()) is not None:
            return mean_loss(hidden, weight, targets, getattr(self.config, "logit_scale", 1.0), ignored, count)
        if hidden.shape[1] > chunk_length(hidden) and not is_observed([self.get_output_embeddings()]):
            return mean_loss_of_module(hidden, self.logits, self.config.vocab_size, targets, ignored, count)
        return None

    def drafting_head(self) -> Decoder:
        """Returns the head that `use_mtp=True` drafts with, and loads it first if need be."""
        raise ValueError(
            f"use_mtp=True needs a multi-token prediction head, and a {self.config.model_type} model has none. "
            "Draft with prompt_lookup_num_tokens or assistant_model."
        )

    def drafting_loss(
        self, inputs: Inputs, extra: Mapping[str, object], hidden: Tensor, targets: Tensor | None
    ) -> Tensor | None:
        """Returns the drafting head's term of the training loss."""
        return None

    def _forward(
        self,
        inputs: Inputs,
        labels: Tensor | None,
        logits_to_keep: int | Tensor | None,
        output_router_logits: bool | None,
        skip_logits: bool | None,
        extra: Mapping[str, object],
    ) -> Output:
        extra, config = dict(extra), self.config
        logits_to_keep = _logits_to_keep(logits_to_keep, extra)
        targets: Tensor | None = extra.get("shift_labels")  # type: ignore[assignment]
        ignored: int = extra.get("ignore_index", IGNORED)  # type: ignore[assignment]
        count: Tensor | int | None = extra.get("num_items_in_batch")  # type: ignore[assignment]
        if targets is None and labels is not None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
        kept = logits_to_keep if isinstance(logits_to_keep, int) else 0
        needed = kept if targets is None else 0
        inner = self.read(inputs, extra, output_router_logits=output_router_logits, kept_positions=needed)
        hidden = inner.last_hidden_state
        wanted = slice(-kept, None) if isinstance(logits_to_keep, int) else logits_to_keep
        keeps_some = kept or not isinstance(logits_to_keep, int)
        if keeps_some and targets is not None and targets.numel() != hidden.shape[0] * hidden.shape[1]:
            hidden, wanted = hidden[:, wanted], slice(None)  # as in transformers, the labels are the kept positions'
        if skip_logits is None:
            skip_logits = self.training and os.environ.get("HYBRIDLM_TRAINING_LOGITS") != "1"
        loss = logits = aux_loss = None
        custom_loss = self.has_custom_loss
        if targets is None:
            logits = self.logits(hidden[:, wanted])
        elif skip_logits and not custom_loss:
            loss = self._loss_in_chunks(hidden, targets, ignored, count)
        if targets is not None and loss is None:
            logits, options = self.logits(hidden), {**extra, "shift_labels": targets.contiguous()}
            if count is not None or not custom_loss:
                options["num_items_in_batch"] = divisor(targets, ignored, count)
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=config.vocab_size, **options)
            logits = logits[:, wanted]
        if self.training and torch.is_grad_enabled():
            drafting_loss = self.drafting_loss(inputs, extra, inner.last_hidden_state, targets)
            loss = loss if loss is None or drafting_loss is None else loss + drafting_loss.to(loss.device)
        if inner.router_logits:
            real = None if inputs[1] is None else inputs[1][:, -inner.last_hidden_state.shape[1] :] != 0
            aux_loss = balancing_loss(self.base_model.blocks, inner.router_logits, real)
            if loss is not None and targets is not None:
                # Under gradient accumulation Trainer adds the batches' losses up, so each may bring only its share.
                share = 1.0 if count is None else labelled(targets, ignored) / divisor(targets, ignored, count)
                loss = loss + (config.router_aux_loss_coef * share * aux_loss.to(targets.device)).to(loss.device)
        output = HybridCausalLMOutput(
            loss=loss,
            aux_loss=aux_loss,
            logits=logits,
            hidden_states=inner.hidden_states,
            attentions=inner.attentions,
            router_logits=inner.router_logits,
            **{CACHE_KEY: getattr(inner, CACHE_KEY)},
        )
        return self.deliver(output, extra)


def _logits_to_keep(given: int | Tensor | None, extra: dict[str, object]) -> int | Tensor:
    """The publishers' code has three other names for this argument. They count too, and are taken out of `extra`."""
    count: int | None = extra.pop("num_logits_to_keep", None)  # type: ignore[assignment]
    whole, last = extra.pop("calc_logits_for_entire_prompt", None), extra.pop("generation_mode", None)
    if count is not None:
        return count
    return 1 if whole is False or last else 0 if given is None else given


class HybridForSequenceClassification(WithHead):
    """Classifies by each row's last real token."""

    def build_head(self, config: HybridConfig) -> None:
        self.loss_type, self.num_labels = "ForSequenceClassification", config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **extra: object,
    ) -> Output:
        inner = self.read(
            (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache, cache), extra
        )
        logits = self.score(inner.last_hidden_state)
        rows, time = logits.shape[:2]
        last = torch.arange(time, device=logits.device).expand(rows, time)  # padding repeats the token before it
        if input_ids is not None and self.config.pad_token_id is not None:
            last = last * (input_ids != self.config.pad_token_id).to(logits.device)
        pooled = logits[torch.arange(rows, device=logits.device), last.amax(dim=1)]
        loss = None
        if labels is not None:
            options = {} if self.has_custom_loss else {"num_items_in_batch": divisor(labels, IGNORED, None)}
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=pooled, config=self.config, **options)
        output = SequenceClassifierOutputWithPast(
            loss=loss,
            logits=pooled,
            hidden_states=inner.hidden_states,
            attentions=inner.attentions,
            **{CACHE_KEY: getattr(inner, CACHE_KEY)},
        )
        return self.deliver(output, extra)


class HybridForTokenClassification(WithHead):
    def build_head(self, config: HybridConfig) -> None:
        self.loss_type, self.num_labels = "ForTokenClassification", config.num_labels
        rates = (getattr(config, key, None) for key in ("classifier_dropout", "hidden_dropout"))
        self.dropout = nn.Dropout(next((rate for rate in rates if rate is not None), 0.1))
        self.score = nn.Linear(config.hidden_size, config.num_labels)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **extra: object,
    ) -> Output:
        inputs = (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, bool(use_cache), cache)
        inner = self.read(inputs, extra)
        logits, loss = self.score(self.dropout(inner.last_hidden_state)), None
        if labels is not None:
            options = {} if self.has_custom_loss else {"num_items_in_batch": divisor(labels, IGNORED, None)}
            loss = self.loss_function(logits, labels, self.config, **options)
        output = TokenClassifierOutput(
            loss=loss, logits=logits, hidden_states=inner.hidden_states, attentions=inner.attentions
        )
        return self.deliver(output, extra)
