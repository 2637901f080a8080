"""`Chains`: one guess for each token, through the model's own masks and cache."""

from typing import Any

import torch

from fxpasses.offloading.low_bit_copies import LowBitCopies
from fxpasses.runtime.planning.drafts import Shape

from .chance import Chance
from .drafting import as_a_draft
from .rounds import Drafts, cache_keyword


class Chains:
    widths = (1,)

    def __init__(
        self, model: Any, arguments: dict[str, Any], copies: LowBitCopies, chance: Chance, tokens_left: int
    ) -> None:
        """The `arguments` are those of the model's call on the prompt."""
        self._keyword = cache_keyword(arguments)
        self._model, self._cache, self._copies = model, arguments[self._keyword], copies
        self._mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        self._prompt_length = self._cache.get_seq_length()
        self._last_position = None if positions is None else positions[..., -1:]
        self._not_recording = [each for each in self._cache.layers if not getattr(each, "record_past", True)]
        # A sliding window must keep what a crop brings back into it.
        self._cache.activate_past_recording()
        self._verified, self._chance = 0, chance

    def _logits(self, ids: torch.Tensor) -> torch.Tensor:
        added, count = self._cache.get_seq_length() - self._prompt_length, ids.shape[1]
        options = {self._keyword: self._cache}
        if self._mask is not None:
            options["attention_mask"] = torch.cat([self._mask, self._mask.new_ones(1, added + count)], 1)
        if self._last_position is not None:
            options["position_ids"] = self._last_position + 1 + added + torch.arange(count, device=ids.device)
        return self._model(input_ids=ids, use_cache=True, return_dict=True, **options).logits[0]

    def draft(self, last_token: int, shape: Shape) -> Drafts:
        ids = [torch.tensor([[last_token]], device=self._model.device)]
        with as_a_draft(self._copies):
            for ahead in range(shape.depth):
                draws = self._chance.draws(ahead) if self._chance.is_sampling else None
                ids.append(self._chance.ranks(self._logits(ids[-1]), draws).argmax(-1)[None])
        self._cache.crop(-shape.depth)
        return Drafts(torch.cat(ids).flatten().tolist(), list(range(-1, shape.depth)))

    def verify(self, drafts: Drafts) -> torch.Tensor:
        self._verified = len(drafts.tokens)
        return self._logits(torch.tensor([drafts.tokens], device=self._model.device))

    def keep(self, path: list[int]) -> None:
        self._cache.crop(len(path) - self._verified)

    def forget_graphs(self) -> None:
        """It has none."""

    def close(self) -> None:
        for layer in self._not_recording:
            layer.record_past = False
