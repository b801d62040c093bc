"""The inner model: from tokens, padding, packing and a cache to the final hidden states."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import MoeModelOutputWithPast

from ..layers.context import Context
from ..layers.layer import Mixer
from ..layers.router import Router
from ..ops.backends import prepare_triton
from ..ops.segments import Segments
from ..runtime.stage import drop_graphs, fused_step
from ..state.journal import join
from ..state.layout import Layout, place_weights
from .cache import CACHE_KEY, HybridCache, as_hybrid
from .inputs import document_starts, real_tokens
from .pretrained import HybridPreTrainedModel

PIECE_TOKENS = 16384  # without gradients, longer input is read in pieces of this many tokens over all rows
_LEAST_PIECE = 128


@dataclass
class Request:
    """What a caller wants of a forward. `kept` is the number of final positions, 0 for all."""

    kept: int
    hidden_states: bool
    router_logits: bool
    attentions: bool
    in_generate: bool
    weights: list[tuple[Tensor, int | None]]

    @property
    def inner(self) -> bool:
        return self.hidden_states or self.router_logits or self.attentions


class HybridModel(HybridPreTrainedModel):
    """A family's inner model builds its modules under the hub's names, then calls `post_init`."""

    embedding_name: ClassVar[str] = "embed_tokens"
    norm_name: ClassVar[str] = "norm"
    # From this layer on, a position depends on the others only through what earlier layers share.
    positionwise_from: int | None = None

    @property
    def blocks(self) -> Any:
        return self.layers

    @property
    def final_norm(self) -> nn.Module:
        return getattr(self, self.norm_name)

    def final_modules(self) -> list[nn.Module]:
        """What `finish` calls beside the final norm."""
        return []

    def begin(self, embeddings: Tensor) -> Tensor:
        """The residual stream before the first layer."""
        return embeddings

    def finish(self, hidden: Tensor, branch: Tensor | None, context: Context, *shared: Tensor) -> Tensor:
        return self.final_norm(hidden, branch, context.dtype)[0]

    def cut_shared(self, shared: list[Tensor], layout: Layout, kept: int) -> list[Tensor]:
        """What the last `kept` tokens of each row read of the shared tensors."""
        return [layout.tail(tensor, kept) for tensor in shared]

    def new_embedding(self) -> nn.Embedding:
        config = self.config
        has_row = config.pad_token_id is not None and 0 <= config.pad_token_id < config.vocab_size
        return nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id if has_row else None)

    def post_init(self) -> None:
        self._no_split_modules = [type(self.blocks[0]).__name__]
        self._state_sizes = repr([(m.index, m.state_sizes) for m in self.modules() if isinstance(m, Mixer)])
        self._routed = [any(isinstance(m, Router) for m in layer.modules()) for layer in self.blocks]
        prepare_triton()
        super().post_init()

    def get_input_embeddings(self) -> nn.Module:
        return getattr(self, self.embedding_name)

    def set_input_embeddings(self, value: nn.Module) -> None:
        setattr(self, self.embedding_name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        drop_graphs(self)  # frees their memory when the model leaves the GPU
        return super()._apply(*args, **kwargs)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Any = None,
        **extra: Any,
    ) -> Any:
        """`position_ids` only marks where packed samples begin: positions are counted from the real tokens."""
        tokens = _tokens(input_ids, inputs_embeds)
        rows, time = tokens.shape[:2]
        cache = self._cache_for(past_key_values if cache is None else cache, use_cache, rows)
        seen = 0 if cache is None else cache._seen
        real = real_tokens(attention_mask, rows, time, seen)
        starts = document_starts(real, rows, time, position_ids, extra)
        if cache is not None:
            _check_continuation(cache, attention_mask, time, starts)
        asked = {key: self.option(extra, f"output_{key}") for key in ("hidden_states", "router_logits", "attentions")}
        kept = 0 if any(asked.values()) else extra.get("kept_positions", 0)
        request = Request(kept, in_generate=extra.get("in_generate", False), weights=[], **asked)

        last, *inner = self._read(tokens, real, starts, cache, request, extra.get("piece_length"))

        count = len(self.blocks) if request.hidden_states else 0
        mask, attentions = attention_mask, None
        if request.weights:
            if mask is None or mask.shape[1] != seen + time:
                mask = torch.ones(rows, seen + time) if real is None else nn.functional.pad(real, (seen, 0), value=True)
            attentions = tuple(place_weights(weights, window, mask) for weights, window in request.weights)
        output = MoeModelOutputWithPast(
            last_hidden_state=last,
            hidden_states=(*inner[:count], last) if request.hidden_states else None,
            router_logits=tuple(logits.flatten(0, 1) for logits in inner[count:]) or None,
            attentions=attentions,
            **{CACHE_KEY: cache},
        )
        return output if self.option(extra, "return_dict") else output.to_tuple()

    def option(self, extra: dict[str, Any], name: str) -> bool:
        value = extra.get(name)
        return bool(getattr(self.config, name, False) if value is None else value)

    def _cache_for(self, cache: Any, use_cache: bool | None, rows: int) -> HybridCache | None:
        recomputing = (
            self.training
            and torch.is_grad_enabled()
            and any(getattr(block, "gradient_checkpointing", False) for block in self.blocks)
        )
        if cache is None:
            wanted = self.config.use_cache and not self.training if use_cache is None else use_cache
            cache = HybridCache() if wanted and not recomputing else None
        elif recomputing:
            raise ValueError(
                "A cache cannot be used with gradient checkpointing, which runs each layer twice. Pass no cache, "
                "or turn checkpointing off."
            )
        if cache is None:
            return None
        cache = as_hybrid(cache)
        if cache._torn:
            raise ValueError(
                "A forward on this cache failed or was interrupted, so only some of its layers have read the last "
                "tokens. Call cache.reset() and read the whole input again."
            )
        if cache._seen and cache._sizes != self._state_sizes:
            raise ValueError("This cache was filled by a model of another shape. Pass one that this model returned.")
        if cache._seen and cache.batch_size != rows:
            raise ValueError(
                f"The cache has {cache.batch_size} rows and the input {rows}. Use the cache's "
                "batch_repeat_interleave or batch_select_indices first."
            )
        cache._sizes = self._state_sizes
        return cache

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.get_input_embeddings()(tokens) if tokens.ndim == 2 else tokens

    def _read(
        self,
        tokens: Tensor,
        real: Tensor | None,
        starts: Tensor | None,
        cache: HybridCache | None,
        request: Request,
        piece: int | None,
    ) -> list[Tensor]:
        """Cuts the input where a snapshot is due or memory asks for it. Returns `_read_piece`'s outputs, joined."""
        rows, time = tokens.shape[:2]
        journal = None if cache is None else cache._journal
        owed, cuts, snapshot_at = 0, set(), None
        if cache is not None and journal is not None:
            if not isinstance(self.get_input_embeddings(), nn.Embedding):
                tokens = self._embed(tokens)  # a drafter's wrapper for another vocabulary answers each call only once
            call, cache._torn = (tokens.clone(), real), True
            due, owed = journal.due(cache._seen, time, request.kept), journal.owed
            if owed:
                tokens, real = join([*journal.owed_calls(), call], self._embed)
            if due is not None and not request.attentions:
                snapshot_at = owed + due
                cuts.add(snapshot_at)
            if request.attentions:
                cuts.add(owed)
            journal.calls.append(call)
            cache._seen, journal.owed = cache._seen - owed, 0
        total = owed + time
        if starts is None and not request.attentions and (piece or not torch.is_grad_enabled()):
            piece = piece or max(PIECE_TOKENS // rows, _LEAST_PIECE)
            if total > piece:
                cuts.update(range(piece, total, piece))
                cache = HybridCache() if cache is None else cache

        edges, parts = [0, *sorted(cuts - {0}), total], []  # type: list[int], list[list[Tensor]]
        for start, end in zip(edges, edges[1:]):
            if start == snapshot_at and cache is not None and journal is not None:
                journal.add(cache._snapshot())
            part_real = None if real is None else real[:, start:end]
            earlier = [output[:, -1:] for output in parts[-1]] if parts else None
            parts.append(self._read_piece(tokens[:, start:end], part_real, starts, cache, request, earlier))
        if cache is not None:
            cache._torn = False
            if journal is not None and journal.closing:
                cache._journal = None
        outputs = parts[0] if len(parts) == 1 else [torch.cat(pieces, dim=1) for pieces in zip(*parts)]
        wanted = min(request.kept or time, time)
        return [output if output.shape[1] == wanted else output[:, -wanted:] for output in outputs]

    def _read_piece(
        self,
        tokens: Tensor,
        real: Tensor | None,
        starts: Tensor | None,
        cache: HybridCache | None,
        request: Request,
        earlier: list[Tensor] | None,
    ) -> list[Tensor]:
        """The final hidden states, then each layer's input and each router's logits if they were asked for."""
        rows, time = tokens.shape[:2]
        layout = Layout(rows, time, real, starts)
        embeddings = layout.compact(self._embed(tokens))
        if real is not None and tokens.ndim == 3:  # whatever the caller left at padding must not reach a sum
            embeddings = embeddings.masked_fill(~layout.segments.real[..., None].to(embeddings.device), 0)  # type: ignore[index]
        if cache is not None:
            cache._torn = True
        if cache is not None and cache._seen and time == 1 and real is None and not request.inner:
            last = fused_step(self, embeddings, cache, request.in_generate)
            if last is not None:
                return [last]

        context = Context(layout.segments.to(embeddings.device), embeddings.dtype)
        context.router_logits = [] if request.router_logits else None
        if request.attentions:
            context.attentions = request.weights = []
        if cache is not None:
            _enter(cache, context, embeddings.device, stepping=time == 1 and not request.attentions)
        outputs = self._run_layers(embeddings, context, layout, request)
        if cache is not None:
            assert context.lengths is not None
            cache._lengths = context.lengths + context.counts()
            cache._seen += time
            cache._padded = cache._padded or real is not None or starts is not None
            cache._packed = cache._packed or starts is not None
        return [layout.restore(output, before) for output, before in zip(outputs, earlier or [None] * len(outputs))]  # type: ignore[list-item]

    def _run_layers(self, embeddings: Tensor, context: Context, layout: Layout, request: Request) -> list[Tensor]:
        kept = request.kept if 0 < request.kept < context.segments.time else 0
        # This waits for the device, which costs least while no layer is queued on it.
        skipped = layout.before_tail(kept) if kept and self.positionwise_from is not None else []
        hidden, shared, inputs, router_logits = self.begin(embeddings), [], [], []  # type: Tensor, list, list, list
        for index, layer in enumerate(self.blocks):
            if skipped and index == self.positionwise_from and min(skipped) >= 0:
                shared = self.cut_shared(shared, layout, kept)
                hidden, context, kept = layout.tail(hidden, kept), _narrowed(context, skipped, kept), 0
            if request.hidden_states:
                inputs.append(hidden.to(context.dtype))
            result = layer(hidden, context, *shared)
            hidden, *shared = result if isinstance(result, tuple) else (result,)
            if request.router_logits and self._routed[index]:
                router_logits.append(shared.pop())
        if kept:
            hidden, shared = layout.tail(hidden, kept), self.cut_shared(shared, layout, kept)
        return [self.finish(hidden, None, context, *shared), *inputs, *router_logits]


def _tokens(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    """Ids (rows, time) or embeddings (rows, time, hidden)."""
    tokens, axes = (inputs_embeds, 3) if input_ids is None else (input_ids, 2)
    if tokens is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    if tokens.ndim != axes or 0 in tokens.shape:
        raise ValueError(
            f"The input is {tuple(tokens.shape)}. Pass input_ids of (batch, length) or inputs_embeds of "
            "(batch, length, hidden), with at least one token."
        )
    return tokens


def _check_continuation(cache: HybridCache, mask: Tensor | None, time: int, starts: Tensor | None) -> None:
    if starts is not None and (cache._seen or cache._journal is not None):
        raise ValueError(
            "Packed samples (position_ids that restart, seq_idx or cu_seq_lens) cannot go into a filled or recording "
            "cache. Pass use_cache=False and no cache."
        )
    if mask is not None and mask.shape[1] > time and not torch.compiler.is_compiling():
        if not cache._agrees_with(mask):
            raise ValueError(
                "attention_mask pads other cached positions than were padded when they were read, and a recurrent "
                "state cannot forget a token. Repeat the earlier mask, or read the whole input into a new cache."
            )


def _enter(cache: HybridCache, context: Context, device: torch.device, stepping: bool) -> None:
    rows = context.segments.rows
    if not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled()):
        for layer, state in cache._states.items():  # what inference mode made can be neither written nor differentiated
            cache._states[layer] = state.map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
    context.states, context.seen, cache._table = cache._states, cache._seen, None
    context.lengths = cache._lengths if cache._seen else torch.zeros(rows, dtype=torch.long, device=device)
    if cache._seen and not stepping:
        context.past = tuple(context.lengths.tolist()) if cache._padded else (cache._seen,) * rows  # type: ignore[union-attr]


def _narrowed(context: Context, skipped: list[int], kept: int) -> Context:
    """The context of each row's last `kept` tokens, to which the `skipped` ones of their document are past."""
    rows = context.segments.rows
    past = tuple(before + more for before, more in zip(context.past or (0,) * rows, skipped))
    return context.changed(Segments(rows, kept), context.lengths, past)
