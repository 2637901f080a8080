"""Training loops as people write them, on an offloaded model: the resident model's bits."""

import copy
from unittest import mock

import pytest
import torch
from offloaded_models import (
    WORDS,
    is_in_host_memory,
    layers,
    resident_and_offloaded,
    transformer,
    weight_bytes,
)
from torch import nn

import fxpasses
from fxpasses.runtime.cache.lanes import LANE_COUNT
from fxpasses.runtime.device import copy_stream, own_stream
from fxpasses.runtime.streams import rebuilt

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxpasses.WeightBudgetWarning")]
WIDTH = 64


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Softsign()) for _ in range(10)))


def batch(step):
    return torch.linspace(-step - 1, 2, 2 * WIDTH, device="cuda").view(2, WIDTH)


def on_the_cpu(model):
    return [each.detach().cpu() for each in model.parameters()]


def assert_as_resident(program, make=stack, share=0.6, **options):
    """The program trains a model. What it returns is compared, and so are the weights."""
    outcomes = []
    for is_offloaded in (False, True):
        model = make()
        budget = int(weight_bytes(model) * share)
        model = fxpasses.offload(model, budget, **options) if is_offloaded else model.cuda()
        torch.manual_seed(1)
        outcomes.append((program(model), on_the_cpu(model)))
    assert any(map(is_in_host_memory, model.parameters())) or share >= 1
    # Or its limit on pinned memory would hold for later tests, until the collector finds it.
    fxpasses.restore(model)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def hold_back_our_streams(cycles=20_000_000):
    caller = torch.cuda.current_stream()
    lanes = (copy_stream(caller, f"lane {index}") for index in range(LANE_COUNT))
    for stream in (own_stream(caller.device, "evictions"), *lanes):
        with torch.cuda.stream(rebuilt(torch.cuda.Stream, stream)):
            torch.cuda._sleep(cycles)


def gradient_of(model):
    return model[1][0].weight.grad


BETWEEN_CLIPPING_AND_THE_STEP = {
    "nothing": lambda model: None,
    "a read": lambda model: gradient_of(model).clone(),
    "a download": lambda model: gradient_of(model).cpu(),
    "a write": lambda model: gradient_of(model)[3].add_(1).sum(),
    "a second clipping": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.001, foreach=False),
    "a clipping by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-5),
    "another backward": lambda model: model(batch(5)).sum().backward(),
    "a copy": lambda model: copy.deepcopy(gradient_of(model)).cpu(),
    "an alias": lambda model: torch.from_dlpack(gradient_of(model)).sum(),
    "a move": lambda model: model.cpu().cuda() and None,
}


@pytest.mark.parametrize("name", BETWEEN_CLIPPING_AND_THE_STEP)
def test_clipped_gradients_are_what_any_use_finds(name):
    def program(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for step in range(3):
            optimizer.zero_grad(), hold_back_our_streams()
            model(batch(step)).square().sum().backward()
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01))
            seen.append(BETWEEN_CLIPPING_AND_THE_STEP[name](model))
            optimizer.step()
        return seen, [each.grad.cpu() for each in model.parameters()]

    assert_as_resident(program)


def test_a_norm_sees_a_write_since_backward():
    def program(model):
        norms = []
        for step in range(3):
            model.zero_grad(), model(batch(step)).sum().backward()
            gradient_of(model).data[step].fill_(5)
            norms.append(nn.utils.get_total_norm([each.grad for each in model.parameters()]))
        return norms

    assert_as_resident(program)


AFTER_THE_STEP = {
    "a call": lambda model, optimizer: model(batch(9)).detach(),
    "the state": lambda model, optimizer: copy.deepcopy(optimizer.state_dict()["state"]),
    "the weights": lambda model, optimizer: on_the_cpu(model),
    "a new rate": lambda model, optimizer: optimizer.param_groups[0]["lr"].mul_(0.5).clone(),
    "zeroing": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "aliases": lambda model, optimizer: [torch.from_dlpack(p.detach()).sum() for p in model.parameters()],
    "a cast": lambda model, optimizer: on_the_cpu(copy.deepcopy(model).double()),
}


@pytest.mark.parametrize("name", AFTER_THE_STEP)
@pytest.mark.parametrize("share", [0.6, 2])
def test_whatever_follows_a_step_waits_for_it(name, share):
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01, device="cuda"), fused=True)
        seen = []
        for step in range(3):
            optimizer.zero_grad(), model(batch(step)).square().sum().backward()
            hold_back_our_streams(), optimizer.step()
            seen.append(AFTER_THE_STEP[name](model, optimizer))
        return seen

    assert_as_resident(program, share=share)


def test_the_callers_stream_has_waited_for_the_whole_update():
    model = fxpasses.offload(stack(), 100_000)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(2):
        optimizer.zero_grad(), model(batch(step)).sum().backward()
        hold_back_our_streams(2_000_000_000), optimizer.step()
    torch.cuda.current_stream().synchronize()
    lane = copy_stream(torch.cuda.current_stream(), "lane 0")
    assert lane.query()


@pytest.mark.parametrize("backend", [None, "fxpasses", "inductor"])
@pytest.mark.parametrize("max_pinned_bytes", [None, 0])
def test_micro_batches_accumulate(backend, max_pinned_bytes):
    def program(model):
        run = torch.compile(model, backend=backend) if backend else model
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(6):
            hold_back_our_streams(), run(batch(step)).square().sum().backward()
            if step % 3 == 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1), optimizer.step(), optimizer.zero_grad()

    assert_as_resident(program, max_pinned_bytes=max_pinned_bytes)


def test_the_host_waits_for_no_part_of_a_step():
    model = fxpasses.offload(stack(), 100_000)
    optimizer, x = torch.optim.AdamW(model.parameters()), batch(0)
    for mode in ("default", "default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            for _ in range(2):
                model(x).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1), optimizer.step(), optimizer.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(state["step"] == 3 for state in optimizer.state.values())


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_an_optimizer_stepped_from_a_hook(keeps_gradients):
    def program(model):
        optimizers = {each: torch.optim.Adam([each], foreach=False) for each in model.parameters()}

        def step(parameter):
            optimizers[parameter].step(), optimizers[parameter].zero_grad(set_to_none=not keeps_gradients)

        for each in model.parameters():
            each.register_post_accumulate_grad_hook(step)
        for index in range(4):
            hold_back_our_streams(), model(batch(index)).square().sum().backward()

    assert_as_resident(program)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_branch_on_a_side_stream_trains(is_compiled):
    def program(model):
        side, optimizer = torch.cuda.Stream(), torch.optim.Adam(model.parameters(), 0.01)
        halves = [
            torch.compile(half, backend="fxpasses") if is_compiled else half
            for half in (model[:5], model[5:])
        ]
        for step in range(3):
            x = batch(step)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(20_000_000)
                branch = halves[0](x)
            main = halves[1](x)
            torch.cuda.current_stream().wait_stream(side)
            branch.register_hook(lambda gradient: torch.cuda._sleep(20_000_000))
            optimizer.zero_grad(), (main * branch).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1), optimizer.step()

    assert_as_resident(program)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
def test_a_gradient_scaler_unscales_and_skips(is_fused, clips):
    def program(model):
        optimizer, scaler = (
            torch.optim.AdamW(model.parameters(), fused=is_fused),
            torch.GradScaler(init_scale=64),
        )
        for step in range(4):
            with torch.autocast("cuda", torch.float16):
                loss = model(batch(step)).float().sum() * (1e30 if step == 1 else 1)
            optimizer.zero_grad(), scaler.scale(loss).backward(), hold_back_our_streams()
            if clips:
                scaler.unscale_(optimizer), nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer), scaler.update()
        return scaler.get_scale(), gradient_of(model).cpu()

    assert_as_resident(program)


def test_hooks_schedulers_and_groups_of_an_optimizer_are_its_own():
    def program(model):
        calls, weights = [], list(model.parameters())
        optimizer = torch.optim.NAdam([{"params": weights[:7], "lr": 0.1}, {"params": weights[7:]}])
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 5)
        for step in range(3):
            optimizer.register_step_pre_hook(lambda *_: gradient_of(model).mul_(2) is None or None)
            optimizer.register_step_post_hook(lambda given, *_: calls.append(given is optimizer))
            optimizer.zero_grad(), model(batch(step)).sum().backward(), optimizer.step(), schedule.step()
        return calls, copy.deepcopy(optimizer).state_dict()["state"]

    assert_as_resident(program)


def test_a_subclass_that_looks_at_all_its_weights_at_once_is_not_split():
    class Normalized(torch.optim.SGD):
        def _init_group(self, group, params, grads, buffers):
            result = super()._init_group(group, params, grads, buffers)
            torch._foreach_div_(grads, sum(each.abs().sum() for each in grads))
            return result

    def program(model):
        model(batch(0)).sum().backward(), Normalized(model.parameters(), 1.0).step()

    assert_as_resident(program)


def test_weights_that_share_memory_or_have_odd_layouts():
    def make():
        model = stack()
        model[2][0].weight.data = model[2][0].weight.data.T
        model[4][0].weight = model[3][0].weight
        return model

    def program(model):
        model.alias = nn.Parameter(model[1][0].weight.detach()[8:24])
        groups = [{"params": [model.alias, model[1][0].weight]}, {"params": model[2:].parameters()}]
        optimizer = torch.optim.Adam(groups, 0.1, foreach=False)
        for step in range(2):
            optimizer.zero_grad(), (model(batch(step)).sum() + model.alias.sum()).backward(), optimizer.step()

    assert_as_resident(program, make)


def test_a_captured_step_follows_an_eager_one():
    def program(model):
        optimizer, graph = torch.optim.Adam(model.parameters(), capturable=True), torch.cuda.CUDAGraph()
        for step in range(2):
            optimizer.zero_grad(), model(batch(step)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            if not step:
                optimizer.step()
        with torch.cuda.graph(graph):
            optimizer.step()
        graph.replay(), graph.replay()

    assert_as_resident(program)


def test_a_compiled_step_gives_the_same_values():
    def program(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        step = torch.compile(optimizer.step, backend="aot_eager")
        for index in range(3):
            optimizer.zero_grad(), model(batch(index)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            (step if index else optimizer.step)()

    assert_as_resident(program)


WRITES = {
    "whole": lambda tensor, value: tensor.copy_(value),
    "a row": lambda tensor, value: tensor[3].copy_(value[0]),
    "zeros": lambda tensor, value: tensor.zero_(),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_write_follows_the_clipping_and_the_update(name, backend):
    def program(model):
        optimizer, value = torch.optim.Adam(model.parameters(), 0.1), torch.ones(WIDTH, WIDTH, device="cuda")
        write = torch.no_grad()(
            torch.compile(lambda tensor: WRITES[name](tensor, value) is None, backend=backend)
        )
        for step in range(3):
            optimizer.zero_grad(), model(batch(step)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1), write(gradient_of(model))
            hold_back_our_streams(), optimizer.step(), write(model[7][0].weight), write(model[8][0].weight)
        return gradient_of(model).cpu()

    torch.compiler.reset()
    assert_as_resident(program)


def test_a_step_under_inference_mode():
    def program(model):
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(2):
            model(batch(step)).sum().backward(), torch.inference_mode()(optimizer.step)()

    assert_as_resident(program)


def llama():
    torch.manual_seed(0)
    return transformer("llama", num_hidden_layers=2, hidden_size=64, intermediate_size=128).train()


def texts():
    ids = torch.randint(3, WORDS, (8, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


def test_trainer_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")

    def program(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_steps=3,
            save_steps=2,
            learning_rate=0.01,
            bf16=True,
            gradient_checkpointing=True,
            report_to=[],
        )
        for checkpoint in (None, str(tmp_path / "checkpoint-2")):
            trainer = transformers.Trainer(model, arguments, train_dataset=texts())
            loss = trainer.train(checkpoint).training_loss
        if any(map(is_in_host_memory, model.parameters())):
            assert is_in_host_memory(trainer.optimizer.state[model.lm_head.weight]["exp_avg"])
        return loss

    assert_as_resident(program, llama)


def test_accelerate_resumes(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def program(model):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
        loader = torch.utils.data.DataLoader(texts(), 2)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
        for _ in range(2):
            for each in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**each).loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step(), optimizer.zero_grad()
            accelerator.save_state(tmp_path), accelerator.load_state(tmp_path)
        accelerate.state.AcceleratorState._reset_state(True)

    assert_as_resident(program, llama)


def test_lightning_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, texts):
            return self.model(**texts).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def program(model):
        for steps, checkpoint in ((2, None), (4, tmp_path / "last.ckpt")):
            trainer = lightning.Trainer(
                max_steps=steps,
                precision="bf16-mixed",
                gradient_clip_val=1.0,
                accumulate_grad_batches=2,
                devices=1,
                barebones=True,
            )
            trainer.fit(Task(model), torch.utils.data.DataLoader(texts(), 2), ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / "last.ckpt")
        model.cuda()

    assert_as_resident(program, llama)


def test_a_limit_on_activations_goes_with_it():
    def program(model):
        run = torch.compile(model, backend="fxpasses", options={"fxpasses.max_activation_bytes": 1024})
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(2):
            optimizer.zero_grad(), run(batch(step)).square().sum().backward(), optimizer.step()

    assert_as_resident(program)


@pytest.mark.slow
@pytest.mark.download
def test_a_pretrained_model_has_the_resident_losses_for_twenty_steps():
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The link carries each weight to the GPU while the kernels before it run. " * 20
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :160]

    def make():
        # The first of its 30 layers, since the card computes on the CPU.
        return transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, num_hidden_layers=4
        )

    def program(model):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), 1e-4), []
        for tokens in ids.cuda().view(20, 1, 8):
            losses.append((loss := model(tokens, labels=tokens).loss).item()), loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0), optimizer.step(), optimizer.zero_grad()
        assert losses[-1] < losses[0] / 2
        return losses

    assert_as_resident(program, make, share=0.9)


def test_a_parameter_of_another_class_gives_its_whole_group_torchs_loop():
    class Scaled(torch.nn.Parameter):
        pass

    plain = layers(6, 64).bfloat16().requires_grad_()
    plain[0][0].weight = Scaled(plain[0][0].weight.detach())
    pair, x = resident_and_offloaded(plain), torch.randn(4, 64, device="cuda").bfloat16()
    for model in pair:
        optimizer = torch.optim.SGD(model.requires_grad_().parameters(), 0.01, momentum=0.9)
        with mock.patch.object(torch, "_foreach_add_", side_effect=AssertionError):
            model(x).square().mean().backward(), optimizer.step()
    torch.testing.assert_close(pair[1].state_dict(), pair[0].state_dict(), rtol=0, atol=0)
