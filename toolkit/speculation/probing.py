"""Finds out which kind of drafts a model can verify, by trying each beside a few of `generate`'s steps.

A model may ignore its cache, its mask or its positions, or prepare its inputs in a way of its own. The probe
runs on the low-bit copies and a cache of its own, so it costs no pass over the weights.
"""

import copy
import sys
import weakref
from contextlib import closing
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from fxpasses.offloading.low_bit_copies import LowBitCopies
from fxpasses.runtime.budget import log

from .chains import Chains
from .chance import Chance
from .drafting import as_a_draft
from .rounds import Drafts, cache_keyword
from .trees import Trees

Kind = type[Trees] | type[Chains]
_PROMPT, _TOKENS = [2, 3], [1, 3, 2]
# So many rejected drafts lie before a kept one, which a model shows that takes places for positions.
_BETWEEN = 24
_TREE = Drafts([1, *[0] * _BETWEEN, 3], [-1, *range(_BETWEEN), 0])
# Two rounds, each with the path that it keeps. Those spell `_TOKENS`.
_ROUNDS: dict[Kind, list[tuple[Drafts, list[int]]]] = {
    Trees: [(_TREE, [0, _BETWEEN + 1]), (Drafts([2], [-1]), [0])],
    Chains: [(Drafts([1, 0, 0], [-1, 0, 1]), [0]), (Drafts([3, 2], [-1, 0]), [0, 1])],
}
# Of the logits' spread. On small models, bfloat16 moves them by up to 0.05 and wrong positions by over 0.15.
_TOLERANCE = 0.1
_WINDOW_MASKS = "create_sliding_window_causal_mask", "create_chunked_causal_mask", "create_masks_for_generate"
_found: weakref.WeakKeyDictionary[Any, dict[Any, Kind | None]] = weakref.WeakKeyDictionary()


def _way_of_calling(model: Any, arguments: dict[str, Any]) -> Any:
    given = frozenset(name for name, each in arguments.items() if each is not None)
    return model.config._attn_implementation, given


def is_probed(model: Any, arguments: dict[str, Any]) -> bool:
    return _way_of_calling(model, arguments) in _found.get(model, ())


def kind_for(model: Any, arguments: dict[str, Any], config: Any, copies: LowBitCopies) -> Kind | None:
    """Returns trees if the model takes them, else chains, else None. Each model is probed once."""
    found, way = _found.setdefault(model, {}), _way_of_calling(model, arguments)
    if way not in found:
        with as_a_draft(copies):
            probe = _Probe(model, arguments, config, copies)
            found[way] = next(filter(probe.agrees, _candidates(model, arguments)), None)
    return found[way]


def _candidates(model: Any, arguments: dict[str, Any]) -> list[Kind]:
    """A few tokens do not reach a window's end, so windows are told from the configuration."""
    config, positions = model.config, arguments.get("position_ids")
    if any(type(each) is not DynamicLayer for each in DynamicCache(config=config).layers):
        # Without such a mask only the cache ends the window, which is right for one token at a time.
        source = sys.modules[type(model.get_decoder()).__module__]
        return [Chains] if any(hasattr(source, name) for name in _WINDOW_MASKS) else []
    is_local = getattr(config, "alibi", False) or getattr(config, "window_size", None)
    takes_a_mask = config._attn_implementation in ("sdpa", "eager")
    takes_positions = positions is not None and positions.dim() == 2
    return [Trees, Chains] if takes_a_mask and takes_positions and not is_local else [Chains]


class _Probe:
    def __init__(self, model: Any, arguments: dict[str, Any], config: Any, copies: LowBitCopies) -> None:
        self._model, self._arguments, self._copies = model, arguments, copies
        self._config, self._ids = copy.copy(config), torch.tensor([_PROMPT + _TOKENS], device=model.device)
        self._config.prefill_chunk_size = None

    def agrees(self, kind: Kind) -> bool:
        try:
            wanted, logits = self._by_steps().float(), self._by_rounds(kind).float()
        except torch.OutOfMemoryError:
            raise
        # Plain decoding raises again whatever is not the drafts' doing.
        except Exception as error:
            log.debug("the model does not take %s: %r", kind.__name__.lower(), error)
            return False
        return bool(((logits - wanted).std(1) <= _TOLERANCE * wanted.std(1)).all())

    def _prefill(self) -> tuple[Any, dict[str, Any]]:
        prompt, arguments = self._ids[:, : len(_PROMPT)], dict(self._arguments)
        arguments[cache_keyword(arguments)] = DynamicCache(config=self._model.config)
        if (mask := arguments.get("attention_mask")) is not None:
            arguments["attention_mask"] = mask.new_ones(prompt.shape)
        if (positions := arguments.get("position_ids")) is not None:
            arguments["position_ids"] = positions[..., :1] + torch.arange(len(_PROMPT), device=prompt.device)
        return self._model._prefill(prompt, self._config, arguments), arguments

    def _by_steps(self) -> torch.Tensor:
        model, (outputs, arguments), logits = self._model, self._prefill(), []
        for end in range(len(_PROMPT) + 1, self._ids.shape[1] + 1):
            arguments = model._update_model_kwargs_for_generation(outputs, arguments)
            ids = self._ids[:, :end]
            inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **arguments)
            # Drafts would make it index out of bounds, and on a GPU that ends the process's use of CUDA.
            if inputs["input_ids"].shape[1] != 1:
                raise ValueError("a step of it takes more than the new token")
            outputs = model(**inputs, return_dict=True)
            logits.append(outputs.logits[0, -1])
        return torch.stack(logits)

    def _by_rounds(self, kind: Kind) -> torch.Tensor:
        arguments, chance, logits = self._prefill()[1], Chance(self._config, self._ids.device), []
        with closing(kind(self._model, arguments, self._copies, chance, len(_TOKENS))) as rounds:
            for drafts, path in _ROUNDS[kind]:
                logits.append(rounds.verify(drafts)[path])
                rounds.keep(path)
        return torch.cat(logits)
