"""Takes other people's models through `emit`, runs the code on the virtual GPU, and prints a table."""

import argparse
import itertools
import sys
import warnings
from typing import Any

import torch

import fxpasses

from .host_weights import FromTheHost
from .model_zoo import MODELS

MODES = list(itertools.product(("inference", "training"), ("static", "dynamic")))
# At these sizes the cost model would decline, and leave the streams untested.
OPTIONS = {"fxpasses.always_overlap": True, "fxpasses.always_coalesce": True}


def check(name: str, host_weights: bool, is_training: bool, is_dynamic: bool) -> tuple[int, int]:
    """Raises unless it emits, rolls no pass back and matches eager. Gives eager's copies and ours."""
    torch.manual_seed(0)
    module, call, inputs = MODELS[name]()
    with (
        fxpasses.virtual_gpu() as gpu,
        fxpasses.config.patch(strict=True),
        torch.set_grad_enabled(is_training),
    ):
        model = FromTheHost(module, call, host_weights=host_weights).train(is_training)
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]

        def results(run: Any, args: Any) -> tuple[list[Any], int]:
            earlier, result = len(gpu.copies), run(*args)
            loss = result.sin().sum()
            gradients = torch.autograd.grad(loss, weights, allow_unused=True) if is_training else ()
            copies = len(gpu.copies) - earlier
            return [None if tensor is None else tensor.cpu() for tensor in (result, *gradients)], copies

        # Dynamo ties equal sizes together, so the example's batch size is that of no other dimension.
        program = fxpasses.emit(model, *(args := inputs(5)), dynamic=is_dynamic, options=OPTIONS)
        args = inputs(6) if is_dynamic else args
        (expected, eager_copies), (actual, copies) = results(model, args), results(program, args)
        scale = max(float(tensor.detach().abs().max()) for tensor in expected if tensor is not None)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * scale)
    if gpu.hazards:
        raise AssertionError(str(gpu.hazards[0]))
    return eager_copies, copies


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", type=str.lower, help=f"default: all of {', '.join(MODELS)}")
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - MODELS.keys():
        parser.error(f"unknown model {min(unknown)!r}; the valid ones are {', '.join(MODELS)}")
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    print("| Model | On the host |", *(f"{mode.title()}, {sizes} |" for mode, sizes in MODES))
    print("|---" * (2 + len(MODES)) + "|")
    failures = 0
    for name, place in itertools.product(names, ("inputs", "weights")):
        cells = []
        for mode, sizes in MODES:
            try:
                cells.append(
                    "{} → {}".format(*check(name, place == "weights", mode == "training", sizes == "dynamic"))
                )
            except Exception as error:
                print(
                    f"{name}, host {place}, {mode}, {sizes}: {type(error).__name__}: {error}", file=sys.stderr
                )
                cells.append("**fails**")
                failures += 1
        print(f"| {name} | {place} |", *(f"{cell} |" for cell in cells), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
