"""Each quantized format gives its library's values, and travels and stays at its stored size."""

import copy
import io
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from against_stock import allocated, tokens
from checkpoint_formats import FORMATS, stored_bytes
from offloaded_models import uploaded_by
from transformers import AutoModelForCausalLM

import fxpasses

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_runtime")]
# Of the file, which those that are quantized as they load have in a wider dtype.
SHARES = {"nf4_as_it_loads": 1 / 6, "int8_as_it_loads": 0.27, "torchao_as_it_loads": 0.52}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a format's loader and its bytes."""
    known = {}

    def write(name):
        if name not in known:
            torch.manual_seed(0)
            options = FORMATS[name](folder := tmp_path_factory.mktemp(name))

            def load(**more):
                return AutoModelForCausalLM.from_pretrained(folder, **copy.deepcopy(options) | more)

            load.folder = folder
            known[name] = load, int(stored_bytes(folder) * SHARES.get(name, 1))
        return known[name]

    return write


def offloaded_on_load(load, stored, **options):
    with fxpasses.offload_on_load(stored * 2 // 3, **options):
        return load(device_map="auto")


@pytest.mark.parametrize("max_pinned_bytes", [None, 0], ids=["pinned", "disk"])
@pytest.mark.parametrize("name", FORMATS)
@torch.no_grad()
def test_a_format_gives_its_librarys_values_within_its_stored_size(name, max_pinned_bytes, written):
    load, stored = written(name)
    wanted = load(device_map="cuda")(tokens()).logits
    before, model = allocated(), offloaded_on_load(load, stored, max_pinned_bytes=max_pinned_bytes)
    for _ in range(2):
        assert torch.equal(model(tokens()).logits, wanted)
    report = fxpasses.placement(model)
    assert sum(each.nbytes for each in report.weights) <= 1.1 * stored
    assert not [each for each in report.weights if "cannot move" in each.reason]
    assert allocated() - before <= 0.75 * stored
    assert 0 < uploaded_by(lambda: model(tokens())) <= stored


@pytest.mark.parametrize("name", ["nf4_as_it_loads", "fp4_with_nested_scales", "compressed_tensors_w4a16"])
@pytest.mark.parametrize("device_map", ["cpu", "cuda"])
@torch.no_grad()
def test_offload_takes_a_quantized_model_that_is_loaded_already(name, device_map, written):
    load, stored = written(name)
    model = fxpasses.offload(load(device_map=device_map), stored * 2 // 3)
    assert torch.equal(model(tokens()).logits, load(device_map=device_map).cuda()(tokens()).logits)
    assert 0 < uploaded_by(lambda: model(tokens())) <= stored


@pytest.mark.parametrize("name", ["int8", "torchao_as_it_loads", "gptq"])
@pytest.mark.parametrize("has_run", [False, True])
@torch.no_grad()
def test_offload_takes_quantized_weights_that_accelerate_has_offloaded(name, has_run, written):
    load, stored = written(name)
    wanted = load(device_map="cuda")(tokens()).logits
    model = pytest.importorskip("accelerate").cpu_offload(load(device_map="cpu"), torch.device("cuda", 0))
    assert not has_run or torch.equal(model(tokens()).logits, wanted)
    before = allocated()
    assert torch.equal(fxpasses.offload(model, stored * 2 // 3)(tokens()).logits, wanted)
    assert 0 < uploaded_by(lambda: model(tokens())) <= stored and allocated() - before <= 0.75 * stored


@pytest.mark.parametrize("name", ["nf4_as_it_loads", "int8", "gguf"])
def test_lora_trains_on_it(name, written):
    peft, (load, stored) = pytest.importorskip("peft"), written(name)

    def trained(model):
        torch.manual_seed(0)
        model = peft.prepare_model_for_kbit_training(model)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])
        ).train()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)
        for _ in range(2):
            model(tokens(), labels=tokens()).loss.backward(), optimizer.step(), optimizer.zero_grad()
        return model, peft.get_peft_model_state_dict(model)

    model, weights = trained(offloaded_on_load(load, stored))
    torch.testing.assert_close(weights, trained(load(device_map="cuda"))[1], rtol=0, atol=0)
    assert sum(each.nbytes for each in fxpasses.placement(model).weights) <= 1.5 * stored


@pytest.mark.parametrize("name", ["mxfp4_experts", "gguf_experts", "compressed_tensors_experts"])
@torch.no_grad()
def test_quantized_experts_use_the_cache(name, written):
    load, stored = written(name)
    options = dict(max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True)
    wanted, model = load(device_map="cuda").generate(tokens()[:1], **options), offloaded_on_load(load, stored)
    assert torch.equal(torch.cat(model.generate(tokens()[:1], **options).logits), torch.cat(wanted.logits))
    report = fxpasses.placement(model)
    assert report.cache_bytes and 0 < report.missed_bytes < report.chosen_bytes


@pytest.mark.parametrize("name", ["fp4_with_nested_scales", "int8", "compressed_tensors_w4a16", "gguf"])
@torch.no_grad()
def test_it_is_copied_saved_and_restored_as_any_model(name, written):
    load, stored = written(name)
    wanted, model = load(device_map="cuda")(tokens()).logits, offloaded_on_load(load, stored)
    model(tokens())
    if "compressed" not in name:  # whose own modules have no pickle
        torch.save(model, file := io.BytesIO())
        assert torch.equal(
            torch.load(io.BytesIO(file.getvalue()), weights_only=False)(tokens()).logits, wanted
        )
    assert torch.equal(copy.deepcopy(model)(tokens()).logits, wanted)
    assert torch.equal(model(tokens()).logits, wanted)
    kinds = [type(each).__name__ for each in load(device_map="cuda").model.layers[0].mlp.parameters()]
    assert {type(each).__name__ for each in fxpasses.restore(model).model.layers[0].mlp.parameters()} == {
        *kinds
    }


@pytest.mark.parametrize("name", ["compressed_tensors_w4a16", "gguf", "mxfp4_experts"])
@torch.no_grad()
def test_a_model_that_fits_expanded_is_its_librarys_own(name, written):
    load, _ = written(name)
    with fxpasses.offload_on_load():
        model = load(device_map="cuda")
    assert torch.equal(model(tokens()).logits, load(device_map="cuda")(tokens()).logits)
    assert set(map(type, model.parameters())) == {torch.nn.Parameter}


@torch.no_grad()
def test_a_packed_weight_refuses_a_write_only_while_a_cuda_graph_reads_it(written):
    layer = offloaded_on_load(*written("fp8_in_blocks")).model.layers[0].mlp
    wanted = layer(x := torch.ones(1, 256, device="cuda", dtype=torch.bfloat16))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(x)
    with pytest.raises(RuntimeError, match="reads this weight packed"):
        layer.down_proj.weight.mul_(2)
    graph.replay()
    assert torch.equal(result, wanted)
    del graph
    layer.down_proj.weight.mul_(2)
    assert torch.equal(layer(x), 2 * wanted)


PAGE = Path(__file__).parents[2] / "docs" / "checkpoints.md"
EXAMPLES = dict(
    row[::-1] for row in re.findall(r"\| `(device_map=.*?)` \|.*`(\w+)` \|$", PAGE.read_text(), re.M)
)


@pytest.mark.parametrize("name", FORMATS)
@torch.no_grad()
def test_the_manuals_example_of_each_format(name, written):
    load, stored = written(name)
    with fxpasses.offload_on_load(stored * 2 // 3):
        options = eval(
            f"dict({EXAMPLES[name]})", {"transformers": transformers, "torchao": sys.modules.get("torchao")}
        )
        model = AutoModelForCausalLM.from_pretrained(load.folder, **options)
    assert torch.equal(model(tokens()).logits, load(device_map="cuda")(tokens()).logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nf4_as_it_loads", "compressed_tensors_w4a16", "gguf", "mxfp4_experts"])
@torch.no_grad()
def test_its_blocks_compile(name, written):
    load, stored = written(name)
    model = offloaded_on_load(load, stored)
    wanted, sent = model(tokens()).logits, uploaded_by(lambda: model(tokens()))
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.mlp.compile(backend="fxpasses", fullgraph="compressed" not in name)
    torch.testing.assert_close(model(tokens()).logits, wanted, rtol=0.05, atol=0.1)
    assert uploaded_by(lambda: model(tokens())) <= max(1.2 * sent, stored)
