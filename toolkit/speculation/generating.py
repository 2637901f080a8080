"""`speculate`: a decoding loop for transformers' `generate`.

Each token is chosen from the model's own logits, as plain decoding chooses it. The drafts only decide which
logits are at hand without another pass, so a bad draft costs time and never changes a token.
"""

import time
from contextlib import ExitStack, closing, nullcontext
from typing import Any, cast

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from fxpasses.analysis.cost.devices import profile_of
from fxpasses.offloading import low_bit_copies, placement
from fxpasses.offloading.adapters.patching import wrap
from fxpasses.offloading.low_bit_copies import LowBitCopies, Matrix
from fxpasses.offloading.membership import offloader_of
from fxpasses.runtime import low_bit
from fxpasses.runtime.budget import log
from fxpasses.runtime.host_tensors import is_on_the_host
from fxpasses.runtime.planning.drafts import Acceptance, Bits, Costs, Shape, shape_for

from . import probing
from .chains import Chains
from .chance import Chance
from .drafting import SLICES, head_in_slices, is_sliced, matrices_of
from .rounds import Rounds, cache_keyword

_KNOWN_ARGUMENTS = {
    "attention_mask",
    "position_ids",
    "cache",
    "past_key_values",
    "use_cache",
    "logits_to_keep",
}
# Of what a token sends, the linear layers must be this much.
_LEAST_SHARE = 0.9
# Making the copies takes a pass of its own.
_LEAST_TOKENS = 4


def speculate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    tokenizer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Decodes many tokens for each pass over an offloaded model's weights, by having it draft for itself.

    Pass it to transformers as `model.generate(**inputs, custom_generate=fxpasses.speculate)`, which gives it
    these arguments. Where drafts would not pay, it decodes plainly.

    Args:
        model: A causal language model.
        input_ids: The prompt.
        logits_processor: As `generate` has prepared it.
        stopping_criteria: Likewise.
        generation_config: Likewise.
        streamer: Gets each token.
        tokenizer: It is only for the stopping criteria, which have it already.
        model_kwargs: The model's other arguments.
    """
    _refuse_what_cannot_be_done(model, generation_config)
    tokens_left = generation_config.max_length - input_ids.shape[1]
    with ExitStack() as stack:
        if reason := _why_plainly(model, input_ids, tokens_left, model_kwargs):
            pass
        elif not (copies := stack.enter_context(low_bit_copies.using(offloader_of(model)))):
            reason = "another thread is speculating"
        elif reason := _why_copies_do_not_pay(model, matrices := matrices_of(model), copies):
            pass
        elif not (kind := _kind_of_rounds(model, model_kwargs, generation_config, matrices, copies)):
            reason = "several tokens at once do not get the logits that each gets alone"
        else:
            output = _Output(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
            with head_in_slices(model) if copies.nbytes else nullcontext():
                logits = model._prefill(input_ids, generation_config, model_kwargs).logits[0, -1]
            if not output.add(logits):
                _Speculation(model, model_kwargs, matrices, copies, output).run(kind)
            return output.finished(model_kwargs)
    log.info("decoding plainly, since %s", reason)
    return model._sample(
        input_ids, logits_processor, stopping_criteria, generation_config, streamer=streamer, **model_kwargs
    )


def _refuse_what_cannot_be_done(model: Any, config: Any) -> None:
    mode = config.get_generation_mode().value
    refused = {
        "beam search": (config.num_beams or 1) > 1,
        mode.replace("_", " "): mode not in ("greedy_search", "sample"),
        "an encoder-decoder model": model.config.is_encoder_decoder,
        "output_attentions": config.return_dict_in_generate and config.output_attentions,
        "output_hidden_states": config.return_dict_in_generate and config.output_hidden_states,
    }
    if name := next((name for name, is_asked in refused.items() if is_asked), None):
        raise ValueError(f"fxpasses.speculate does not support {name}. Leave out custom_generate")


def _why_plainly(model: Any, input_ids: torch.Tensor, tokens_left: int, arguments: dict[str, Any]) -> str:
    cache, rope = arguments.get(cache_keyword(arguments)), str(getattr(model.config, "rope_parameters", ""))
    is_dynamic = type(cache) is DynamicCache and not cache.offloading and arguments.get("use_cache")
    others = [name for name, each in arguments.items() if each is not None and name not in _KNOWN_ARGUMENTS]
    reasons = {
        "the model is not offloaded": offloader_of(model) is None,
        "there are several sequences": len(input_ids) > 1,
        "there are too few tokens to come": tokens_left < _LEAST_TOKENS,
        f"the model gets {', '.join(others)}": others,
        "its cache cannot take tokens back": not is_dynamic
        or any(type(each) not in (DynamicLayer, DynamicSlidingWindowLayer) for each in cache.layers),  # type: ignore[union-attr]
        "its positions' embedding depends on the longest": "'dynamic'" in rope or "'longrope'" in rope,
        "this release of transformers is too old": not hasattr(DynamicCache, "activate_past_recording"),
        "it is in training mode": model.training,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _why_copies_do_not_pay(model: Any, matrices: list[Matrix], copies: LowBitCopies) -> str:
    report = placement(model)
    if not report.step_bytes or (report.window_bytes and not copies.nbytes and _fits(model, report)):
        return "the model fits"
    others = sum(each.nbytes for each in report.weights if each.is_sent) - sum(
        each.weight.nbytes for each in matrices
    )
    if not matrices or others > (1 - _LEAST_SHARE) * report.step_bytes:
        return "the weights that travel are experts, or are quantized already"
    if not low_bit.is_possible_on(model.device):
        return "this GPU lacks torch's 4-bit matmul"
    return "" if _bits(model, matrices, copies) else "the budget has no room for a copy in 4 bits"


def _fits(model: Any, report: Any) -> bool:
    """Uploads that will all be retained have not been made before the first call."""
    return (
        sum(each.nbytes for each in report.weights if each.is_sent) + report.retained_bytes
        <= offloader_of(model).budget.shares.room
    )


def _bits(model: Any, matrices: list[Matrix], copies: LowBitCopies) -> Bits | None:
    own = {id(each.weight) for each in matrices}
    largest = max(each.weight.nbytes // (SLICES if is_sliced(model, each.weight) else 1) for each in matrices)
    return copies.bits_for(
        matrices,
        largest,
        sum(
            each.nbytes
            for each in model.parameters()
            if id(each) not in own and type(each) is torch.nn.Parameter
        ),
    )


def _kind_of_rounds(
    model: Any, arguments: dict[str, Any], config: Any, matrices: list[Matrix], copies: LowBitCopies
) -> probing.Kind | None:
    try:
        if not probing.is_probed(model, arguments) and (bits := _bits(model, matrices, copies)):
            copies.is_being_read = True
            copies.prepare(matrices, bits)
        return probing.kind_for(model, arguments, config, copies)
    finally:
        copies.is_being_read = False


class _Output:
    """Chooses each token as `generate` does, and keeps what that returns."""

    def __init__(self, ids: torch.Tensor, processor: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.ids, self.config = ids, config
        self._processor, self._criteria, self._streamer = processor, criteria, streamer
        self._scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.last_token, self.chance = 0, Chance(config, ids.device)

    @property
    def tokens_left(self) -> int:
        return self.config.max_length - self.ids.shape[1]

    def add(self, logits: torch.Tensor) -> bool:
        """Adds the token that follows from these logits, and tells whether it is the last."""
        logits = logits[None].to(self.ids.device, torch.float32, copy=True)
        scores = self._processor(self.ids, logits)
        self._scores = None if self._scores is None else (*self._scores, scores)
        self._logits = None if self._logits is None else (*self._logits, logits)
        token = self.chance.choose(scores)
        self.ids, self.last_token = torch.cat([self.ids, token[:, None]], 1), int(token)
        if self._streamer is not None:
            self._streamer.put(token.cpu())
        return bool(self._criteria(self.ids, self._scores).all()) or self.tokens_left <= 0

    def finished(self, arguments: dict[str, Any]) -> Any:
        if self._streamer is not None:
            self._streamer.end()
        cache = {(keyword := cache_keyword(arguments)): arguments[keyword]}
        whole = GenerateDecoderOnlyOutput(cast(Any, self.ids), self._scores, self._logits, **cache)
        return whole if self.config.return_dict_in_generate else self.ids


class _Speculation:
    """The rounds of one call, behind its prompt."""

    def __init__(
        self,
        model: Any,
        arguments: dict[str, Any],
        matrices: list[Matrix],
        copies: LowBitCopies,
        output: _Output,
    ) -> None:
        self._model, self._arguments, self._cache = model, arguments, arguments[cache_keyword(arguments)]
        self._matrices, self._copies, self._output = matrices, copies, output
        self._acceptance = Acceptance()
        # None while there are no copies to draft with.
        self._costs: Costs | None = None

    def run(self, kind: probing.Kind) -> None:
        copies = self._copies
        try:
            with closing(self._prepared(kind)) as rounds:
                while not self._round(rounds):
                    pass
        finally:
            copies.is_being_read = False

    def _prepared(self, kind: probing.Kind) -> Rounds:
        """A long prompt's cache may have left no room for the copies."""
        model, output, copies = self._model, self._output, self._copies
        is_on_the_gpu = not any(
            is_on_the_host(each.keys) or is_on_the_host(each.values) for each in self._cache.layers
        )
        are_all_full = all(type(each) is DynamicLayer for each in self._cache.layers)
        kind = kind if is_on_the_gpu and are_all_full else Chains
        with ExitStack() as unless_it_works:
            rounds = kind(model, self._arguments, copies, output.chance, output.tokens_left)
            unless_it_works.callback(rounds.close)
            self._prepare_copies() if is_on_the_gpu else copies.drop()
            unless_it_works.pop_all()
        return rounds

    def _prepare_copies(self) -> None:
        if bits := _bits(self._model, self._matrices, self._copies):
            self._copies.is_being_read = True
            self._copies.prepare(self._matrices, bits)
            self._costs = self._costs or self._modelled_costs()
        else:
            self._copies.drop()
            self._costs = None

    def _modelled_costs(self) -> Costs:
        profile, report = profile_of(self._model.device), placement(self._model)
        read = self._copies.nbytes + report.resident_bytes
        flops = 2 * sum(each.weight.numel() for each in self._matrices)
        plain_share = max(1 - self._copies.nbytes / max(report.step_bytes, 1), 0.01)
        return Costs(
            read / profile.memory_bytes_per_second,
            max(report.step_seconds, 1e-6),
            flops / profile.half_flops,
            plain_share,
        )

    def _shape(self, rounds: Rounds) -> Shape:
        """Once drafts do not pay, each round is one token, and the weights get their room back."""
        if self._costs:
            positions = getattr(self._model.config, "max_position_embeddings", None) or 2**62
            left = min(self._output.tokens_left, max(positions - self._output.ids.shape[1], 0) + 1)
            if shape := shape_for(self._acceptance, self._costs, left, rounds.widths):
                return shape
            log.info("decoding plainly from here, since too few drafts are accepted")
            rounds.forget_graphs()
            self._copies.drop()
            self._costs = None
        return Shape(1, 0)

    def _round(self, rounds: Rounds) -> bool:
        """Tells whether the output has ended."""
        if self._costs and not self._copies.are_current(self._matrices):
            rounds.forget_graphs()
            self._prepare_copies()
        shape, output = self._shape(rounds), self._output
        start = time.perf_counter()
        drafts, drafted = rounds.draft(output.last_token, shape), time.perf_counter()
        with head_in_slices(self._model) if self._costs else nullcontext():
            logits, path = rounds.verify(drafts), [0]
        has_ended, verified = output.add(logits[0]), time.perf_counter()
        while not has_ended and (node := drafts.child(path[-1], output.last_token)) is not None:
            path.append(node)
            has_ended = output.add(logits[node])
        rounds.keep(path)
        self._acceptance.note(shape, len(path) - 1, has_missed=len(path) <= shape.depth and not has_ended)
        if self._costs:
            self._costs.note((drafted - start) / shape.depth if shape.depth else None, verified - drafted)
        log.debug(
            "%s of %s drafted tokens were accepted, in a tree %s wide",
            len(path) - 1,
            shape.depth,
            shape.width,
        )
        return has_ended


def _with_the_streamer(
    extract: Any,
    model: Any,
    custom_generate: Any,
    kwargs: Any,
    synced_gpus: Any,
    assistant: Any,
    streamer: Any,
) -> Any:
    """`generate` gives a custom loop neither its streamer nor its tokenizer, which stop strings need."""
    if custom_generate is not speculate:
        return extract(model, custom_generate, kwargs, synced_gpus, assistant, streamer)
    if assistant is not None or synced_gpus:
        raise ValueError(
            f"fxpasses.speculate does not support {'synced_gpus' if synced_gpus else 'assistant_model'}"
        )
    given = extract(model, None, kwargs, synced_gpus, assistant, streamer)
    return {name: each for name, each in given.items() if name in ("streamer", "tokenizer")}


wrap("transformers.generation.utils", "GenerationMixin._extract_generation_mode_kwargs", _with_the_streamer)
