"""generate()'s loop with a drafter. Like the plain one, it queues a pass before the last one's tokens have arrived."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.transfer import upload
from ...state.journal import Call
from ..decoding import Decoded, Steps
from ..runner import ModelRunner
from ..stepper import LanguageModel, Stepper
from .drafters import Drafter
from .judges import Judge, Verdict
from .policy import DraftPolicy
from .verifier import Verifier


class Prompt(NamedTuple):
    """logits: (rows, vocabulary), after the ids. mask: of the ids' shape, or None.

    hidden: the final hidden states at the last positions, if the drafter reads them.
    """

    ids: Tensor
    mask: Tensor | None
    logits: Tensor
    hidden: Tensor | None


class Rounds:
    """A round reads the last token and the drafts. With no drafts it is a plain step, which the drafter reads later."""

    def __init__(self, model: LanguageModel, steps: Steps, judge: Judge, drafter: Drafter, pace: DraftPolicy) -> None:
        self._model, self._steps, self._judge, self._drafter, self._pace = model, steps, judge, drafter, pace
        self._rows, self._decoder = steps.rows, model.get_decoder()
        self._unread: list[tuple[Tensor, Tensor | None]] = []  # the steps' tokens, and the hidden states before them
        self._committed: Tensor | None = None  # what the round in flight has read; None after a step

    def run(self, prompt: Prompt) -> Decoded:
        assert self._rows.pool is not None
        self._verifier, self._seats = (
            Verifier(ModelRunner(self._decoder), self._rows.pool),
            list(range(len(prompt.ids))),
        )
        judge, last = self._judge, None if prompt.hidden is None else prompt.hidden[:, -1].clone()
        verdict: Verdict | None = self._choose_one(prompt.logits, last, prompt.ids)
        self._read(prompt)
        del prompt
        while verdict is not None:
            count, stepper = self._pace.drafts(len(self._seats)), self._steps.stepper()
            # A step needs the lengths on the host, and a pass behind the last token would be wasted.
            ahead = stepper is not None and judge.room > verdict.tokens.shape[1] and not judge.is_sparse
            ahead, last = ahead and (count > 0 or self._committed is None), verdict.last
            if not ahead:
                if self._ends():
                    break
                last = self._drop_ended(last) if judge.is_sparse else last
            verdict = self._round(last, count, ahead) if count else self._step(last, stepper, ahead)
        return judge.result()

    def _read(self, prompt: Prompt) -> None:
        """A head reads each token with the hidden state before it, and so begins at the second one."""
        ids, hidden = prompt.ids, prompt.hidden
        length = ids.shape[1] if hidden is None else min(ids.shape[1], hidden.shape[1])
        if not length:
            return
        places: list[slice | Tensor] = [slice(-length, None)] * len(ids)
        if prompt.mask is not None:
            places = [real.nonzero()[:, 0] - length for real in prompt.mask[:, -length:].cpu()]
        tokens = [row[at] for row, at in zip(ids, places)]
        if hidden is None:
            self._drafter.read(self._seats, tokens, None)
        else:
            self._drafter.read(self._seats, [t[1:] for t in tokens], [row[at][:-1] for row, at in zip(hidden, places)])

    def _round(self, last: Tensor, count: int, ahead: bool) -> Verdict | None:
        self._catch_up()
        drafts = self._judge.prepared(self._drafter.propose(self._seats, count).to(last.device))
        tokens, embedding = torch.cat([last, drafts], dim=1), self._decoder.get_input_embeddings()
        self._verifier.runner = ModelRunner(self._decoder)
        device = last.device if self._model.device.type == "meta" else self._model.device
        hidden = self._verifier.verify(self._rows.sequences, embedding(tokens.to(device)))
        logits = self._model.logits(hidden)
        if ahead and self._ends():
            return None
        verdict = self._judge.choose(logits, drafts)
        self._rows.interrupted, self._committed = True, tokens
        self._verifier.commit(verdict.counts)
        self._drafter.follow(self._seats, verdict.tokens, hidden, verdict.counts)
        return verdict

    def _step(self, last: Tensor, stepper: Stepper | None, ahead: bool) -> Verdict | None:
        sequences = self._rows.sequences
        before = [sequence.progress for sequence in sequences]
        logits = self._steps(last[:, 0], stepper, self._judge.skip() if ahead else None)
        if ahead and self._ends():
            ModelRunner.retract(sequences, before)
            self._rows.retract()
            return None
        output = sequences[0].progress.output  # one tensor holds the outputs of all rows
        return self._choose_one(logits, output[0] if output and self._drafter.reads_hidden else None, last)

    def _choose_one(self, logits: Tensor, hidden: Tensor | None, ids: Tensor) -> Verdict:
        verdict = self._judge.choose(logits[:, None], ids[:, :0])
        self._unread.append((verdict.tokens, hidden))
        return verdict

    def _catch_up(self) -> None:
        if self._unread:
            tokens = torch.cat([token for token, _ in self._unread], dim=1)
            states = [state for _, state in self._unread if state is not None]
            self._drafter.read(self._seats, list(tokens), list(torch.stack(states, dim=1)) if states else None)
            self._unread = []

    def _ends(self) -> bool:
        """Takes in the last verdict."""
        accepted, tokens, self._committed = self._judge.collect(), self._committed, None
        if tokens is not None:
            self._verifier.settle()
            self._rows.advance(Call(tokens[:, : max(accepted) + 1], None))
            self._pace.record(tokens.shape[1] - 1, accepted)
        return not self._judge.room

    def _drop_ended(self, last: Tensor) -> Tensor:
        self._catch_up()
        places = self._judge.drop_ended()
        self._rows.select(places)
        self._seats = [self._seats[place] for place in places]
        return last[upload(places, last.device)]
