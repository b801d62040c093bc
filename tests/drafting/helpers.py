"""Drafters whose drafts are right where a test wants them to be, and models that draft."""

import copy

import torch

from modeling.runtime.drafting.method import Method

from ..ops.compare import DEVICE
from ..tiny import random_ids, tiny_model

CONSTANT = {"num_assistant_tokens_schedule": "constant"}
LOOKUP = {"prompt_lookup_num_tokens": 4, **CONSTANT}
HEAD = {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}


class Scripted:
    """Drafts texts[seat], but for the positions at which `wrong(seat, position)`. It checks all that it is told."""

    reads_hidden = False

    def __init__(self, texts, wrong, checked=True):
        self.texts, self.wrong, self.checked = texts, wrong, checked
        self.read_so_far = [[] for _ in texts]

    def read(self, seats, tokens, hidden):
        for seat, new in zip(seats, tokens):
            text = self.read_so_far[seat]
            text += new.tolist()
            assert not self.checked or text[: len(self.texts[seat])] == self.texts[seat][: len(text)]

    def follow(self, seats, tokens, hidden, counts):
        self.read(seats, [row[:count] for row, count in zip(tokens, counts.tolist())], None)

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
