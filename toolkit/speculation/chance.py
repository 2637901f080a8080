"""`Chance`: the random numbers of the tokens to come, which the draft and the model share.

torch samples a token as the largest of the chances, each divided by a draw from the exponential distribution.
With those draws made ahead, a draft guesses a sampled token as well as it does a greedy one.
"""

from collections import deque
from typing import Any

import torch


class Chance:
    def __init__(self, config: Any, device: torch.device) -> None:
        self.is_sampling, self._device = bool(config.do_sample), device
        self._temperature, self._top_k = config.temperature or 1.0, config.top_k
        self._draws: deque[torch.Tensor] = deque()
        self._size = 0

    def draws(self, ahead: int) -> torch.Tensor:
        """Returns those of the token that comes so many after the next. Each is drawn once, and in order."""
        while len(self._draws) <= ahead:
            self._draws.append(
                torch.empty(1, self._size, dtype=torch.float32, device=self._device).exponential_()
            )
        return self._draws[ahead]

    def choose(self, scores: torch.Tensor) -> torch.Tensor:
        """Returns the next token, as plain decoding would choose it from these scores."""
        if not self.is_sampling:
            return scores.argmax(-1)
        self._size = scores.shape[-1]
        token = (scores.softmax(-1) / self.draws(0)).argmax(-1)
        if scores.max().isfinite().logical_not():
            raise RuntimeError("no token can be sampled, since the scores have nan, or all are -inf")
        self._draws.popleft()
        return token

    def ranks(self, logits: torch.Tensor, draws: torch.Tensor | None) -> torch.Tensor:
        """Returns scores of a draft's logits, of which the largest is its guess."""
        if draws is None:
            return logits.float()
        scores = logits.float() / self._temperature
        if self._top_k:
            least = scores.topk(min(self._top_k, scores.shape[-1])).values[:, -1:]
            scores = scores.masked_fill(scores < least, -torch.inf)
        return scores - draws.log()
