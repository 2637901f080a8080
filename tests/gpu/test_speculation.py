"""`speculate` gives plain decoding's tokens, for a part of its bytes."""

import copy
import logging

import pytest
import torch
from against_stock import allocated, nbytes
from offloaded_models import uploaded_by

import fxpasses
from fxpasses.offloading import low_bit_copies
from fxpasses.offloading.membership import offloader_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_runtime")]
transformers = pytest.importorskip("transformers")
SIZES = dict(
    vocab_size=24, hidden_size=64, num_hidden_layers=4, num_attention_heads=2, initializer_range=0.12
)
WIDE = dict(intermediate_size=128, num_key_value_heads=1)
FAMILIES = {"llama": WIDE, "gpt2": {}, "mistral": WIDE | {"sliding_window": 5}, "bloom": {}}
# In turn: no cache, a token at a time, a window left to the cache, and all the tokens at each step.
ODD_FAMILIES = {
    "openai-gpt": dict(n_positions=32),
    "prophetnet": dict(
        num_hidden_layers=None,
        num_decoder_layers=3,
        decoder_ffn_dim=128,
        max_position_embeddings=32,
        num_decoder_attention_heads=2,
    ),
    "moshi": dict(ffn_dim=128, sliding_window=5),
    "cpmant": dict(dim_ff=128, dim_head=32, prompt_types=3, prompt_length=2, segment_types=3),
}


def pair(kind="llama", share=0.6, **sizes):
    torch.manual_seed(0)
    sizes = SIZES | (FAMILIES | ODD_FAMILIES)[kind] | sizes
    config = transformers.AutoConfig.for_model(kind, **{k: v for k, v in sizes.items() if v is not None})
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, max_new_tokens=14)
    return copy.deepcopy(model).cuda(), fxpasses.offload(model, int(share * nbytes(model)))


def prompt():
    return torch.tensor([[3, 7, 5, 9]], device="cuda")


def speculated(model, ids=None, **options):
    return model.generate(prompt() if ids is None else ids, custom_generate=fxpasses.speculate, **options)


def held_copies(model):
    copies = low_bit_copies._copies.get(offloader_of(model).budget)
    return copies.nbytes if copies else 0


@pytest.mark.parametrize("kind", FAMILIES)
def test_greedy_search_gives_the_same_tokens_for_fewer_bytes(kind):
    resident, model = pair(kind)
    plain = uploaded_by(lambda: model.generate(prompt()))
    assert torch.equal(speculated(model), resident.generate(prompt()))
    assert uploaded_by(lambda: speculated(model)) < 0.75 * plain


@pytest.mark.parametrize("kind", ODD_FAMILIES)
def test_a_model_that_cannot_verify_drafts_decodes_plainly(kind, caplog):
    resident, model = pair(kind)
    with caplog.at_level(logging.INFO, "fxpasses.offload"):
        assert torch.equal(speculated(model), resident.generate(prompt()))
    assert "several tokens at once" in caplog.text and not held_copies(model)


def test_a_model_that_takes_places_for_positions_gets_chains(caplog):
    def without_positions(module, args, options):
        return args, options | {"position_ids": None}

    resident, model = pair()
    for each in (resident, model):
        each.model.register_forward_pre_hook(without_positions, with_kwargs=True)
    with caplog.at_level(logging.DEBUG, "fxpasses.offload"):
        assert torch.equal(speculated(model), resident.generate(prompt()))
    assert caplog.text.count("1 wide") == caplog.text.count("were accepted") > 0


def test_a_window_holds_though_the_passed_cache_keeps_all():
    options = dict(return_dict_in_generate=True, output_logits=True)
    resident, model = pair("mistral")
    torch.testing.assert_close(
        speculated(model, cache=transformers.DynamicCache(), **options).logits,
        resident.generate(prompt(), cache=transformers.DynamicCache(), **options).logits,
        rtol=1e-3,
        atol=1e-3,
    )


def test_a_draft_step_is_one_cuda_graph_and_the_budget_holds(monkeypatch):
    (resident, model), replays, replay = pair(), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(1), replay(graph)))
    speculated(model)
    report = fxpasses.placement(model)
    assert len(replays) > 8 and held_copies(model)
    assert held_copies(model) + report.resident_bytes + report.window_bytes <= 0.6 * nbytes(resident)
    model(prompt())
    assert not held_copies(model) and fxpasses.placement(model).max_weight_bytes == int(
        0.6 * nbytes(resident)
    )


@pytest.mark.filterwarnings("error::fxpasses.WeightBudgetWarning")
def test_a_prompt_keeps_to_the_budget_beside_the_copies_of_a_large_head():
    resident, model = pair(share=0.6, vocab_size=2048, tie_word_embeddings=True)
    for _ in range(2):
        assert torch.equal(speculated(model), resident.generate(prompt())) and held_copies(model)


class Streamer(list):
    put = list.append

    def end(self):
        self.append(torch.tensor([-1]))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_options_of_generate_work_and_its_cache_goes_on(kind):
    def run(model, **way):
        ids, mask = (
            torch.nn.functional.pad(prompt(), (2, 0)),
            torch.tensor([[0, 0, 1, 1, 1, 1]], device="cuda"),
        )
        options = dict(return_dict_in_generate=True, output_scores=True, output_logits=True, **way)
        stop = [lambda ids, scores: torch.tensor([ids.shape[1] == 15], device="cuda")]
        first = model.generate(
            ids,
            attention_mask=mask,
            streamer=(streamed := Streamer()),
            no_repeat_ngram_size=2,
            stopping_criteria=stop,
            **options,
        )
        mask = torch.nn.functional.pad(mask, (0, 9), value=1)
        second = model.generate(first.sequences, attention_mask=mask, cache=first.cache, **options)
        return [
            *streamed,
            first.sequences,
            *first.scores,
            second.sequences,
            *second.logits,
            second.cache.layers[-1].keys,
        ]

    resident, model = pair(kind)
    torch.testing.assert_close(
        run(model, custom_generate=fxpasses.speculate), run(resident), rtol=1e-3, atol=1e-3
    )


def test_sampling_draws_plain_decodings_own_tokens():
    resident, model = pair()
    for seed in range(2):
        torch.manual_seed(seed)
        wanted = resident.generate(prompt(), do_sample=True, top_k=5)
        torch.manual_seed(seed)
        assert torch.equal(speculated(model, do_sample=True, top_k=5), wanted)


@pytest.mark.slow
def test_sampling_has_the_models_distribution_and_a_biased_sampler_has_not(monkeypatch):
    """Pearson's test on the third token. A sampler that favours the likeliest guess fails it."""
    from fxpasses.speculation import generating, trees

    resident, model = pair(vocab_size=4, num_hidden_layers=3, initializer_range=0.08)
    ids, count, add = prompt() % 4, 60, generating._Output.add
    paths = torch.cartesian_prod(*[torch.arange(4, device="cuda")] * 2)
    chances = resident(torch.cat([ids.expand(16, -1), paths], 1)).logits[:, -3:].softmax(-1)
    wanted = count * (chances[:, :2].gather(2, paths[..., None]).prod(1) * chances[:, 2]).sum(0)
    monkeypatch.setattr(trees.Trees, "_run", trees.Trees._step)

    def statistic():
        torch.manual_seed(0)
        drawn = torch.stack(
            [speculated(model, ids, do_sample=True, max_new_tokens=4)[0, -2] for _ in range(count)]
        )
        return float(((drawn.bincount(minlength=4) - wanted) ** 2 / wanted).sum())

    # With three degrees of freedom, one right sampler in a thousand passes 16.3.
    assert statistic() < 16.3 and held_copies(model)
    monkeypatch.setattr(
        generating._Output, "add", lambda self, logits: add(self, logits + 3 * (logits == logits.max()))
    )
    assert statistic() > 16.3


def test_the_copies_follow_a_write_and_an_adapter(caplog):
    peft, models = pytest.importorskip("peft"), pair()
    speculated(models[1])
    for model in models:
        torch.manual_seed(1)
        for weight in (each for each in model.parameters() if each.dim() > 1):
            weight.copy_(torch.randn(weight.shape) / 8)
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["v_proj"]), model
        ).eval()
    with caplog.at_level(logging.DEBUG, "fxpasses.offload"):
        assert torch.equal(speculated(models[1]), models[0].generate(prompt()))
    assert 0 < caplog.text.count("were accepted") <= 6


def test_the_copies_give_way():
    _, model = pair()
    speculated(model)
    before, nbytes = allocated(), held_copies(model)
    torch.cuda.empty_cache()
    assert allocated() <= before - nbytes < before


@pytest.mark.parametrize(
    ("share", "batch", "reason"), [(2, 1, "fits"), (0.6, 2, "several"), (0.15, 1, "no room")]
)
def test_where_it_would_not_pay_it_decodes_plainly(share, batch, reason, caplog):
    (resident, model), ids = pair(share=share), prompt().repeat(batch, 1)
    with caplog.at_level(logging.INFO, "fxpasses.offload"):
        assert torch.equal(speculated(model, ids), resident.generate(ids))
    assert reason in caplog.text and not held_copies(model)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"return_dict_in_generate": True, "output_attentions": True}, "output_attentions"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(options, name):
    with pytest.raises(ValueError, match=name):
        speculated(pair()[1], **options)
