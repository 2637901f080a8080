"""transformers' mixtures of experts, unmodified and offloaded, against the same models on the GPU."""

import copy
from unittest import mock

import pytest
import torch
from offloaded_models import DECODER, WORDS, weight_bytes

import fxpasses
from fxpasses.card.environment import current_mode
from fxpasses.runtime.cache.experts import cache
from fxpasses.testing import link_bytes

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxpasses.WeightBudgetWarning")]
SHARED = DECODER | {"num_hidden_layers": 2, "num_experts_per_tok": 2, "intermediate_size": 32}
FAMILIES = {
    "qwen": ("Qwen3Moe", {"num_experts": 8, "moe_intermediate_size": 32, "head_dim": 16}),
    "mixtral": ("Mixtral", {"num_local_experts": 8}),
    "gpt-oss": ("GptOss", {"num_local_experts": 8, "head_dim": 16}),
    "deepseek": (
        "DeepseekV3",
        {"n_routed_experts": 8, "moe_intermediate_size": 32, "first_k_dense_replace": 0, "n_group": 2}
        | {"topk_group": 1, "num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
    "granite": ("GraniteMoe", {"num_local_experts": 8}),
}
IMPLEMENTATIONS = ("eager", "batched_mm", "grouped_mm")
each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def mixture(family="qwen", implementation=None, dtype=torch.bfloat16, **changes):
    transformers, (name, sizes) = pytest.importorskip("transformers"), FAMILIES[family]
    config = getattr(transformers, f"{name}Config")(**SHARED | sizes | changes, initializer_range=0.2)
    options = {"experts_implementation": implementation, "dtype": dtype}
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def pair(model, share=0.5):
    """With room for all but the experts, and for that share of those."""
    experts = sum(weight.nbytes for weight in model.parameters() if weight.dim() == 3)
    return copy.deepcopy(model).cuda(), fxpasses.offload(
        model, weight_bytes(model) - int((1 - share) * experts)
    )


def ids_of(length):
    return torch.randint(3, WORDS, (1, length), device="cuda")


def generated(model, ids, tokens=3, **options):
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, max_new_tokens=tokens, **settings, **options).logits


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_cached(model):
    report = fxpasses.placement(model)
    assert 0 < report.missed_bytes < report.chosen_bytes and not report.reads_in_place


@each_implementation
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_generates_the_resident_bits(family, implementation):
    (resident, model), ids = pair(mixture(family, implementation)), ids_of(5)
    assert_same(generated(model, ids), generated(resident, ids))
    assert_cached(model)


COMPILED = [
    pytest.param(family, implementation, marks=[pytest.mark.slow] * (family != "qwen"))
    for at, family in enumerate(FAMILIES)
    for implementation in (IMPLEMENTATIONS if family == "qwen" else IMPLEMENTATIONS[at % 3 :][:1])
]


@torch.no_grad()
@pytest.mark.parametrize(("family", "implementation"), COMPILED)
def test_a_compiled_family_gives_the_resident_values(family, implementation):
    torch.compiler.reset()
    (resident, model), ids = (
        pair(mixture(family, implementation, torch.float32, num_hidden_layers=1)),
        ids_of(1),
    )
    model.compile(backend="fxpasses")
    for each in (ids, ids, ids_of(1)):
        torch.testing.assert_close(model(each).logits, resident(each).logits)
    assert_cached(model)


@torch.no_grad()
@each_implementation
def test_a_budget_under_one_layers_experts_holds_for_a_long_prompt(implementation):
    resident, model = pair(mixture(implementation=implementation), 0.05)
    for ids in (ids_of(64), ids_of(1)):
        assert_same(model(ids).logits, resident(ids).logits)
    report = fxpasses.placement(model)
    assert report.resident_bytes + report.cache_bytes + report.window_bytes <= report.max_weight_bytes


def test_what_every_token_reads_stays_first():
    report = fxpasses.placement(pair(mixture("deepseek"), 0.3)[1])
    away = {weight.name.split(".")[-2] for weight in report.weights if weight.place != "gpu"}
    assert away == {"experts"} and "cached" in repr(report)


@pytest.mark.parametrize("implementation", [None, "grouped_mm"])
def test_generate_captures_the_decode_step_as_one_graph_with_the_cache(implementation, monkeypatch):
    if implementation and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("here torch's own grouped matmul holds the host")
    torch.compiler.reset()
    (resident, model), ids = pair(mixture(implementation=implementation, num_hidden_layers=1)), ids_of(3)
    expected = generated(resident, ids, 7, cache_implementation="static")
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(graph), replay(graph))[1]
    )
    assert_same(generated(model, ids, 7, cache_implementation="static"), expected)
    assert len(replayed) >= 4 and len(set(replayed)) == 1
    assert_cached(model)

    # The graph must not outlive the memory of the caches.
    for each in (resident, fxpasses.offload(model, fxpasses.placement(model).max_weight_bytes - 8192)):
        each.model.layers[0].mlp.experts.down_proj.data.neg_()
    assert_same(*(generated(each, ids, 4, cache_implementation="static") for each in (model, resident)))


@pytest.mark.skipif(not current_mode(), reason="only the card counts the link's bytes")
@torch.no_grad()
def test_the_cache_still_works_after_saving(tmp_path):
    (_, model), ids = pair(mixture(), 0.8), ids_of(1)
    model.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    for each in (model, copy.deepcopy(model)):
        for _ in range(3):
            before = link_bytes()[0]
            each(ids)
        assert link_bytes()[0] - before < 1024


@pytest.mark.parametrize(
    ("kind", "implementation", "is_compiled"),
    [
        ("Int8WeightOnlyConfig", "eager", False),
        ("Float8WeightOnlyConfig", "grouped_mm", False),
        ("Float8WeightOnlyConfig", "grouped_mm", True),
        ("Float8DynamicActivationFloat8WeightConfig", "grouped_mm", False),
    ],
)
@torch.no_grad()
def test_quantized_experts(kind, implementation, is_compiled):
    quantization, model = pytest.importorskip("torchao.quantization"), mixture(implementation=implementation)
    options = {"granularity": quantization.PerRow()} if "Dynamic" in kind else {}
    torch.compiler.reset()
    names = {
        name: getattr(quantization, kind)(**options)
        for name, weight in model.named_parameters()
        if weight.dim() == 3
    }
    quantization.quantize_(model, quantization.FqnToConfig(names), filter_fn=None)
    resident, ids = copy.deepcopy(model).cuda(), ids_of(1)
    dense = sum(weight.nbytes for weight in model.parameters() if weight.dim() < 3)
    fxpasses.offload(model, dense + 45_000)
    for each in (resident, model) if is_compiled else ():
        # Or the rounding would depend on what Inductor fuses.
        each.compile(backend="fxpasses", options={"emulate_precision_casts": True})
    for _ in range(3):
        assert_same(model(ids).logits, resident(ids).logits)
    # In eager code torchao dequantizes every expert before any op sees the offsets.
    if is_compiled or kind != "Float8WeightOnlyConfig":
        assert_cached(model)


@pytest.mark.parametrize(
    ("implementation", "targets", "backend"),
    [
        *((each, {}, None) for each in IMPLEMENTATIONS),
        ("grouped_mm", {}, "fxpasses"),
        ("grouped_mm", {"target_parameters": ["experts.down_proj"]}, None),
    ],
)
def test_lora_gets_the_resident_gradients(implementation, targets, backend):
    torch.compiler.reset()
    # Compiled in float32, transformers uses a grouped matmul of its own.
    dtype = torch.float32 if backend else torch.bfloat16
    peft, model = pytest.importorskip("peft"), mixture("qwen", implementation, dtype, num_hidden_layers=1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **targets)
    models = pair(peft.get_peft_model(model, config).train(), 0.7)
    for ids in (ids_of(4), ids_of(4 if backend else 64)):
        for each in models:
            (torch.compile(each, backend=backend) if backend else each)(ids, labels=ids).loss.backward()
        assert_same(
            *([weight.grad for weight in each.parameters() if weight.requires_grad] for each in models)
        )


@each_implementation
def test_training_the_experts_gives_the_resident_bits(implementation):
    models, ids = pair(mixture(implementation=implementation, num_hidden_layers=1)), ids_of(4)
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            model(ids, labels=ids).loss.backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same(*([weight.cpu() for weight in model.parameters()] for model in models))


@torch.no_grad()
def test_large_misses_go_by_the_copy_engine_except_in_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(cache, "_SECONDS_FOR_A_WAIT", 0)
    (resident, model), ids = pair(mixture(implementation="batched_mm")), ids_of(1).clamp_(max=WORDS - 2)
    assert_same(generated(model, ids), generated(resident, ids))
    with mock.patch.object(cache.launches, "fill", side_effect=AssertionError):
        assert_same(generated(model, ids + 1), generated(resident, ids + 1))
    experts = [each.model.layers[0].mlp.experts.down_proj for each in (resident, model)]
    chosen = torch.arange(3, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = experts[1][chosen]
    chosen.add_(4), graph.replay()
    assert_same(rows, experts[0][chosen])
