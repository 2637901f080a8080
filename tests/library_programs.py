"""Programs that are little more than calls into other people's libraries. None has a hazard.

fxpasses check library_programs.py NAME
"""

import pkgutil
import sys
import tempfile

import torch
from mutating import without
from offloaded_models import WORDS, inputs_for, layers, transformer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# The package that each needs.
PROGRAMS = {}
# The same for copies of those with stream code, each with one wait taken out of the library.
BROKEN = {}


def needs(package):
    def add(program):
        PROGRAMS[program.__name__] = package
        return program

    return add


def break_one(name, program, function, call):
    def broken():
        with without(pkgutil.resolve_name(function), call):
            program()

    globals()[name], BROKEN[name] = broken, PROGRAMS[program.__name__]


def loader(**options):
    return DataLoader(TensorDataset(torch.randn(12, 8), torch.randn(12, 8)), 4, pin_memory=True, **options)


@needs("transformers")
def trainer_with_mixed_precision_and_resuming():
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(WORDS, (8, 5))]
    with tempfile.TemporaryDirectory() as folder:
        for steps, resumes in ((2, False), (3, True)):
            settings = TrainingArguments(folder, max_steps=steps, save_steps=2, fp16=True, report_to=[])
            trainer = Trainer(transformer("llama"), settings, train_dataset=rows)
            assert trainer.train(resume_from_checkpoint=resumes).global_step == steps
        assert trainer.model.device.type == "cuda"


@needs("transformers")
def offloaded_cache():
    model, inputs = transformer("llama").cuda(), inputs_for("llama")
    expected = model.generate(**inputs, max_new_tokens=3)
    assert model.generate(**inputs, max_new_tokens=3, cache_implementation="offloaded").equal(expected)


@needs("transformers")
def device_map_auto():
    with tempfile.TemporaryDirectory() as folder:
        (model := transformer("gpt2")).save_pretrained(folder)
        loaded = type(model).from_pretrained(folder, device_map="auto")
    assert loaded.device.type == "cuda"
    loaded.generate(**inputs_for("gpt2"), max_new_tokens=3, do_sample=True)


@needs("transformers")
def beam_search():
    transformer("t5").cuda().bfloat16().generate(**inputs_for("t5"), max_new_tokens=3, num_beams=2)


@needs("peft")
def lora_with_checkpointing():
    from peft import LoraConfig, get_peft_model

    model, inputs = get_peft_model(transformer("llama").cuda(), LoraConfig()).train(), inputs_for("llama")
    model.gradient_checkpointing_enable()
    model(**inputs, labels=inputs["input_ids"]).loss.backward()


@needs("accelerate")
def accelerate_training_loop():
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(
        mixed_precision="bf16", dataloader_config=DataLoaderConfiguration(non_blocking=True)
    )
    model = nn.Linear(8, 8)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader())
    for x, y in batches:
        accelerator.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        accelerator.load_state(accelerator.save_state(folder))
    AcceleratorState._reset_state(reset_partial_state=True)


@needs("accelerate")
def accelerate_dispatch_over_gpus_host_and_disk():
    from accelerate import dispatch_model

    model, x = layers(4), torch.randn(2, 64)
    expected = model(x)
    with tempfile.TemporaryDirectory() as folder:
        places = {"0": 0, "1": torch.cuda.device_count() - 1, "2": "cpu", "3": "disk"}
        torch.testing.assert_close(dispatch_model(model, places, offload_dir=folder)(x).cpu(), expected)


@needs("diffusers")
def group_offloading():
    from test_diffusers import assert_offloaded_model_matches

    assert_offloaded_model_matches(offload_type="leaf_level")


@needs("diffusers")
def diffusion_pipeline_with_model_offload():
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = UNet2DModel(4, block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks)
    pipeline = DDIMPipeline(unet, DDIMScheduler())
    pipeline.enable_model_cpu_offload()
    pipeline(num_inference_steps=2, generator=torch.Generator("cuda"), output_type="np")


@needs("timm")
def timm_prefetch_loader():
    from timm.data.loader import PrefetchLoader

    images = TensorDataset(torch.randint(256, (12, 3, 8, 8), dtype=torch.uint8), torch.arange(12))
    model = nn.Conv2d(3, 2, 3).cuda()
    for batch, labels in PrefetchLoader(DataLoader(images, 2, pin_memory=True), re_prob=0.5):
        (model(batch).sum() * labels.sum()).backward()


@needs("lightning")
def lightning_fit():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def training_step(self, batch):
            self.log("loss", loss := nn.functional.mse_loss(self.layer(batch[0]), batch[1]), prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=True)

    with tempfile.TemporaryDirectory() as folder:
        settings = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed", "default_root_dir": folder}
        lightning.Trainer(max_epochs=2, **settings).fit(Regression(), loader(num_workers=1))


@needs("torchrec")
def torchrec_train_pipeline():
    from test_torchrec import train

    train("cuda")


@needs("torch")
def activations_saved_on_the_host():
    model = layers(3).requires_grad_().cuda()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = model(torch.randn(2, 64, device="cuda")).sum()
    loss.backward()


@needs("torch")
def graphed_callables():
    x = torch.randn(2, 64, device="cuda")
    model = torch.cuda.make_graphed_callables(layers(2).requires_grad_().cuda(), (x,))
    for _ in range(2):
        model(x + 1).sum().backward()


@needs("torch")
def data_parallel_training():
    model = nn.DataParallel(nn.Linear(8, 8).cuda())
    for x, _ in loader():
        model(x).sum().backward()


CACHE, GROUP = "transformers.cache_utils:Cache.update", "diffusers.hooks.group_offloading:ModuleGroup"
PREFETCH = "timm.data.loader:PrefetchLoader.__iter__"
break_one("cache_used_early", offloaded_cache, CACHE, r"wait_stream\(self")
break_one("cache_fetched_early", offloaded_cache, CACHE, r"wait_stream\(torch")
break_one("group_used_early", group_offloading, f"{GROUP}._onload_from_memory", "synchronize")
break_one("group_freed_early", group_offloading, f"{GROUP}._offload_to_memory", "synchronize")
break_one("batch_used_early", timm_prefetch_loader, PREFETCH, r"wait_stream\(self")
break_one("batch_freed_early", timm_prefetch_loader, PREFETCH, r"wait_stream\(consumer")
break_one(
    "shard_used_early", data_parallel_training, "torch.nn.parallel._functions:Scatter.forward", "wait_stream"
)
break_one(
    "features_used_early",
    torchrec_train_pipeline,
    "torchrec.distributed.train_pipeline.utils:_wait_for_batch",
    "wait_stream",
)

if __name__ == "__main__":
    globals()[sys.argv[1]]()
