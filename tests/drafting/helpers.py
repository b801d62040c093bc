"""Drafters whose drafts are right where a test wants them to be, and models that draft."""

import copy

import torch

from modeling import BlockDrafter
from modeling.runtime.drafting.method import Method
from modeling.runtime.drafting.speculator import StateSpeculator

from ..ops.compare import DEVICE
from ..tiny import random_ids, tiny_model

CONSTANT = {"num_assistant_tokens_schedule": "constant"}
LOOKUP = {"prompt_lookup_num_tokens": 4, **CONSTANT}
HEAD = {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
_BLOCK = {
    "model_type": "qwen3", "num_hidden_layers": 2, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 16,
    "num_key_value_heads": 2, "rope_theta": 500, "has_lm_head": False,
}  # fmt: skip
# The first two have the keys of Lightning's drafters. The third has all that those lack.
BLOCKS = {
    "dspark": {
        **_BLOCK, "architectures": ["Qwen3DSparkModel"], "block_size": 8, "markov_rank": 16, "dspark_markov_rank": 16,
        "dspark_bonus_anchor": True, "dflash_query_causal": True, "pard_token": 90, "rope_parameters": None,
        "dflash_config": {
            "attention_sink_bias": True, "causal": True, "mask_token_id": 90, "use_swa": True, "swa_window_size": 6,
        },
    },
    "dflash": {
        **_BLOCK, "architectures": ["DFlashDraftModel"], "dflash_config": {"causal": False, "mask_token_id": 90},
        "rope_parameters": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64},
    },
    "other": {
        **_BLOCK, "architectures": ["DSparkDraftModel"], "mask_token_id": 90, "block_size": 7, "markov_rank": 16,
        "has_embed_tokens": False, "has_lm_head": True, "draft_vocab_size": 48, "dspark_draft_topk": 9,
        "attention_bias": True, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3,
    },
}  # fmt: skip


class Scripted:
    """Drafts texts[seat], but for the positions at which `wrong(seat, position)`. It checks all that it is told."""

    def __init__(self, texts, wrong, checked=True):
        self.texts, self.wrong, self.checked = texts, wrong, checked
        self.read_so_far = [[] for _ in texts]

    def read(self, seats, tokens):
        for seat, new in zip(seats, tokens):
            text = self.read_so_far[seat]
            text += new.tolist()
            assert not self.checked or text[: len(self.texts[seat])] == self.texts[seat][: len(text)]

    def follow(self, seats, tokens, counts):
        self.read(seats, [row[:count] for row, count in zip(tokens, counts.tolist())])

    def propose(self, seats, count):
        def draft(seat, at):
            return (self.texts[seat][min(at, len(self.texts[seat]) - 1)] + self.wrong(seat, at)) % 96

        starts = [len(self.read_so_far[seat]) for seat in seats]
        drafts = [[draft(seat, start + depth) for depth in range(count)] for seat, start in zip(seats, starts)]
        return torch.tensor(drafts, device=DEVICE)

    def forget(self, seat):
        self.read_so_far[seat] = []


def script(monkeypatch, sequences, mask, wrong, checked=True):
    """Puts a `Scripted` in the place of every drafter. `sequences` are what plain decoding returned."""
    mask = torch.nn.functional.pad(mask, (0, sequences.shape[1] - mask.shape[1]), value=1).bool()
    texts = [row[real].tolist() for row, real in zip(sequences, mask)]
    monkeypatch.setattr(Method, "drafter", lambda *_: Scripted(texts, wrong, checked))


def padded_prompt(rows, time):
    """Row 1 is padded on the left and in the middle."""
    ids = random_ids(rows, time).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[1:2, [0, 1, 4]] = 0
    return {"input_ids": ids, "attention_mask": mask}


@torch.no_grad()
def perturbed(model, size=0.05):
    """A draft model that is often right."""
    draft, generator = copy.deepcopy(model), torch.Generator().manual_seed(2)
    for weight in draft.parameters():
        weight.mul_(1 + size * torch.randn(weight.shape, generator=generator).to(weight))
    return draft


def with_head(**changes):
    return tiny_model("nemotron_h-moe", **{**HEAD, "mtp_loss_coef": 0.5, **changes}).to(DEVICE)


@torch.no_grad()
def block_drafter(model, kind="dspark", **changes):
    """It reads the model's first and last layer."""
    sizes = {key: getattr(model.config, key) for key in ("hidden_size", "vocab_size")}
    keys = {**BLOCKS[kind], **sizes, "target_layer_ids": sorted({0, len(model.get_decoder().blocks) - 1}), **changes}
    drafter, generator = (
        BlockDrafter(BlockDrafter.config_class(**copy.deepcopy(keys))),
        torch.Generator().manual_seed(3),
    )
    for name, weight in drafter.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:
            weight.add_(noise * (1 if "sink" in name else 0.2))
        else:
            weight.copy_(noise if "embed" in name or "w1" in name else noise * weight.shape[1] ** -0.5)
    if drafter.d2t is not None:
        drafter.d2t.copy_(torch.arange(48))  # the even ids
    return drafter.eval().to(model.device)


def overhear(monkeypatch, text_of, new=None):
    """Collects the text and the drafts of each proposal of a head or a block drafter.

    Random weights draft nothing right, so the model is given the tokens of `text_of(request)` in their place, but
    for every fifth. `new` is the number of generated tokens there, if the requests do not know their prompts.
    """
    heard, propose = [], StateSpeculator.propose

    def proposing(speculator, running, requests, count, anchors, tokens):
        drafts, pending = propose(speculator, running, requests, count, anchors, tokens), tokens.__self__._pending
        for row, request in enumerate(requests):
            text = text_of(request)
            end = len(request.generated) + (len(request.prompt) if new is None else len(text) - new)
            if request.in_flight:
                end += 1 if pending.counts is None else int(pending.counts[pending.requests.index(request)])
            if anchors[row] >= 0:
                heard.append((text[:end], drafts[row].tolist()))
            for depth, at in enumerate(range(end, min(end + count, len(text)))):
                drafts[row, depth] = drafts[row, depth] if at % 5 == 0 else text[at]
        return drafts

    monkeypatch.setattr(StateSpeculator, "propose", proposing)
    return heard
