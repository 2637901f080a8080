"""Training transformers' Llama in bounded memory: its weights offloaded, or its activations."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch

import fxpasses

from .harness import Step, Workload
from .offload import GPU, LENGTH, budget_for, compiled, llama

LAYERS = 4


def _step(model: Any, ids: torch.Tensor, around: Callable[[], Any] = contextlib.nullcontext) -> Step:
    def run() -> torch.Tensor:
        model.zero_grad()
        with around():
            loss = model(ids, use_cache=False).last_hidden_state[..., 0].float().square().mean()
        loss.backward()
        return loss

    return run


def with_lora(model: Any) -> Any:
    import peft

    torch.manual_seed(0)
    return peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]), model)


def lora(shrink: int = 1) -> Workload:
    has_room = torch.cuda.get_device_properties(GPU).total_memory > 40 * 2**30
    sequences = 2 if shrink > 1 else 24 if has_room else 8
    ids = torch.randint(32000 // shrink, (sequences, LENGTH // shrink), device=GPU)
    resident, offloaded = (with_lora(llama(shrink)) for _ in range(2))
    models = {
        "resident": compiled(resident.to(GPU), "blocks", "inductor"),
        "fxpasses": compiled(fxpasses.offload(offloaded, budget_for(offloaded)), "blocks", "fxpasses"),
    }
    variants = {name: _step(model.model, ids) for name, model in models.items()}
    description = f"LoRA on {ids.numel():,} tokens, a quarter of the weights' bytes as the budget"
    return Workload(description, variants, [ids], reference="resident", baseline="resident")


def activations(shrink: int = 1, is_long: bool = False) -> Workload:
    """With `is_long` the tokens are one sequence, so that attention gives the link more time."""
    shape = (2, LENGTH // shrink) if shrink > 1 else (1, 8 * LENGTH) if is_long else (8, LENGTH)
    ids, is_a_curve = torch.randint(32000 // shrink, shape, device=GPU), shrink == 1 and not is_long
    model = llama(shrink, LAYERS).model.to(GPU).requires_grad_()
    checkpointed = _sharing_weights(model).train()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": False})

    def step(backend: str, around: Callable[[], Any] = contextlib.nullcontext, **options: Any) -> Step:
        def forward(ids: torch.Tensor, use_cache: bool) -> Any:
            return model(ids, use_cache=use_cache)

        # Dynamo limits the compiles of one code object.
        forward.__code__ = forward.__code__.replace()
        run = torch.compile(forward, backend=backend, dynamic=False, options=options or None)
        run.zero_grad = model.zero_grad  # type: ignore[attr-defined]
        return _step(run, ids, around)

    def ours(share: int, around: Callable[[], Any] = contextlib.nullcontext) -> Step:
        return step("fxpasses", around, **{"fxpasses.max_activation_bytes": saved * share // 100})

    saved = _saved_bytes(model, lambda around: step("inductor", around))
    kept = _bytes_held_after_forward(functools.partial(ours, 50))
    variants = {
        "stock": step("inductor"),
        **{f"fxpasses at {share}%": ours(share) for share in ((75, 50, 25, 0) if is_a_curve else (50,))},
        # Not compiled: it makes each tensor contiguous, which a compiled backward refuses.
        "save_on_cpu": _step(model, ids, lambda: torch.autograd.graph.save_on_cpu(pin_memory=True)),
    }
    if is_a_curve:
        variants["checkpointing"] = _step(torch.compile(checkpointed, dynamic=False), ids)
        for every, name in ((1, "all"), (2, "half")):
            # It frees each offloaded tensor's storage, which Inductor would go on to use for another.
            offloading = functools.partial(_torchs_offloading, every)
            variants[f"torch, {name}"] = step("inductor", offloading, allow_buffer_reuse=False)
        if find_spec("torchtune"):
            from torchtune.training import OffloadActivations

            # As its recipes do. Its hooks see a graph's tensors only once the graph has run.
            by_layer = _sharing_weights(model)
            for layer in by_layer.layers:
                layer.compile(dynamic=False)
            offloading_hooks = OffloadActivations()
            variants["torchtune"] = _step(by_layer, ids, lambda: offloading_hooks)
    description = (
        f"{len(model.layers)} layers, {ids.numel():,} tokens; stock saves {saved / 2**20:,.0f} MiB, "
        f"and at 50% forward leaves {kept / 2**20:,.0f} MiB allocated"
    )
    return Workload(description, variants, [ids], calls_per_sample=2, reference="stock")


def _sharing_weights(model: Any) -> Any:
    """So that all the variants hold them only once."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _torchs_offloading(every: int) -> Any:
    """With its streams and its prefetching. It offloads what is marked: here each `every`th large tensor."""

    def mark(module: torch.fx.GraphModule, inputs: Any) -> torch.fx.GraphModule:
        values = ((node, node.meta.get("val")) for node in module.graph.nodes if node.op == "call_function")
        for node in [node for node, value in values if torch.is_tensor(value) and value.nbytes >= 2**20][
            ::every
        ]:
            node.meta["should_offload"] = True
        return module

    return torch._functorch.config.patch(  # noqa: TID251
        joint_custom_pass=mark,
        enable_autograd_cache=False,
        enable_activation_offloading=True,
        activation_offload_separate_stream=True,
        activation_offload_sink_wait=True,
        activation_reload_prefetch=True,
    )


def _saved_bytes(model: Any, step_within: Callable[[Callable[[], Any]], Step]) -> int:
    storages: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    step_within(lambda: torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor))()
    weights = {weight.data_ptr() for weight in model.parameters()}
    return sum(nbytes for address, nbytes in storages.items() if address not in weights)


def _bytes_held_after_forward(step_within: Callable[[Callable[[], Any]], Step]) -> int:
    held: list[int] = []

    @contextlib.contextmanager
    def counting() -> Iterator[None]:
        before = torch.cuda.memory_allocated()
        yield
        held.append(torch.cuda.memory_allocated() - before)

    step_within(counting)()
    return held[0]
