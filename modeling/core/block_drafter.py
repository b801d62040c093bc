"""DSpark and DFlash, which draft a whole block in one pass over the last token and some masks.

Their layers attend on a context that never passes through them: each takes its keys and values from one projection of
the target's residual stream after some of its layers.
"""

from collections.abc import Callable, Iterator
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init

from ..compat.loader import LoadConfig, LoadResult
from ..layers.attention import Attention
from ..layers.layer import Layer
from ..layers.mlp import MLP
from ..layers.norm import Norm, StreamNorm
from ..loading.checked_load import stored_tensors
from ..loading.files import CheckpointError, listed
from ..ops.activation.entry import Activation
from ..ops.attention.block import block_attention
from ..ops.backends import say_once
from ..ops.graphs import CAPTURE_LOCK
from ..ops.linear.entry import project, project_all
from ..ops.rotary.entry import rotate
from ..runtime.buckets import padded
from ..runtime.drafting.block import BlockSource
from ..runtime.drafting.policy import MAX_DRAFTS
from ..runtime.prefill import tapped
from ..state.batch import Batch
from ..state.specs import KeyValueSpec
from .block_config import BlockDrafterConfig
from .cache import HybridCache
from .model import HybridModel

_OPTIONAL = {"embed_tokens": "has_embed_tokens", "lm_head": "has_lm_head"}
_UNUSED = ("confidence_head.", "t2d")


class BlockAttention(Attention):
    def __init__(self, config: BlockDrafterConfig, index: int) -> None:
        hidden, heads, size = config.hidden_size, config.num_attention_heads, config.head_dim
        kv, (turns, magnitude) = (config.num_key_value_heads or heads) * size, config.rotation()
        # YaRN's magnitude multiplies the queries and the keys alike, so it is part of the scale.
        super().__init__(index, config, KeyValueSpec(2 * kv, config.window(index)), size, magnitude**2 * size**-0.5)
        self.causal, self._turns = config.is_causal_in(index), {turns.device: turns}  # a buffer would be cast
        self.q_proj = nn.Linear(hidden, heads * size, bias=config.attention_bias)
        self.k_proj = nn.Linear(hidden, kv, bias=config.attention_bias)
        self.v_proj = nn.Linear(hidden, kv, bias=config.attention_bias)
        self.o_proj = nn.Linear(heads * size, hidden, bias=config.attention_bias)
        self.q_norm, self.k_norm = Norm(size, config.rms_norm_eps), Norm(size, config.rms_norm_eps)
        self.attention_sink_bias = nn.Parameter(torch.empty(heads)) if config.attention_sink_bias else None

    def initialise(self, std: float) -> None:
        if self.attention_sink_bias is not None:
            init.zeros_(self.attention_sink_bias)

    def _rotated(self, x: Tensor, norm: Norm, positions: Tensor) -> Tensor:
        if x.device not in self._turns:
            self._turns[x.device] = next(iter(self._turns.values())).to(x.device)
        x = x.unflatten(-1, (-1, self.size))
        return rotate(x, (norm.weight.expand(x.shape[2], -1),), norm.eps, self._turns[x.device], positions)[0]

    def entries(self, context: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        k, v = project_all(context, self.k_proj, self.v_proj)
        return self._rotated(k, self.k_norm, positions).flatten(2), v

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        (q, k, v), positions = project_all(hidden, self.q_proj, self.k_proj, self.v_proj), batch.positions
        q, k = self._rotated(q, self.q_norm, positions), self._rotated(k, self.k_norm, positions)
        v, sinks = v.unflatten(-1, (-1, self.size)), self.attention_sink_bias
        o = block_attention(q, k, v, self.state(batch), self.scale, sinks, self.causal)
        return project(o.flatten(2), self.o_proj)


class BlockLayer(Layer):
    def __init__(self, config: BlockDrafterConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = StreamNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = BlockAttention(config, index)
        self.post_attention_layernorm = StreamNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size, Activation(config.hidden_act))

    def run(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        x, residual = self.input_layernorm(residual, hidden)
        x, residual = self.post_attention_layernorm(residual, self.self_attn(x, batch))
        return residual, self.mlp(x)


class MarkovHead(nn.Module):
    """DSpark's term of low rank, by which a draft's logits depend on the token before it."""

    def __init__(self, vocabulary: int, rank: int, outputs: int) -> None:
        super().__init__()
        self.markov_w1, self.markov_w2 = nn.Embedding(vocabulary, rank), nn.Linear(rank, outputs, bias=False)

    def forward(self, previous: Tensor) -> Tensor:
        return project(self.markov_w1(previous), self.markov_w2)


class BlockDrafter(HybridModel):
    """Pass it as `assistant_model` to generate() or to continuous batching, beside the model that it was made for."""

    config_class = BlockDrafterConfig
    config: BlockDrafterConfig
    d2t: Tensor | None  # with a smaller vocabulary, what each of its ids lacks to the target's

    def __init__(self, config: BlockDrafterConfig) -> None:
        super().__init__(config)
        hidden, size, outputs = config.hidden_size, config.vocab_size, config.draft_vocab_size or config.vocab_size
        self.embed_tokens = None if config.has_embed_tokens is False else nn.Embedding(size, hidden)
        self.fc = nn.Linear(len(config.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = Norm(hidden, config.rms_norm_eps)
        self.layers = nn.ModuleList(BlockLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = StreamNorm(hidden, config.rms_norm_eps)
        self.lm_head = None if config.has_lm_head is False else nn.Linear(hidden, outputs, bias=False)
        self.markov_head = MarkovHead(size, config.markov_rank, outputs) if config.markov_rank else None
        self.register_buffer("d2t", torch.zeros(outputs, dtype=torch.long) if outputs < size else None)
        self.post_init()

    @classmethod
    def from_pretrained(cls, *args: object, **kwargs: object) -> "BlockDrafter":  # type: ignore[override]
        """As for a model, but a drafter's own cache is never narrow."""
        for name in ("kv_cache_dtype", "state_dtype"):
            if kwargs.get(name) not in (None, "auto"):
                raise ValueError(f"A block drafter takes no `{name}`. Pass it to the model's from_pretrained alone.")
        return super().from_pretrained(*args, **kwargs)  # type: ignore[arg-type, return-value]

    def final_modules(self) -> list[nn.Module]:
        """These are all that a graph reads beside the layers, so that a change to any is noticed."""
        return [module for module in self.children() if module is not self.layers]

    def unused_tensors(self) -> list[str]:
        return [rf"^{name}" for name in _UNUSED]

    def read_checkpoint(self, tensors: dict[str, Tensor] | None, files: list[str], config: LoadConfig) -> LoadResult:
        stored = {name.removeprefix("model.").partition(".")[0] for name in stored_tensors(tensors, files)[0]}
        for name, key in _OPTIONAL.items():
            if getattr(self.config, key) is None and name not in stored:
                setattr(self, name, None)
                setattr(self.config, key, False)
        self.config.check()
        result = super().read_checkpoint(tensors, files, config)
        if unknown := sorted(
            name for name in {*self.unused, *result[0].unexpected_keys} if not name.startswith(_UNUSED)
        ):
            raise CheckpointError(
                f"The block drafter has {listed(unknown)}, for which its config.json has no place. Either a key is "
                "missing there, or it is a kind of drafter that is not implemented."
            )
        if "confidence_head" in stored:
            say_once("the drafter's `confidence_head` is not used: the number of drafts follows their acceptance.")
        return result

    def forward(self, *args: object, **kwargs: object) -> None:  # type: ignore[override]
        raise TypeError(
            "A block drafter runs only beside its target. Pass it as `assistant_model`, or call "
            "drafter.propose(model, input_ids, count)."
        )

    def drafting_for(self, model: PreTrainedModel) -> BlockSource:
        """Raises a ValueError unless this drafter can run beside the model."""
        decoder = model.get_decoder()
        if not hasattr(model, "drafting_head"):
            raise ValueError(f"A block drafter drafts for a causal model of hybridlm, not a {type(model).__name__}.")
        self.config.check_target(model.config, len(decoder.blocks))
        if decoder.peers is not None and decoder.peers.pipeline is not None:
            raise ValueError("Under pp_size no process has all the layers that a block drafter reads. Use tp_size.")
        if len({weight.device for weight in self.parameters()}) > 1 or self.device.type == "meta":
            raise ValueError("A block drafter has to lie on one device. Load it with device_map=model.device.")
        return BlockSource(self, model, tuple(layer + 1 for layer in self.config.target_layer_ids))

    @torch.no_grad()
    def propose(self, model: PreTrainedModel, input_ids: Tensor, count: int) -> Tensor:
        """Returns the logits (rows, count, vocabulary) of the greedy drafts that follow unpadded texts (rows, time).

        The model reads all of a text but its last token, which begins the block. The logits hold DSpark's Markov term.
        """
        if not isinstance(count, Integral) or not 0 < count <= MAX_DRAFTS:
            raise ValueError(f"`count` is {count!r}. It must be a whole number from 1 to {MAX_DRAFTS}.")
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or not input_ids.numel():
            raise ValueError("`input_ids` must be a tensor (rows, time) with at least one token.")
        source, decoder = self.drafting_for(model), model.get_decoder()
        drafter = source.drafter(padded)
        with CAPTURE_LOCK.generating():
            if input_ids.shape[1] > 1:
                with tapped(decoder, source.layers, drafter.read):
                    decoder(input_ids[:, :-1], past_key_values=HybridCache(), kept_positions=1)
                if not drafter.cache.pool.used:
                    raise ValueError("This model's code is too old for a block drafter. Export it again.")
            logits = drafter.logits(list(range(len(input_ids))), int(count), input_ids[:, -1])
        if self.d2t is None:
            return logits
        whole = logits.new_full((*logits.shape[:2], self.config.vocab_size), -torch.inf)
        return whole.index_copy_(2, self.d2t + torch.arange(len(self.d2t), device=self.d2t.device), logits)

    def entries(self, states: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        context = self.hidden_norm(project(states, self.fc))
        return (module.entries(context, positions) for module in self.modules() if isinstance(module, BlockAttention))

    def width(self, count: int) -> int:
        return count + (not self.config.sample_from_anchor)

    def block(self, anchors: Tensor, count: int) -> Tensor:
        return F.pad(anchors[:, None], (0, self.width(count) - 1), value=self.config.mask_token_id)

    def choose(
        self, hidden: Tensor, anchors: Tensor, target_head: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        logits = target_head(hidden) if self.lm_head is None else project(hidden, self.lm_head)
        if self.markov_head is None:
            return self._best(logits), list(logits.unbind(1))
        if top := self.config.dspark_draft_topk:
            logits = torch.full_like(logits, -torch.inf).scatter_(2, (best := logits.topk(top)).indices, best.values)
        tokens, scores = [anchors], []
        for row in logits.unbind(1):
            scores.append(row + self.markov_head(tokens[-1]))
            tokens.append(self._best(scores[-1]))
        return torch.stack(tokens[1:], dim=1), scores

    def _best(self, logits: Tensor) -> Tensor:
        tokens = logits.argmax(dim=-1)
        return tokens if self.d2t is None else tokens + self.d2t[tokens]
