"""What people do to a model. Each action takes one side of the comparison, and the dice."""

import copy
import gc
import importlib.util
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import late_streams
import native
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.dlpack import to_dlpack

import fxpasses
from fxpasses.offloading import low_bit_copies
from fxpasses.offloading.membership import offloader_of
from fxpasses.offloading.tensor.recipes import Recipe
from fxpasses.offloading.tensor.torch_packed import PackedWeight, packed
from fxpasses.offloading.tensor.torch_tensor import OffloadedTensor
from fxpasses.offloading.training import torch_saved_tensors
from fxpasses.runtime import unknown_reads
from fxpasses.runtime.block import block_of
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.cache.device_cache import cache_of
from fxpasses.runtime.device import device_of
from fxpasses.runtime.driver import Memory
from fxpasses.runtime.planning.drafts import Bits

WIDTH, WORDS, BLOCKS = 64, 80, 4
ACTIONS = []
# Not empty while calls of one model run beside each other, in which a hook's write would be a race.
IS_CONCURRENT = []


def action(function):
    ACTIONS.append(function)
    return function


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = (nn.Parameter(torch.randn(WIDTH, 2).to(base.weight) / 8) for _ in range(2))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up.t()


class Scaled(nn.Parameter):
    """A class of a library's own, with a companion."""


@torch.library.custom_op("offload_actions::secretly_shrinking", mutates_args=())
def secretly_shrinking(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """An op that we do not know, and whose schema hides its write."""
    weight.data[:2].mul_(0.5)
    return x @ weight.t()


def from_integers(integers, scale):
    return integers.to(scale.dtype) * scale


class Model(nn.Module):
    def __init__(self, has_experts):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.head.weight = self.words.weight
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=not index) for index in range(BLOCKS))
        self.norm, self.mixing = nn.BatchNorm1d(WIDTH), nn.Buffer(torch.randn(WIDTH, WIDTH) / 8)
        self.experts = (
            nn.Parameter(torch.randn(4, WIDTH, 32) / 8, requires_grad=False) if has_experts else None
        )
        self.scale = 1.0

    def get_extra_state(self):
        return torch.tensor(self.scale, device="cpu")

    def set_extra_state(self, state):
        self.scale = float(state)

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x).tanh()
        if self.experts is not None:
            x = x + self.experts[ids[:2] % 4].sum(2).mean(0)
        return self.head(self.norm(x @ self.mixing)) * self.scale


class Side:
    """One of the two models, with what the program keeps beside it."""

    def __init__(self, place, style, *, is_ours):
        torch.manual_seed(0)
        self.model, self.style, self.dtype = Model(style.has_experts).to(style.dtype), style, style.dtype
        self.others = [Model(False).to(style.dtype).eval() for _ in range(style.has_another_part)]
        self.is_ours, self.has_been_packed = is_ours, False
        self.optimizer = self.new_optimizer() if style.is_trained and style.has_an_optimizer_first else None
        self.saved = copy.deepcopy(self.model.state_dict())
        # Tensors, arrays at raw addresses, and replays of graphs. Each of the last two holds its storages.
        self.kept, self.arrays, self.replays = [], [], []
        self.hooks, self.seen_by_hooks, self.stream = [], [], torch.cuda.Stream()
        self.place = lambda share, **options: place([self.model, *self.others], share, **options)
        self.place(style.share)

    def new_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 0.01)

    def call(self):
        return self.model(torch.randint(WORDS, (6,)).cuda())

    def backward(self, loss):
        if loss.requires_grad:
            loss.backward()
        torch.cuda.current_stream().wait_stream(self.stream)

    def matrix(self, draw):
        return draw.choice([weight for weight in self.model.parameters() if weight.dim() > 1])

    def matrix_or_gradient(self, draw):
        weight = with_an_address(self.matrix(draw))
        return weight.detach() if draw.random() < 0.6 or weight.grad is None else weight.grad

    def layer(self, draw):
        block = draw.choice(self.model.blocks)
        return getattr(block, "base", block)

    def remove_hooks(self):
        while self.hooks:
            self.hooks.pop()[0].remove()

    def renew(self):
        """For a change after which the old optimizer or checkpoint would not suit the model."""
        self.model.zero_grad()
        self.optimizer = self.optimizer and torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.saved = through_a_file(self.model.state_dict())


def with_an_address(weight):
    """An extension that is handed a packed weight gets an error, which says to do this first."""
    isinstance(weight, PackedWeight) and weight.data_ptr()
    return weight


def storage_of(tensor):
    """Keeps the memory of a plain tensor alive, and tells fxpasses nothing."""
    return torch._C.TensorBase.untyped_storage(tensor)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@action
def infer(side, draw):
    with (
        draw.choice([torch.no_grad, torch.inference_mode])(),
        torch.autocast("cuda", enabled=draw.random() < 0.3 and side.dtype == torch.float32),
    ):
        return side.call()


@action
@torch.no_grad()
def run_the_other_part(side, draw):
    ids = torch.randint(WORDS, (6,)).cuda()
    return [other(ids) for other in side.others * draw.choice([1, 5])]


@action
def accumulate(side, draw):
    if not side.style.is_trained:
        return infer(side, draw)
    with torch.autocast("cuda", torch.bfloat16, enabled=draw.random() < 0.3):
        loss = side.call().square().mean()
    side.backward(loss)


@action
def step(side, draw):
    if not side.style.is_trained:
        return run_the_other_part(side, draw)
    side.optimizer = side.optimizer or side.new_optimizer()
    accumulate(side, draw)
    norm = nn.utils.clip_grad_norm_(side.model.parameters(), 1.0)
    side.optimizer.step()
    raw = [native.at_its_address(weight) for weight in side.model.parameters()]
    side.optimizer.zero_grad(set_to_none=draw.random() < 0.7)
    return norm, raw


@action
@torch.no_grad()
def write(side, draw):
    weight = side.matrix(draw)
    draw.choice(
        [
            lambda: weight.mul_(0.9),
            lambda: weight.data[1:3].zero_(),
            lambda: weight.copy_(torch.randn(weight.shape) / 8),
            lambda: torch.tanh(weight, out=weight),
            lambda: setattr(weight, "data", weight.data.flip(0)),
            lambda: nn.init.normal_(weight, std=0.1),
            lambda: side.model.mixing.t().add_(0.01),
        ]
    )()


@action
def keep_an_alias_or_a_copy(side, draw):
    weight = side.matrix(draw).detach()
    side.kept.append(
        draw.choice([lambda: weight, lambda: weight.mT, weight.clone, weight.cpu, weight.half])()
    )
    del side.kept[:-3]


@action
def write_through_what_was_kept(side, draw):
    for tensor in side.kept:
        tensor.mul_(0.95)


@action
def cast(side, draw):
    side.model.to(draw.choice([torch.float64, side.dtype]))
    side.renew()


@action
def move(side, draw):
    side.model.cpu().cuda() if draw.random() < 0.5 else side.model.to("cuda")


@action
def offload_again(side, draw):
    side.place(draw.choice([0.4, 0.6, 0.9, 1.5, 12]))


@action
def save(side, draw):
    side.saved = draw.choice([through_a_file, copy.deepcopy])(side.model.state_dict())


@action
def load(side, draw):
    if draw.random() < 0.5:
        side.model.load_state_dict(side.saved)
        if side.optimizer:
            side.optimizer.load_state_dict(through_a_file(side.optimizer.state_dict()))
    else:
        side.model.load_state_dict(
            {name: each.to("cuda", copy=True) for name, each in side.saved.items()}, assign=True
        )
        side.renew()


@action
def go_on_with_a_copy(side, draw):
    side.model.zero_grad(), side.remove_hooks()
    side.model, side.optimizer = draw.choice([through_a_file, copy.deepcopy])((side.model, side.optimizer))


@action
def add_or_merge_an_adapter(side, draw):
    block = side.model.blocks[index := draw.randrange(len(side.model.blocks))]
    if isinstance(block, Adapted):
        block.base.weight.data += (block.up @ block.down.t()).detach()
    side.model.blocks[index] = block.base if isinstance(block, Adapted) else Adapted(block)
    side.renew()


@action
def replace_a_weight(side, draw):
    layer = side.layer(draw)
    layer.weight = nn.Parameter(layer.weight.detach() * 0.9 if draw.random() < 0.5 else layer.weight.detach())
    side.renew()


@action
def quantize_a_weight(side, draw):
    layer = side.layer(draw)
    values = layer.weight.detach()
    if draw.random() < 0.5:
        layer.weight = Scaled(values * 0.9, requires_grad=False)
        layer.weight.scales = values[0].cpu().cuda()
    else:
        parts = [
            (values.cpu() * 256).to(torch.int8).cuda(),
            torch.full_like(values[:, :1].cpu(), 2**-8).cuda(),
        ]
        weight = (
            packed(Recipe(from_integers, is_by_rows=True), parts) if side.is_ours else from_integers(*parts)
        )
        layer.weight, side.has_been_packed = nn.Parameter(weight, requires_grad=False), True
        side.replays.clear()
    side.renew()


@action
@torch.no_grad()
def call_an_unknown_op(side, draw):
    weight = side.layer(draw).weight
    with mock.patch.object(unknown_reads, "_LEAST_BYTES", 0):
        return [secretly_shrinking(weight[:2].clone(), weight.detach()) for _ in range(3)]


@action
def go_on_with_a_model_that_a_library_places(side, draw):
    side.remove_hooks()
    side.model = Model(side.style.has_experts).to(side.dtype)
    if side.is_ours and importlib.util.find_spec("accelerate") and draw.random() < 0.5:
        importlib.import_module("accelerate").cpu_offload(side.model, torch.device("cuda"))
        side.place(side.style.share)
    else:
        side.place(side.style.share, is_on_load=True)
    side.renew()


@action
def let_what_backward_needs_wait_on_the_host(side, draw):
    device = device_of(torch.device("cuda", 0))
    with mock.patch.object(torch_saved_tensors, "_LEAST_SHARE", 0):
        side.is_ours and torch_saved_tensors.start(offloader_of(side.model).budget, device)
        try:
            loss = side.call().square().mean()
        finally:
            torch_saved_tensors.stop()
    with device.lock:
        giving_way.LAST_RESORTS["saved tensors"](draw.choice([1, 2**30]), device)
    side.backward(loss) if side.style.is_trained else None


@action
@torch.no_grad()
def make_low_bit_copies(side, draw):
    """As `speculate` does. They take a part of the budget until the next call, and follow a write."""
    weight = side.layer(draw).weight
    for _ in range(2):
        weight.mul_(-1)
        if type(weight) is OffloadedTensor and block_of(weight) and block_of(weight).nbytes == weight.nbytes:
            with low_bit_copies.using(offloader_of(side.model)) as copies:
                copies.prepare([low_bit_copies.Matrix(weight, False)], Bits(2, 0))
                if made := copies.of(weight):
                    eye, most = torch.eye(WIDTH, device="cuda"), float(weight.cpu().abs().max())
                    torch.testing.assert_close(
                        made.linear(eye, None).T.cpu(), weight.cpu().float(), rtol=0, atol=most / 25
                    )


@action
def freeze_or_unfreeze(side, draw):
    side.layer(draw).requires_grad_(draw.random() < 0.5)
    side.model.train(draw.random() < 0.5)


@action
def on_another_stream(side, draw):
    stream, caller = torch.cuda.Stream(), torch.cuda.current_stream()
    stream.wait_stream(caller)
    late_streams.delay(stream)
    with torch.cuda.stream(stream):
        result = draw.choice([infer, write, step])(side, draw)
    caller.wait_stream(stream)
    return result


@action
def fall_behind(side, draw):
    late_streams.delay(draw.choice([torch.cuda.current_stream(), *late_streams.copy_streams()]))
    return [each(side, draw) for each in (infer, write, infer)]


@action
def clip(side, draw):
    accumulate(side, draw)
    return nn.utils.clip_grad_norm_(side.model.parameters(), 0.01)


@action
def tune_in_a_wider_dtype(side, draw):
    layer = side.layer(draw)
    dtype, x = layer.weight.dtype, torch.randn(2, WIDTH, dtype=torch.float64).cuda()
    side.model.zero_grad(), layer.double()
    if side.style.is_trained:
        side.backward(layer(x).square().mean())
        torch.optim.AdamW(layer.parameters(), 0.01).step()
    layer.zero_grad(), layer.to(dtype)


@action
def change_the_grad_mode_before_backward(side, draw):
    layer = (side.layer(draw), side.call())[0]
    # Autograd saves no weight of a layer whose input needs no gradient.
    output = side.call() if draw.random() < 0.3 else layer(torch.randn(2, WIDTH).to(layer.weight))
    loss, result = output.square().mean(), infer(side, draw)
    trained = [weight for weight in side.model.parameters() if weight.requires_grad]
    if side.style.is_trained and loss.requires_grad and draw.random() < 0.5:
        result = torch.autograd.grad(loss, trained, materialize_grads=True)
    elif side.style.is_trained:
        side.backward(loss)
    torch.cuda.current_stream().wait_stream(side.stream)
    return result


@action
def give_the_gradients_memory(side, draw):
    for weight in side.model.parameters() if side.style.is_trained else ():
        weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device="cuda")
        side.kept.append(weight.grad) if draw.random() < 0.3 else None
    del side.kept[:-3]
    accumulate(side, draw)


@action
def add_a_hook(side, draw):
    weight, layer, kind = side.layer(draw).weight, side.layer(draw), draw.randrange(6)
    stream, seen, others = side.stream, side.seen_by_hooks, list(side.model.parameters())

    def reduce_on_the_side(weight):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000), weight.grad.div_(2)
        weight.grad.record_stream(stream)

    def read_the_others(_):
        torch.cuda.current_stream().wait_stream(stream)
        seen.append([native.at_its_address(each.grad) for each in others if each.grad is not None])

    def write_natively(module, _):
        if not (torch.is_grad_enabled() or torch.cuda.is_current_stream_capturing() or IS_CONCURRENT):
            (
                torch.cuda._sleep(10_000_000),
                native.halve(with_an_address(module.weight)),
                native.writable(module.weight).mul_(2.5),
            )

    if kind == 0 and side.style.may_take_addresses:
        side.hooks.append((layer.register_forward_pre_hook(write_natively),))
    elif weight.requires_grad and kind == 1:
        side.hooks.append((weight.register_hook(torch.neg),))
    elif weight.requires_grad and kind in (2, 3):
        side.hooks.append(
            (weight.register_post_accumulate_grad_hook([reduce_on_the_side, read_the_others][kind - 2]),)
        )
    elif weight.requires_grad:
        # As DDP and `_apply_optimizer_in_backward` do.
        node = weight.view_as(weight).grad_fn.next_functions[0][0]
        side.hooks.append((node.register_hook(lambda *_: seen.append("accumulated")), node))
    accumulate(side, draw)
    # A hook meets a new gradient in each step, and the order of the hooks may have changed by the second.
    if draw.random() < 0.5:
        side.model.zero_grad(), accumulate(side, draw)


@action
@torch.no_grad()
def capture(side, draw):
    if side.style.pin_limit is None:
        ids, graph = torch.randint(WORDS, (6,)).cuda(), torch.cuda.CUDAGraph()
        side.model(ids)
        with torch.cuda.graph(graph):
            logits = side.model(ids)
        storages = [*map(storage_of, (*side.model.parameters(), *side.model.buffers()))]
        side.replays[:] = [lambda: (graph.replay(), ids, storages, logits.clone())[-1]]
        # Such a graph refuses a later write.
        return side.replays.pop()() if side.has_been_packed else None


@action
def keep_an_array(side, draw):
    if side.style.may_take_addresses:
        tensor, route = side.matrix_or_gradient(draw), draw.randrange(4)
        array = [
            lambda: native.over(tensor.data_ptr(), tensor.nbytes, tensor),
            lambda: native.writable(tensor),
            lambda: torch.from_dlpack(tensor),
            lambda: torch.from_dlpack(to_dlpack(tensor)),
        ][route]()
        side.arrays[:] = [*side.arrays[-2:], (array, storage_of(tensor))]


@action
def write_through_the_arrays(side, draw):
    late_streams.delay(torch.cuda.current_stream())
    for array, _ in side.arrays:
        array.mul_(0.9)


@action
def read_or_write_natively(side, draw):
    infer(side, draw), infer(side, draw)
    if side.style.may_take_addresses:
        tensor = side.matrix_or_gradient(draw)
        return native.halve(tensor) if draw.random() < 0.6 else native.writable(tensor).clone()


@action
@torch.no_grad()
def call_from_threads(side, draw):
    ids, was_training = [torch.randint(WORDS, (6,)).cuda() for _ in range(2)], side.model.training

    @torch.no_grad()
    def serve(each):
        with torch.cuda.stream(torch.cuda.Stream()):
            return side.model(each).cpu()

    side.model.eval(), torch.cuda.synchronize(), IS_CONCURRENT.append(True)
    try:
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(serve, ids))
    finally:
        side.model.train(was_training), IS_CONCURRENT.clear(), torch.cuda.empty_cache()


@action
@torch.no_grad()
def call_on_two_streams_and_empty_the_cache(side, draw):
    """Unlike cudaFree, unmapping an expandable segment does not wait for the kernels that read it."""
    x, results = torch.randn(2, WIDTH).to(side.model.mixing), []
    layers = [getattr(block, "base", block) for block in side.model.blocks]
    torch.cuda.synchronize(), IS_CONCURRENT.append(True)
    torch.cuda.empty_cache(), torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        # The first round frees what is not expandable, and so waits.
        for streams in ([torch.cuda.Stream() for _ in range(2)] for _ in range(2)):
            for stream in streams:
                with torch.cuda.stream(stream):
                    # With a bias. Or the release of cuBLAS's workspace would wait for this stream.
                    results += [nn.functional.linear(x, each.weight, x[0]) for each in layers]
            torch.cuda.empty_cache(), torch.cuda.synchronize()
        return [result.cpu() for result in results]
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        IS_CONCURRENT.clear()


@action
def step_with_a_layer_on_a_second_card(side, draw):
    layer = side.layer(draw)
    if torch.cuda.device_count() < 2 or not side.style.is_trained:
        return infer(side, draw)
    side.remove_hooks(), layer.to("cuda:1"), side.renew()
    with (
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].to("cuda:1")),
        layer.register_forward_hook(lambda _, inputs, output: output.to("cuda:0")),
    ):
        results = step(side, draw), step(side, draw)
    layer.to("cuda:0"), side.renew()
    return results


@action
@torch.no_grad()
def drop_a_model_for_the_collector(side, draw):
    """It is freed at some allocation of what follows, in whichever thread makes that."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
    fxpasses.offload(model, 2 * model[0].weight.nbytes)(torch.ones(1, WIDTH, device="cuda"))
    gc.collect(0), gc.set_threshold(draw.randint(1, 400))
    (cycle := [model]).append(cycle)
    del model, cycle
    return draw.choice([infer, step, call_from_threads])(side, draw)


@action
def let_another_tensor_take_most_of_the_card(side, draw):
    """The allocator's segments are larger than the model, so the driver only tells of such a card."""
    device, taken, layer = device_of(torch.device("cuda", 0)), [], side.layer(draw)
    capacity = 3 * sum(weight.nbytes for weight in side.model.parameters())
    is_freed_at_once = draw.random() < 0.5

    def memory(_):
        return Memory(nbytes := cache_of(device).nbytes + sum(taken), 0, nbytes)

    def take(*_):
        taken[:] = [capacity * 7 // 8]
        for budget in list(device.budgets):
            giving_way.gives_more(budget, device)
        taken[:] = taken * (not is_freed_at_once)

    moments = [layer.register_forward_pre_hook, layer.register_forward_hook, register_optimizer_step_pre_hook]
    moment = draw.choice(moments + [layer.weight.register_hook] * layer.weight.requires_grad)
    with mock.patch.multiple(device.driver, memory=memory, capacity=lambda _: capacity):
        with moment(take):
            results = [each(side, draw) for each in (infer, step)]
        taken.clear()
        return results, infer(side, draw), step(side, draw)


@action
def go_on_from_a_checkpoint(side, draw):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    side.remove_hooks()
    saved, is_on_meta = Model(side.style.has_experts).to(side.dtype), draw.random() < 0.5
    saved.scale = 0.5
    with torch.device("meta") if is_on_meta else nullcontext():
        side.model = Model(side.style.has_experts).to(side.dtype)
    side.model.head = checkpoint_wrapper(side.model.head) if draw.random() < 0.5 else side.model.head
    with tempfile.TemporaryDirectory() as folder:
        state = {name: each.clone() for name, each in saved.state_dict().items()}
        safetensors.torch.save_file(state, path := f"{folder}/model.safetensors")
        side.place(side.style.share, checkpoint=path)
    side.model.head = getattr(side.model.head, "_checkpoint_wrapped_module", side.model.head)
    side.renew()


@action
def treat_it_as_any_module(side, draw):
    layer, kind = side.layer(draw), draw.randrange(5)
    if kind == 0 and side.style.is_trained:
        step(side, draw)
        side.optimizer.state[layer.weight] and side.optimizer.state[layer.weight].update(
            history=[layer.weight.detach().clone()]
        )
        step(side, draw)
        return side.optimizer.state[layer.weight].pop("history", None)
    if kind == 1:
        return (twin := copy.copy(side.model)).to("cuda") is twin
    if kind == 2:
        return through_a_file(layer.weight.detach().clone()).lerp_(layer.weight.detach(), 0.5)
    if kind == 3:
        return torch.Tensor._make_subclass(nn.Parameter, layer.weight.data, False)
    nn.utils.parametrizations.spectral_norm(layer)
    logits = side.call()
    parametrize.remove_parametrizations(layer, "weight")
    side.renew()
    return logits
