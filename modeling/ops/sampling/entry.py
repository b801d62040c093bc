"""Chooses a token for each row of scores, greedily or after temperature, top-k, top-p and min-p, in that order."""

import torch
from torch import Tensor

from ..backends import choose
from .settings import Choice, Needs
from .torch_form import sample_in_torch


def sample(
    scores: Tensor, settings: Tensor, needs: Needs, noise: Tensor | None = None, targets: Tensor | None = None
) -> Choice:
    """A row takes the token with the highest ratio of probability to exponential noise, as torch.multinomial does.

    scores: (rows, vocabulary). settings: (rows, COLUMNS).
    noise: float32, of the scores' shape. Without it, a row's noise is a hash of its seed, its position and the token.
    targets: the tokens whose log-probabilities are reported in place of the chosen ones'.

    Top-k keeps all tokens that tie with the last one, and top-p prefers a tie's higher ids, as a stable sort does.
    """
    if choose("sampling", scores, triton=scores.stride(1) == 1) == "triton":
        from .kernels import sample_in_triton

        return sample_in_triton(scores, settings, needs, noise, targets)
    return sample_in_torch(scores.to(torch.float32), settings, needs, noise, targets)
