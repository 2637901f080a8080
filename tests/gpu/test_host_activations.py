"""An attention cache, and what backward needs, wait in host memory when the GPU has no room."""

import copy
from unittest import mock

import pytest
import torch
from against_stock import allocated, llama, nbytes
from offloaded_models import layers, resident_and_offloaded, uploaded_by

import fxpasses
from fxpasses.offloading import torch_watching
from fxpasses.offloading.adapters import transformers_cache
from fxpasses.offloading.training import torch_saved_tensors
from fxpasses.runtime import host_tensors
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.device import device_of
from fxpasses.runtime.host_tensors import is_on_the_host

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_runtime")]
transformers = pytest.importorskip("transformers")
PROMPT = 40


def gpu():
    return device_of(torch.device("cuda", 0))


@pytest.fixture(autouse=True)
def any_size_may_leave(monkeypatch):
    monkeypatch.setattr(transformers_cache, "_LEAST_SHARE", 0)
    monkeypatch.setattr(torch_saved_tensors, "_LEAST_SHARE", 0)


def run_out_of_room(*_):
    giving_way.LAST_RESORTS["attention caches"](2**40, gpu())


def models(kind="llama", **options):
    torch.manual_seed(0)
    sizes = dict(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=2, initializer_range=0.2
    )
    config = transformers.AutoConfig.for_model(
        kind, num_attention_heads=4, num_key_value_heads=2, eos_token_id=None, **sizes, **options
    )
    return resident_and_offloaded(transformers.AutoModelForCausalLM.from_config(config).eval(), 0.8)


def prompts(batch=1):
    return torch.randint(3, 64, (batch, PROMPT), generator=torch.manual_seed(1)).cuda()


WAYS = {
    "greedy": ({}, {}),
    "eager attention": ({"attn_implementation": "eager"}, {}),
    "padded": ({}, {"attention_mask": True}),
    "beams": ({}, {"num_beams": 3}),
    "lookup": ({}, {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1}),
    "sliding": ({"kind": "mistral", "sliding_window": 30}, {}),
    "static": ({}, {"cache_implementation": "static", "disable_compile": True}),
}


@pytest.mark.parametrize(
    ("name", "is_compiled"), [*((name, False) for name in WAYS), ("greedy", True), ("static", True)]
)
def test_generate_gives_the_same_with_its_cache_in_host_memory(name, is_compiled):
    (resident, model), options = models(**WAYS[name][0]), dict(WAYS[name][1])
    ids = prompts(2 if name == "padded" else 1)
    options |= (
        {"attention_mask": (torch.arange(PROMPT).cuda() > ids[:, :1] % 5).long()} if name == "padded" else {}
    )
    options |= dict(max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True)
    wanted, seen = resident.generate(ids, **options), []
    torch.compiler.reset()

    def look(module, args, output):
        for layer in model.model.layers if is_compiled and not seen else ():
            layer.compile(backend="fxpasses", dynamic=True)
        run_out_of_room()
        seen.append(is_on_the_host(output.cache.layers[-1].keys))

    with (
        model.register_forward_hook(look),
        mock.patch.object(giving_way, "free_bytes", lambda *a, **k: 2**12 if name == "static" else 2**34),
    ):
        result = model.generate(ids, **options)
    assert torch.equal(result.sequences, wanted.sequences) and all(seen)
    torch.testing.assert_close(result.logits, wanted.logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "by block"])
@torch.no_grad()
def test_a_token_sends_the_cache_up_once_and_only_its_own_entries_down(is_compiled):
    model, token = models()[0], prompts()[:, :1]
    fxpasses.offload(model, 9 * nbytes(model))
    cache = model(prompts().repeat(1, 8)).cache
    run_out_of_room()
    torch.compiler.reset()
    for layer in model.model.layers if is_compiled else ():
        layer.compile(backend="fxpasses", dynamic=True)
    model(token, cache=cache), uploaded_by(torch.cuda.synchronize)
    before, address = fxpasses.testing.link_bytes(), cache.layers[0].keys.data_ptr()
    model(token, cache=cache), torch.cuda.synchronize()
    up, down = (after - earlier for after, earlier in zip(fxpasses.testing.link_bytes(), before, strict=True))
    size = sum(each.keys.nbytes + each.values.nbytes for each in cache.layers)
    assert size <= up <= 1.05 * size and down <= 2 * size // cache.get_seq_length()
    assert cache.layers[0].keys.data_ptr() == address


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "by block"])
@torch.no_grad()
def test_the_layers_that_stay_grow_in_place_once_one_has_left(is_compiled, monkeypatch):
    monkeypatch.setattr(host_tensors, "_LEAST_SHARE_TO_GROW", 0)
    (resident, model), addresses = models(), set()
    wanted = resident(prompts().repeat(1, 2)).logits[:, PROMPT : PROMPT + 3]
    cache, logits = model(prompts()).cache, []
    giving_way.LAST_RESORTS["attention caches"](1, gpu()), torch.compiler.reset()
    for layer in model.model.layers if is_compiled else ():
        layer.compile(backend="fxpasses", dynamic=True)
    for token in prompts()[:, :3].split(1, 1):
        held, values = cache.layers[1].keys, cache.layers[1].keys.clone()
        logits.append(model(token, cache=cache).logits), addresses.add(cache.layers[1].keys.data_ptr())
        assert torch.equal(held, values)
    torch.testing.assert_close(torch.cat(logits, 1), wanted, rtol=1e-3, atol=1e-3)
    assert len(addresses) == 1 and is_on_the_host(cache.layers[0].keys) and not is_on_the_host(held)


@torch.no_grad()
def test_beams_write_down_only_the_tokens_in_which_they_differ():
    resident, model = models()
    ids = torch.cat([prompts().repeat(3, 8), prompts(3)[:, :2]], 1)
    wanted, cache, order = resident(ids).cache, model(ids).cache, torch.tensor([2, 0, 0]).cuda()
    run_out_of_room(), torch.cuda.synchronize()
    before = fxpasses.testing.link_bytes()[1]
    cache.reorder_cache(order), torch.cuda.synchronize()
    sent = fxpasses.testing.link_bytes()[1] - before
    wanted.reorder_cache(order)
    size = sum(each.keys.nbytes + each.values.nbytes for each in cache.layers)
    assert sent <= 3 * size // cache.get_seq_length()
    for ours, theirs in zip(cache.layers, wanted.layers, strict=True):
        assert is_on_the_host(ours.keys) and torch.equal(ours.keys, theirs.keys)
        assert torch.equal(ours.values, theirs.values)


@torch.no_grad()
def test_keys_that_the_program_holds_keep_their_values():
    model, token = models()[1], prompts()[:, :1]
    cache = model(prompts()).cache
    run_out_of_room()
    held, twin = cache.layers[0].keys, copy.deepcopy(cache)
    values = held.clone()
    for each in (cache, twin):
        each.crop(-3), model(token, cache=each), each.reorder_cache(token[0] * 0)
    last, values_of_the_last = cache.layers[0].keys, cache.layers[0].keys.clone()
    cache.reorder_cache(token[0] * 0)
    assert cache.layers[0].keys.data_ptr() != last.data_ptr() and torch.equal(last, values_of_the_last)
    assert torch.equal(held, values) and torch.equal(cache.layers[1].keys, twin.layers[1].keys)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_any_view_of_the_keys_that_attention_gets_reaches_the_cache(mode):
    with mode():
        caches = [each(prompts()).cache for each in models()]
        run_out_of_room()
        caches[0].layers[0].keys = host_tensors.on_the_gpu(caches[0].layers[0].keys)
        for cache in caches:
            keys, _ = cache.update(*torch.ones(2, 1, 2, 1, 16, device="cuda"), 0)
            (
                keys.detach().select(1, 0).mul_(2),
                keys.unbind(1)[1].mT.add_(1),
                torch.nn.functional.relu(keys, True),
            )
        assert is_on_the_host(keys) and torch.equal(caches[0].layers[0].keys, caches[1].layers[0].keys)
        assert uploaded_by(lambda: keys[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2)) == keys.nbytes


def test_a_strided_slice_sends_its_own_bytes():
    resident, model = resident_and_offloaded(layers(6, 512), 0.2)
    x, results = torch.ones(2, 8, device="cuda"), []
    assert uploaded_by(lambda: results.append(x @ model[2][0].weight[:, :8].T)) == 512 * 8 * 4
    torch.testing.assert_close(results[0], x @ resident[2][0].weight[:, :8].T)


@pytest.fixture
def small_card():
    """Leaves 96 MiB, beside what cuBLAS and the earlier tests hold."""
    torch.ones(2, 2, device="cuda", requires_grad=True).matmul(
        torch.ones(2, 2, device="cuda")
    ).sum().backward()
    allocated(), torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    plugs = []

    def cut():
        """The gaps in the segments of earlier tests are plugged."""
        before = torch.cuda.memory_reserved()
        while torch.cuda.memory_reserved() == before:
            plugs.append(torch.empty(2**20, device="cuda"))
        plugs.pop(), torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((before + 96 * 2**20) / total)

    yield cut
    torch.cuda.set_per_process_memory_fraction(1.0)


def deep_and_narrow():
    """Its steps save 40 tensors of 4 MiB."""
    return layers(40, 16).requires_grad_()


def gradients_of(model, x):
    model.zero_grad(), model(x).square().mean().backward()
    return [each.grad.cpu() for each in model.parameters()]


def test_what_backward_needs_waits_on_the_host_and_the_gradients_are_the_same(small_card):
    model, x = deep_and_narrow().cuda(), torch.randn(2**16, 16, device="cuda")
    wanted = gradients_of(model, x)
    model.cpu(), allocated(), torch.cuda.empty_cache(), small_card()
    with pytest.raises(torch.OutOfMemoryError):
        gradients_of(copy.deepcopy(model).cuda(), x)
    fxpasses.offload(model)
    for _ in range(3):
        torch.testing.assert_close(gradients_of(model, x), wanted, rtol=0, atol=0)


def test_a_small_model_is_watched_only_until_its_need_is_known_to_be_small():
    model, x, seen = fxpasses.offload(deep_and_narrow()[:2]), torch.randn(2**16, 16, device="cuda"), []
    model[0].register_forward_hook(lambda *_: seen.append(torch_watching.is_on()))
    model[0][0].weight.register_hook(lambda _: seen.append(torch_watching.is_on()))
    for rows in (x[:8], x, x, x, x[:-999]):
        gradients_of(model, rows)
    assert seen == [False] * 2 + [True] * 2 + [False] * 6


def test_the_watch_makes_no_plan_in_the_middle_of_our_own_work(monkeypatch):
    model, looks = fxpasses.offload(layers(2, 16)), []
    monkeypatch.setattr(torch_watching, "_SHARE_TO_A_LOOK", 0)
    monkeypatch.setattr(giving_way, "look", lambda *_: looks.append(gpu().is_locked_here))
    with torch_watching.Watcher(next(iter(gpu().budgets)), gpu()):
        with gpu().lock:
            torch.ones(2, device="cuda")
        torch.ones(2, device="cuda")
    assert looks == [False] and model


def test_the_hooks_keep_torchs_check_of_writes_and_let_its_transforms_run():
    model, x = fxpasses.offload(llama(), 2**30), torch.ones(3, device="cuda", requires_grad=True)
    torch_saved_tensors.start(next(iter(gpu().budgets)), gpu())
    try:
        result = x.exp().add_(1)
        assert torch.equal(torch.func.grad(torch.sum)(x), x)
    finally:
        torch_saved_tensors.stop()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    del model
