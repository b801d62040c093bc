"""The inner model: from tokens, padding, packing and a cache to the final hidden states."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, fx, nn
from transformers.cache_utils import Cache

from ..compat.torch_compile import cached_forward, register
from ..compat.triton_cache import prepare_triton
from ..layers.layer import Layer
from ..layers.router import Router
from ..parallel.peers import Peers
from ..runtime.padded_pass import Wanted
from ..runtime.prefill import read
from ..runtime.resolved import drop_stale_graphs
from ..state.batch import Batch, Tail
from ..state.journal import Call
from ..state.layout import place_weights
from .cache import CACHE_KEY, HybridCache, as_hybrid, cache_handle, given_cache, is_hybrid, rows_of
from .inputs import check_arguments, document_starts, given_tokens, packed_into_cache, read_mask
from .outputs import HybridModelOutput
from .pretrained import HybridPreTrainedModel
from .tracing import traced_forward


class HybridModel(HybridPreTrainedModel):
    """A family's inner model builds its modules under the hub's names, then calls `post_init`."""

    embedding_name: ClassVar[str] = "embed_tokens"
    norm_name: ClassVar[str] = "norm"
    # From this layer on, a position depends on the others only through what earlier layers share.
    positionwise_from: int | None = None
    peers: Peers | None = None  # under tensor, pipeline or expert parallelism

    @property
    def blocks(self) -> Sequence[Layer]:
        return self.layers

    @property
    def final_norm(self) -> nn.Module:
        return getattr(self, self.norm_name)

    def final_modules(self) -> list[nn.Module]:
        """Returns the modules that `finish` calls."""
        return [self.final_norm]

    def begin(self, embeddings: Tensor) -> Tensor:
        """The residual stream before the first layer."""
        return embeddings

    def finish(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> Tensor:
        return self.final_norm(residual, hidden, batch.dtype)[0]

    def cut_shared(self, shared: list[Tensor], tail: Tail) -> list[Tensor]:
        """Cuts the shared tensors down to the parts that the tail's tokens read."""
        return [tail.take(tensor) for tensor in shared]

    def new_embedding(self) -> nn.Embedding:
        config = self.config
        has_row = config.pad_token_id is not None and 0 <= config.pad_token_id < config.vocab_size
        return nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id if has_row else None)

    def layer_class_names(self) -> list[str]:
        return [type(layer).__qualname__ for layer in self.blocks]

    def post_init(self) -> None:
        self.routed = [any(isinstance(m, Router) for m in layer.modules()) for layer in self.blocks]
        register(self)
        prepare_triton()
        super().post_init()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        register(self)

    def get_input_embeddings(self) -> nn.Module:
        return getattr(self, self.embedding_name)

    def set_input_embeddings(self, value: nn.Module) -> None:
        setattr(self, self.embedding_name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HybridModel":
        super()._apply(fn, recurse)
        drop_stale_graphs(self)  # frees their memory when the model leaves the GPU
        return self

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **extra: object,
    ) -> HybridModelOutput | tuple[object, ...]:
        """`position_ids` only marks where packed samples begin: positions are counted from the real tokens."""
        # llmcompressor rewrites a forward's own source, and fails on much of Python. So forwards only delegate.
        return self._forward(
            input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache, cache, extra
        )

    def _forward(
        self,
        input_ids: Tensor | None,
        mask: Tensor | None,
        position_ids: Tensor | None,
        past_key_values: Cache | None,
        inputs_embeds: Tensor | None,
        use_cache: bool | None,
        cache: Cache | None,
        extra: Mapping[str, object],
    ) -> HybridModelOutput | tuple[object, ...]:
        if isinstance(tokens := inputs_embeds if input_ids is None else input_ids, fx.Proxy):
            others = {**extra, "past_key_values": past_key_values, "cache": cache, "use_cache": use_cache}
            hidden = traced_forward(self, tokens, input_ids is not None, mask, position_ids, others)
            return HybridModelOutput(last_hidden_state=hidden)
        tokens = given_tokens(input_ids, inputs_embeds)
        extra = {**extra, "past_key_values": past_key_values, "cache": cache}
        cache = given_cache(extra)
        layers = tuple(range(len(self.blocks))) if self.option(extra, "output_hidden_states") else ()
        weights: list[tuple[Tensor, int | None]] | None = [] if self.option(extra, "output_attentions") else None
        wanted = Wanted(0, layers, self.option(extra, "output_router_logits"), weights)
        wanted.kept = 0 if wanted.inner else extra.get("kept_positions", 0)  # type: ignore[assignment]
        caching = self._caches(cache, use_cache)
        if not (caching and torch.compiler.is_compiling()):
            output = self._read(tokens, mask, position_ids, cache, caching, wanted, extra)
        elif is_hybrid(cache) and tokens.shape[1] == 1 and not (wanted.inner or torch.is_grad_enabled()):
            embeddings = self.get_input_embeddings()(tokens) if tokens.ndim == 2 else tokens
            hidden = cached_forward(id(self), cache_handle(cache), embeddings, mask, wanted.kept)
            output = HybridModelOutput(last_hidden_state=hidden, **{CACHE_KEY: cache})
        else:
            output = _read_uncompiled(self, tokens, mask, position_ids, cache, caching, wanted, extra)
        return output if self.option(extra, "return_dict") else output.to_tuple()

    def option(self, extra: Mapping[str, object], name: str) -> bool:
        value = extra.get(name)
        return bool(getattr(self.config, name, False) if value is None else value)

    def hidden_states_on_cache(self, cache: HybridCache, embeddings: Tensor, mask: Tensor | None, kept: int) -> Tensor:
        """Runs the layers on a cache. A compiled forward calls this from its custom operator."""
        with torch.no_grad():
            return self._read(embeddings, mask, None, cache, True, Wanted(kept), {}).last_hidden_state

    def _caches(self, cache: Cache | None, use_cache: bool | None) -> bool:
        training = self.training and torch.is_grad_enabled()
        if training and any(getattr(block, "gradient_checkpointing", False) for block in self.blocks):
            if cache is not None:
                as_hybrid(cache)  # prefix tuning's cache is refused there, with a more helpful message
                raise ValueError(
                    "A cache cannot be used with gradient checkpointing, which runs each layer twice. Pass no cache, "
                    "or turn checkpointing off."
                )
            return False
        return cache is not None or bool(
            self.config.use_cache and not self.training if use_cache is None else use_cache
        )

    def _read(
        self,
        tokens: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        caching: bool,
        wanted: Wanted,
        extra: Mapping[str, object],
    ) -> HybridModelOutput:
        cache = as_hybrid(cache) if cache is not None else HybridCache() if caching else None
        rows, (count, time) = None if cache is None else rows_of(cache), tokens.shape[:2]
        cached = 0 if rows is None else rows.positions
        check_arguments(extra, cached)
        mask = read_mask(attention_mask, count, time, cached)
        starts = document_starts(mask, count, time, position_ids, extra)
        if rows is not None and starts is not None and (cached or rows.recording):
            raise packed_into_cache()
        if rows is not None and mask.earlier is not None and rows.contradicts(mask.earlier):
            raise ValueError(
                "attention_mask pads other cached positions than were padded when they were read, and a recurrent "
                "state cannot forget a token. Repeat the earlier mask, or read the whole input into a new cache."
            )
        if self.peers is not None:
            self.peers.begin(self, tokens, mask.real, wanted, self.training and torch.is_grad_enabled())
        chunk: int | None = extra.get("chunk_length")  # type: ignore[assignment]
        last, *inner = read(self, Call(tokens, mask.real), starts, rows, wanted, chunk)

        layers, attentions = len(wanted.hidden_layers), None
        if wanted.weights:
            if attention_mask is None or attention_mask.shape[1] != cached + time:
                real = torch.ones(count, time, dtype=torch.bool) if mask.real is None else mask.real
                attention_mask = nn.functional.pad(real, (cached, 0), value=True)
            attentions = tuple(place_weights(weights, window, attention_mask) for weights, window in wanted.weights)
        return HybridModelOutput(
            last_hidden_state=last,
            hidden_states=(*inner[:layers], last) if layers else None,
            router_logits=tuple(logits.flatten(0, 1) for logits in inner[layers:]) or None,
            attentions=attentions,
            **{CACHE_KEY: cache},
        )


_read_uncompiled = torch.compiler.disable(HybridModel._read)
