"""`Trees`: drafts the likeliest few paths side by side, and has the model verify them all under one mask.

The cache has a fixed size meanwhile, so that a draft step is one CUDA graph. The draft writes its entries
behind the real ones, and the verification overwrites them.
"""

import functools
import warnings
from typing import Any

import numpy
import torch
from transformers.cache_utils import Cache, DynamicLayer

from fxpasses.offloading.low_bit_copies import LowBitCopies
from fxpasses.offloading.membership import offloader_of
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.device import device_of
from fxpasses.runtime.planning.drafts import MOST_DEPTH, WIDTHS, Shape

from .chance import Chance
from .drafting import as_a_draft
from .rounds import Drafts, cache_keyword

# The cache grows by so many tokens at a time.
_GROWTH = 512
# The best token is taken however narrow its lead, so paths are ranked by sharper chances.
_TEMPERATURE = 0.2


class _Places:
    """Where the running call's tokens go in each layer, and how many entries it sees."""

    slots: torch.Tensor
    visible: int


class _Layer(DynamicLayer):
    def __init__(self, own: DynamicLayer, places: _Places) -> None:
        super().__init__()
        vars(self).update(vars(own))
        self._places = places

    def resize(self, length: int, capacity: int) -> None:
        def resized(old: Any) -> torch.Tensor:
            # Masked entries must still be finite.
            zeros = functools.partial(old.new_zeros, *old.shape[:2], capacity, old.shape[3])
            new = giving_way.retrying(zeros, None, device_of(old.device))
            new[:, :, :length] = old[:, :, :length]
            return new

        self.keys, self.values = resized(self.keys), resized(self.values)

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        pairs: Any = (self.keys, key_states), (self.values, value_states)
        slots, visible = self._places.slots, self._places.visible
        return tuple(all.index_copy_(2, slots, new.to(all.dtype))[:, :, :visible] for all, new in pairs)


class _Beam:
    """The tensors that a draft step reads and rewrites, for one width."""

    def __init__(self, width: int, capacity: int, device: torch.device) -> None:
        with torch.device(device):
            self.tokens, self.parents, self.slots, self.positions = torch.zeros(4, width, dtype=torch.long)
            # The logarithm of each path's chance, and the entries that each sees.
            self.scores, self.sees = torch.zeros(width), torch.zeros(width, capacity, dtype=torch.bool)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.has_run = False
        self.draws: torch.Tensor | None = None


class Trees:
    widths = WIDTHS

    def __init__(
        self,
        model: Any,
        arguments: dict[str, Any],
        copies: LowBitCopies,
        chance: Chance,
        tokens_left: int,
    ) -> None:
        """The `arguments` are those of the call on the prompt."""
        self._model, self._copies, self._chance = model, copies, chance
        self._keyword = cache_keyword(arguments)
        self._own = arguments[self._keyword]
        self._length, self._places = self._own.get_seq_length(), _Places()
        self._device, self._position = model.device, int(arguments["position_ids"][0, -1]) + 1
        mask = arguments.get("attention_mask")
        self._is_seen = (
            torch.ones(self._length, dtype=torch.bool, device=self._device)
            if mask is None
            else mask[0].bool()
        )
        self._cache = Cache(layers=[_Layer(each, self._places) for each in self._own.layers])
        self._beams: dict[int, _Beam] = {}
        self.may_capture, self._capacity = not offloader_of(model).budget.uses_the_disk, 0
        for layer in self._own.layers:
            layer.keys = layer.values = None
        self._most_nodes = max(WIDTHS) * min(MOST_DEPTH + 1, tokens_left + 1)
        self._make_room(min(tokens_left, _GROWTH))

    def _make_room(self, more: int) -> None:
        self._capacity, self._beams = self._length + more + self._most_nodes + -(self._length + more) % 16, {}
        for layer in self._cache.layers:
            layer.resize(self._length, self._capacity)  # type: ignore[union-attr]
        self._is_seen = torch.cat(
            [self._is_seen[: self._length], self._is_seen.new_zeros(self._capacity - self._length)]
        )

    def _logits(
        self, tokens: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, sees: torch.Tensor
    ) -> torch.Tensor:
        self._places.slots, self._places.visible = slots, sees.shape[1]
        dtype = self._cache.layers[0].keys.dtype  # type: ignore[union-attr]
        mask = torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)
        options = {
            "attention_mask": mask[None, None],
            "position_ids": positions[None],
            self._keyword: self._cache,
        }
        return self._model(input_ids=tokens[None], use_cache=True, return_dict=True, **options).logits[0]

    def _step(self, beam: _Beam) -> None:
        beam.sees.scatter_(1, beam.slots[:, None], True)
        with as_a_draft(self._copies):
            logits = self._logits(beam.tokens, beam.positions, beam.slots, beam.sees)
        scores = beam.scores[:, None] + (self._chance.ranks(logits, beam.draws) / _TEMPERATURE).log_softmax(
            -1
        )
        best, places = scores.flatten().topk(len(beam.tokens))
        beam.scores.copy_(best), beam.tokens.copy_(places % logits.shape[1])
        beam.sees.copy_(beam.sees[beam.parents.copy_(places // logits.shape[1])])
        beam.slots.add_(len(beam.tokens)), beam.positions.add_(1)

    def _run(self, beam: _Beam) -> None:
        """The first step shows whether the model makes the host wait, which a graph could not."""
        if beam.has_run and beam.graph is None and self.may_capture:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                self._step(beam)
            beam.graph = graph
        if beam.graph:
            return beam.graph.replay()
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn" if self.may_capture else mode)
            try:
                self._step(beam)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self.may_capture &= not any("synchronizing CUDA operation" in str(each.message) for each in caught)
        beam.has_run = True

    def draft(self, last_token: int, shape: Shape) -> Drafts:
        if self._length + self._most_nodes > self._capacity:
            self._make_room(_GROWTH)
        if not shape.depth:
            return Drafts([last_token], [-1])
        if shape.width not in self._beams:
            self._beams[shape.width] = _Beam(shape.width, self._capacity, self._device)
        beam, levels = self._beams[shape.width], []
        # All start as the last token, and only the first counts.
        beam.tokens.fill_(last_token), beam.positions.fill_(self._position), beam.sees.copy_(self._is_seen)
        beam.scores.fill_(-torch.inf)[0].zero_()
        torch.arange(self._length, self._length + shape.width, out=beam.slots)
        for ahead in range(shape.depth):
            if self._chance.is_sampling:
                draws = self._chance.draws(ahead)
                beam.draws = draws.clone() if beam.draws is None else beam.draws.copy_(draws)
            self._run(beam)
            levels.append(torch.stack([beam.tokens, beam.parents]))
        drafts = Drafts([last_token], [-1])
        for depth, (tokens, parents) in enumerate(torch.stack(levels).tolist()):
            drafts.tokens.extend(tokens)
            drafts.parents.extend(1 + (depth - 1) * shape.width + each if depth else 0 for each in parents)
        return drafts

    def verify(self, drafts: Drafts) -> torch.Tensor:
        count, ancestors = len(drafts.tokens), numpy.eye(len(drafts.tokens), dtype=bool)
        for node, parent in enumerate(drafts.parents[1:], 1):
            ancestors[node] |= ancestors[parent]
        own = torch.from_numpy(ancestors).to(self._device)
        sees = torch.cat([self._is_seen[: self._length].expand(count, -1), own], 1)
        slots = torch.arange(self._length, self._length + count, device=self._device)
        tokens = torch.tensor(drafts.tokens, device=self._device)
        return self._logits(tokens, self._position + own.sum(1) - 1, slots, sees)

    def keep(self, path: list[int]) -> None:
        slots, kept = (
            torch.tensor(path, device=self._device) + self._length,
            slice(self._length, self._length + len(path)),
        )
        for layer in self._cache.layers if len(path) > 1 else ():
            for entries in (layer.keys, layer.values):  # type: ignore[union-attr]
                entries[:, :, kept] = entries.index_select(2, slots)  # type: ignore[index,union-attr]
        self._is_seen[kept] = True
        self._length, self._position = kept.stop, self._position + len(path)

    def forget_graphs(self) -> None:
        self._beams = {}

    def close(self) -> None:
        self.forget_graphs()
        for own in self._own.layers:
            layer: Any = self._cache.layers.pop(0)
            own.keys, own.values = (each[:, :, : self._length].clone() for each in (layer.keys, layer.values))
