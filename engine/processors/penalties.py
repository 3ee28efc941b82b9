"""Penalties on tokens that have appeared before."""

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array
from ..kernels.transfer import upload
from .base import Remembering, Setting


class RepetitionPenalty(Remembering):
    """As in transformers: once for each distinct token, the prompt's included."""

    name = "repetition_penalty"

    def __init__(self, setting: Setting, penalty: float) -> None:
        self._prompt = np.unique(setting.history).astype(np.int64)
        self._penalty = penalty

    def apply(self, states: Array, scores: Tensor) -> Tensor:
        prompt, generated = upload([self._prompt, states], scores.device)
        seen = torch.cat([prompt.expand(len(scores), -1), generated], dim=1)
        values = scores.gather(1, seen)
        penalised = torch.where(values < 0, values * self._penalty, values / self._penalty)
        return scores.scatter_(1, seen, penalised)


class OccurrencePenalty(Remembering):
    """OpenAI's presence and frequency penalties, which count generated tokens only."""

    name = "presence_penalty and frequency_penalty"

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = presence, frequency
        self.only_lowers_scores = frequency >= 0 and presence + frequency >= 0

    def apply(self, states: Array, scores: Tensor) -> Tensor:
        flat = states + np.arange(len(states))[:, None] * scores.shape[1]
        seen, counts = np.unique(flat, return_counts=True)
        penalties = (self._presence + self._frequency * counts).astype(np.float32)
        index, amounts = upload([seen, penalties], scores.device)
        scores = scores.contiguous()
        scores.view(-1)[index] -= amounts
        return scores
