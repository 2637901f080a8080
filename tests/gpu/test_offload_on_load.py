"""Any loader that puts a model on the GPU within `offload_on_load` gets an offloaded one."""

import copy
import functools
import io
import json
import threading

import pytest
import safetensors.torch
import torch
from against_stock import allocated, llama, mlp, nbytes, rows, tokens
from offloaded_models import bytes_at, drawn, flux_pipeline

import fxpasses
from fxpasses.offloading.membership import offloader_of
from fxpasses.runtime.device import device_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_runtime")]
transformers = pytest.importorskip("transformers")
load = transformers.AutoModelForCausalLM.from_pretrained


def pinned_bytes():
    return device_of(torch.device("cuda", 0)).runtime.host.slabs.nbytes


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model = llama(hidden_size=256, intermediate_size=512, num_hidden_layers=8, initializer_range=0.05)
    model.generation_config.eos_token_id = [5, 6]
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder, nbytes(model)


WANS_NAMES = {"attn1.to_": "self_attn.", "attn2.to_": "cross_attn.", "attn.out.0": "attn.o"}
WANS_NAMES |= {"ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2", "norm2": "norm3", "proj_out": "head.head"}
MAPS = ["auto", "cuda", 0, "balanced", {"": 0}, {"model": 0, "lm_head": "cpu"}, None]


@pytest.mark.parametrize("device_map", MAPS, ids=str)
@torch.no_grad()
def test_from_pretrained_keeps_to_both_limits_while_it_loads(device_map, saved):
    folder, size = saved
    wanted, before = load(folder).cuda()(tokens()).logits, allocated()
    torch.cuda.reset_peak_memory_stats()
    with fxpasses.offload_on_load(size // 4, size // 4):
        model = load(folder, device_map=device_map).to("cuda")
    assert torch.cuda.max_memory_allocated() - before <= size // 4 * 1.1
    assert pinned_bytes() <= size // 4 < bytes_at(model, "disk")
    assert torch.equal(model(tokens()).logits, wanted)
    assert model.generation_config.eos_token_id == [5, 6]
    assert not any(hasattr(each, "_hf_hook") or hasattr(each, "hf_device_map") for each in model.modules())


def test_a_model_that_stays_on_the_cpu_is_left_alone(saved):
    with fxpasses.offload_on_load("1MiB"):
        model = load(saved[0])
    assert offloader_of(model) is None and model.device.type == "cpu"


def test_a_model_that_another_thread_loads_is_left_alone():
    models = []
    with fxpasses.offload_on_load(40_000):
        (thread := threading.Thread(target=lambda: models.append(mlp().cuda()))).start()
        thread.join()
    assert offloader_of(models[0]) is None


def built_on_the_gpu(model):
    with torch.device("cuda"):
        twin = mlp()
    twin.load_state_dict(model.state_dict())
    return twin


def unpickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cuda", weights_only=False)


def assigned(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    with torch.device("meta"):
        twin = mlp()
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cuda"), assign=True)
    return twin


def dispatched(model):
    return pytest.importorskip("accelerate").dispatch_model(model, {"": 0})


@pytest.mark.parametrize("place", [torch.nn.Module.cuda, built_on_the_gpu, unpickled, assigned, dispatched])
def test_plain_torch_is_a_loader_too(place):
    model = mlp()
    wanted = unpickled(model)(rows())
    with fxpasses.offload_on_load(nbytes(model) // 2):
        model = place(model)
    assert torch.equal(model(rows()), wanted) and bytes_at(model, "pinned")


def test_a_model_may_be_called_or_offloaded_in_the_block_and_another_may_follow():
    first, second, third = mlp(), mlp(), mlp()
    wanted = [unpickled(each)(rows()) for each in (first, second, third)]
    with fxpasses.offload_on_load(nbytes(first) // 2):
        results = [first.cuda()(rows()), second.cuda()(rows()), fxpasses.offload(third, 50_000)(rows())]
        own = torch.ones(64, 64, device="cuda")
    torch.testing.assert_close(results, wanted, rtol=0, atol=0)
    assert offloader_of(first) is offloader_of(second) is not offloader_of(third)
    assert type(own) is torch.Tensor


@pytest.mark.parametrize("device_map", ["cuda", "balanced", None])
def test_a_pipeline_of_diffusers(device_map, tmp_path):
    (pipeline := flux_pipeline()).save_pretrained(tmp_path)
    wanted = drawn(pipeline.to("cuda"))
    with fxpasses.offload_on_load("512KiB"):
        loaded = type(pipeline).from_pretrained(tmp_path, device_map=device_map)
        loaded = loaded if device_map else loaded.to("cuda")
    assert torch.equal(drawn(loaded), wanted) and bytes_at(loaded, "pinned")


@pytest.mark.parametrize("placing", [{"device": "cuda"}, {"device_map": "cuda"}, {}], ids=str)
@torch.no_grad()
def test_a_single_file_with_its_authors_names(placing, tmp_path):
    diffusers, stored = pytest.importorskip("diffusers"), {}
    sizes = dict(
        num_attention_heads=2, attention_head_dim=24, text_dim=16, freq_dim=16, ffn_dim=512, num_layers=4
    )
    (model := diffusers.WanTransformer3DModel(**sizes)).save_config(tmp_path)
    for name, tensor in model.state_dict().items():
        stored[functools.reduce(lambda text, pair: text.replace(*pair), WANS_NAMES.items(), name)] = tensor
    safetensors.torch.save_file(stored, path := tmp_path / "wan.safetensors")
    inputs = [each.cuda() for each in (torch.randn(1, 16, 1, 4, 4), torch.ones(1), torch.randn(1, 3, 16))]
    wanted, before = copy.deepcopy(model).cuda()(*inputs).sample, allocated()
    with fxpasses.offload_on_load(nbytes(model) // 2):
        loaded = type(model).from_single_file(path, config=str(tmp_path), **placing).to("cuda")
    assert torch.equal(loaded(*inputs).sample, wanted) and bytes_at(loaded, "pinned")
    assert allocated() - before <= 0.6 * nbytes(model)


def test_a_failed_load_frees_all_that_it_took(saved, monkeypatch):
    def fail(model, *arguments):
        raise OSError("the disk is gone")

    before = allocated()
    monkeypatch.setattr(transformers.PreTrainedModel, "_finalize_model_loading", staticmethod(fail))
    with pytest.raises(OSError, match="is gone") as kept, fxpasses.offload_on_load(saved[1] // 4):
        load(saved[0], device_map="auto")
    assert kept.value.__traceback__ and (allocated(), pinned_bytes()) == (before, 0)


@pytest.mark.parametrize(("method", "error"), [("hqq", ImportError), ("nobodys_format", ValueError)])
def test_a_missing_library_or_an_unknown_format_is_named(method, error, saved, tmp_path):
    config = json.loads((saved[0] / "config.json").read_text())
    settings = {"quant_method": method, "quant_config": {}, "skip_modules": []}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    (tmp_path / "model.safetensors").symlink_to(saved[0] / "model.safetensors")
    with pytest.raises(error, match=f"(?i){method}"), fxpasses.offload_on_load():
        load(tmp_path, device_map="auto")


@pytest.mark.slow
def test_a_trainer_that_loads_its_own_reference(saved, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = flux_pipeline().tokenizer
    tokenizer.eos_token = "c"
    data = datasets.Dataset.from_list([{"prompt": "ab", "chosen": "aa", "rejected": "bb"}] * 2)
    options = dict(max_steps=1, report_to=[], save_strategy="no", bf16=False, per_device_train_batch_size=2)

    def trainer():
        config = trl.DPOConfig(tmp_path, **options)
        return trl.DPOTrainer(str(saved[0]), args=config, train_dataset=data, processing_class=tokenizer)

    with fxpasses.offload_on_load(saved[1] // 2):
        ours = trainer()
    assert bytes_at(ours.ref_model, "pinned") and bytes_at(ours.model, "pinned")
    ours.train(), (stock := trainer()).train()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=0)
