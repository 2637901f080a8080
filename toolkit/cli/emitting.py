"""`fxpasses demo` and `fxpasses emit`."""

import copy
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fxpasses.analysis import DeviceProfile
from fxpasses.analysis.cost.devices import card_with
from fxpasses.analysis.graph.source_lines import is_torch_file
from fxpasses.analysis.torch_internals import tree_leaves, tree_map_only
from fxpasses.emit.program import Program, emit
from fxpasses.emulator.cards import card_for
from fxpasses.pipeline import Pipeline, configured
from fxpasses.tracing.torch_target import require_cuda_compiler
from fxpasses.views.schedule import draw_schedules, schedule_of
from fxpasses.virtual import virtual_gpu

from .errors import CommandError, describe, writing

_REMARKS_SHOWN = 12


def load_factory(name: str) -> Callable[[], Any]:
    """The import waits for the call, since the module's own code may use CUDA too."""
    module, colon, function = (part.strip() for part in name.rpartition(":"))
    if not (colon and module and function):
        raise CommandError(f"expected module:factory, such as my_model:build, not {name!r}")

    def factory() -> Any:
        is_file = module.endswith(".py")
        sys.path.insert(0, str(Path(module).resolve().parent) if is_file else os.getcwd())
        try:
            found = pkgutil.resolve_name(f"{Path(module).stem if is_file else module}:{function}")
        except (Exception, SystemExit) as error:
            raise CommandError(f"cannot load {name}: {describe(error)}") from error
        if not callable(found):
            raise CommandError(f"{name} is a {type(found).__name__}, not a function")
        try:
            return found()
        except (Exception, SystemExit) as error:
            frames = [
                frame
                for frame in traceback.extract_tb(error.__traceback__)
                if not is_torch_file(frame.filename)
            ]
            place = f"{frames[-1].filename}:{frames[-1].lineno}"
            raise CommandError(f"the factory {name} raised {describe(error)} ({place})") from error

    return factory


def emit_and_report(
    factory: Callable[[], Any],
    folder: Path,
    arch: str,
    dynamic: bool | None,
    backward: bool,
    check: bool,
    options: dict[str, Any],
) -> int:
    try:
        card = card_for(arch)
        require_cuda_compiler()
        folder.mkdir(parents=True, exist_ok=True)
    except (ValueError, RuntimeError, OSError) as error:
        raise CommandError(str(error)) from error
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    with virtual_gpu() as gpu:
        _step(1, "building the model on a virtual GPU")
        model, args, kwargs = unpacked(factory())
        with torch.set_grad_enabled(backward):
            settings: dict[str, Any] = {"arch": arch, "dynamic": dynamic, "kwargs": kwargs}
            _step(2, f"compiling with stock Inductor, for an {card.name}")
            stock = emit(
                model, *args, pipeline=Pipeline([]), options=configured(None, options)[1], **settings
            )
            _step(3, "compiling with fxpasses")
            program = emit(model, *args, options=options, **settings)
            given = options.get("fxpasses.profile")
            _show(
                stock, program, DeviceProfile.load(given) if given else DeviceProfile.of_card(card_with(card))
            )
            _step(4, "compiling the kernels to PTX and cubins")
            with writing(folder):
                print(f"      wrote {len(program.save(folder))} files to {folder}")
            _step(5, "running the emitted code against eager" + ("" if check else ": skipped"))
            is_right = not check or _matches_eager(program, model, args, kwargs)
    if check:
        print(*gpu.hazards, f"      {len(gpu.hazards) or 'no'} stream hazards", sep="\n")
    return 0 if is_right and not gpu.hazards else 1


def _step(number: int, text: str) -> None:
    print(f"[{number}/5] {text}", flush=True)


def unpacked(made: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    if not (isinstance(made, (tuple, list)) and len(made) == 2 and callable(made[0])):
        raise CommandError(f"the factory must return (model, example inputs), not this {type(made).__name__}")
    model, inputs = made
    if isinstance(inputs, dict):
        return model, (), inputs
    return model, tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {}


def _show(stock: Program, program: Program, profile: DeviceProfile) -> None:
    print()
    print(
        draw_schedules(
            {
                "before (stock)": schedule_of(stock._timeline(profile)),
                "after (fxpasses)": schedule_of(program._timeline(profile)),
            }
        )
    )
    for number, graph in enumerate(program.graphs if len(program.graphs) > 1 else [], 1):
        print(f"graph {number}: {len(graph.kernels)} kernel(s)", graph.graph_break or "")
    breaks = [graph.graph_break for graph in program.graphs if len(program.graphs) > 1]
    remarks = list(dict.fromkeys(str(remark) for remark in program.remarks if remark not in breaks))
    hidden = [f"... and {len(remarks) - _REMARKS_SHOWN} more"] if len(remarks) > _REMARKS_SHOWN else []
    print("", *remarks[:_REMARKS_SHOWN], *hidden, "", sep="\n")


def _duplicate(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset, for which the program was compiled."""
    return copy.deepcopy(tensor.detach()).requires_grad_(tensor.requires_grad)


def _matches_eager(program: Program, model: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    def results(function: Callable[..., Any]) -> list[torch.Tensor]:
        # Either run may write to its inputs.
        own_args, own_kwargs = tree_map_only(torch.Tensor, _duplicate, (args, kwargs))
        leaves = tree_leaves(function(*own_args, **own_kwargs))
        torch.cuda.synchronize()
        return [leaf.detach().cpu() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    actual, expected = results(program), results(model)
    tolerance = 1e-3 if all(tensor.element_size() > 2 for tensor in expected) else 5e-2
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        print(f"      the results differ (as they will if the model is random or keeps state):\n{error}")
        return False
    print(f"      {len(actual)} result(s) match eager within {tolerance}")
    return True
