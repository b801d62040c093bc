"""The language-model and classification heads."""

import os
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import (
    MoeCausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
    TokenClassifierOutput,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..ops.linear.entry import plain
from ..ops.loss.entry import linear_cross_entropy
from .balancing import balancing_loss
from .cache import CACHE_KEY
from .generation import HybridGenerationMixin
from .model import HybridModel
from .pretrained import HybridPreTrainedModel


class WithHead(HybridPreTrainedModel):
    """Holds the inner model, of `inner_class`, under `base_model_prefix`."""

    inner_class: ClassVar[type[HybridModel]]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.attach(self.base_model_prefix, self.inner_class(config))
        self.build_head(config)
        self.post_init()

    def build_head(self, config: Any) -> None:
        raise NotImplementedError

    def attach(self, path: str, module: nn.Module) -> None:
        """Adds a module under a dotted name."""
        *parents, name = path.split(".")
        owner: Any = self
        for parent in parents:
            if parent not in owner._modules:
                owner.add_module(parent, nn.Module())
            owner = owner._modules[parent]
        owner.add_module(name, module)

    @property
    def base_model(self) -> Any:
        return self.get_submodule(self.base_model_prefix)

    def get_decoder(self) -> Any:
        return self.base_model

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.base_model.set_input_embeddings(value)

    def read(self, extra: dict[str, Any], *inputs: Any, **options: Any) -> Any:
        return self.base_model(*inputs, **{**extra, **options, "return_dict": True})

    def deliver(self, output: Any, extra: dict[str, Any]) -> Any:
        return output if self.base_model.option(extra, "return_dict") else output.to_tuple()


class HybridForCausalLM(WithHead, HybridGenerationMixin):
    head_path: ClassVar[str] = "lm_head"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Trainer's label smoothing shifts the labels only for the class names in this table.
        if cls.__name__ not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[f"hybridlm_{cls.__name__}"] = cls.__name__
        embedding = f"{cls.base_model_prefix}.{cls.inner_class.embedding_name}"
        cls._tied_weights_keys = {f"{cls.head_path}.weight": f"{embedding}.weight"}

    def build_head(self, config: Any) -> None:
        self.loss_type = "ForCausalLM"
        self.attach(self.head_path, nn.Linear(config.hidden_size, self.head_rows(), bias=False))

    def head_rows(self) -> int:
        return self.config.vocab_size

    def get_output_embeddings(self) -> Any:
        return self.get_submodule(self.head_path)

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.attach(self.head_path, value)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, and the head keeps the number of rows that loading will expect."""
        embeddings, rows = super().resize_token_embeddings(*args, **kwargs), self.head_rows()
        if rows != self.config.vocab_size:
            head = self._get_resized_lm_head(self.get_output_embeddings(), rows, mean_resizing=False)
            self.set_output_embeddings(head)
        return embeddings

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = 0,
        cache: Any = None,
        output_router_logits: bool | None = None,
        skip_logits: bool | None = None,
        **extra: Any,
    ) -> Any:
        """In training with labels the logits are left out, unless `skip_logits` is False."""
        targets = extra.get("shift_labels")
        if targets is None and labels is not None:
            targets = F.pad(labels[..., 1:], (0, 1), value=extra.get("ignore_index", -100))
        logits_to_keep = 0 if logits_to_keep is None else logits_to_keep
        kept = logits_to_keep if isinstance(logits_to_keep, int) else 0
        inner = self.read(
            extra, input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache,
            cache=cache, output_router_logits=output_router_logits, kept_positions=kept if targets is None else 0,
        )  # fmt: skip
        hidden, head, config = inner.last_hidden_state, self.get_output_embeddings(), self.config
        scale = getattr(config, "logit_scale", 1.0)
        if skip_logits is None:
            skip_logits = self.training and os.environ.get("HYBRIDLM_TRAINING_LOGITS") != "1"
        loss = logits = aux_loss = None
        custom_loss = hasattr(self, "_loss_function")
        if targets is not None and skip_logits and plain(head) and head.bias is None and not custom_loss:
            weight = head.weight if len(head.weight) == config.vocab_size else head.weight[: config.vocab_size]
            loss = _mean_loss(hidden, weight, targets, scale, extra)
        else:
            wanted = slice(-kept, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits = head(hidden if targets is not None else hidden[:, wanted])[..., : config.vocab_size]
            logits = logits if scale == 1 else logits * scale
            if targets is not None:
                options = {**extra, "shift_labels": targets.contiguous()}
                loss = self.loss_function(logits=logits, labels=labels, vocab_size=config.vocab_size, **options)
                logits = logits[:, wanted]
        if inner.router_logits:
            real = None if attention_mask is None else attention_mask[:, -hidden.shape[1] :] != 0
            aux_loss = balancing_loss(self.base_model.blocks, inner.router_logits, real)
            if loss is not None and targets is not None:
                weight = config.router_aux_loss_coef * _share_of_step(targets, extra)
                loss = loss + (weight * aux_loss.to(targets.device)).to(loss.device)
        output = MoeCausalLMOutputWithPast(
            loss=loss,
            aux_loss=aux_loss,
            logits=logits,
            hidden_states=inner.hidden_states,
            attentions=inner.attentions,
            router_logits=inner.router_logits,
            **{CACHE_KEY: getattr(inner, CACHE_KEY)},
        )
        return self.deliver(output, extra)


def _mean_loss(hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, extra: dict[str, Any]) -> Tensor:
    if targets.numel() != hidden.shape[0] * hidden.shape[1]:
        raise ValueError(
            f"labels is {tuple(targets.shape)}, but the input {tuple(hidden.shape[:2])}. Pass one a token."
        )
    ignored, targets = extra.get("ignore_index", -100), targets.flatten().to(weight.device)
    hidden = hidden.flatten(0, 1).to(weight.device)
    total = linear_cross_entropy(hidden, weight, targets, logit_scale=scale, ignore_index=ignored)
    count = extra.get("num_items_in_batch")
    return total / torch.as_tensor((targets != ignored).sum() if count is None else count, device=total.device)


def _share_of_step(targets: Tensor, extra: dict[str, Any]) -> Tensor | float:
    """Under gradient accumulation Trainer adds the batches' losses up, so each may bring only its share."""
    count = extra.get("num_items_in_batch")
    labelled = (targets != extra.get("ignore_index", -100)).sum()
    return 1.0 if count is None else labelled / torch.as_tensor(count, device=labelled.device)


class HybridForSequenceClassification(WithHead):
    """Classifies by each row's last real token."""

    def build_head(self, config: Any) -> None:
        self.loss_type, self.num_labels = "ForSequenceClassification", config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Any = None,
        **extra: Any,
    ) -> Any:
        inputs = (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache)
        inner = self.read(extra, *inputs, cache=cache)
        logits = self.score(inner.last_hidden_state)
        rows, time = logits.shape[:2]
        last = torch.arange(time, device=logits.device).expand(rows, time)  # padding repeats the token before it
        if input_ids is not None and self.config.pad_token_id is not None:
            last = last * (input_ids != self.config.pad_token_id).to(logits.device)
        pooled = logits[torch.arange(rows, device=logits.device), last.amax(dim=1)]
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=pooled, config=self.config)
        output = SequenceClassifierOutputWithPast(
            loss=loss,
            logits=pooled,
            hidden_states=inner.hidden_states,
            attentions=inner.attentions,
            **{CACHE_KEY: getattr(inner, CACHE_KEY)},
        )
        return self.deliver(output, extra)


class HybridForTokenClassification(WithHead):
    def build_head(self, config: Any) -> None:
        self.loss_type, self.num_labels = "ForTokenClassification", config.num_labels
        rates = (getattr(config, key, None) for key in ("classifier_dropout", "hidden_dropout"))
        self.dropout = nn.Dropout(next((rate for rate in rates if rate is not None), 0.1))
        self.score = nn.Linear(config.hidden_size, config.num_labels)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Any = None,
        **extra: Any,
    ) -> Any:
        inputs = (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, bool(use_cache))
        inner = self.read(extra, *inputs, cache=cache)
        logits = self.score(self.dropout(inner.last_hidden_state))
        loss = None if labels is None else self.loss_function(logits, labels, self.config)
        output = TokenClassifierOutput(
            loss=loss, logits=logits, hidden_states=inner.hidden_states, attentions=inner.attentions
        )
        return self.deliver(output, extra)
