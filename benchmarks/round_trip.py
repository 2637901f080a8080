"""8 chunks, each uploaded, computed and downloaded."""

import torch

from .harness import Workload, compiled_variants, median_seconds
from .modelled import Example

CHUNKS, ROWS, WIDTH = 8, 8192, 4096
# Matmuls for each chunk, where the cost model has compute and each copy about equal.
MODELLED_DEPTH = 3


def compute(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    for weight in weights:
        x = x @ weight
    return x


def model(chunks: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
    uploads = (chunk.to("cuda", non_blocking=True) for chunk in chunks)
    return [compute(upload, weights).to("cpu", non_blocking=True) for upload in uploads]


def example(rows: int = ROWS, width: int = WIDTH) -> Example:
    chunks = [torch.randn(rows, width, dtype=torch.bfloat16).pin_memory() for _ in range(CHUNKS)]
    weight = (torch.randn(width, width) / width**0.5).bfloat16().cuda()
    return Example(model, (chunks, [weight.clone() for _ in range(MODELLED_DEPTH)]))


class ThreeStreams:
    def __init__(self) -> None:
        self.up, self.down = torch.cuda.Stream(), torch.cuda.Stream()

    def __call__(self, chunks: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
        main, results = torch.cuda.current_stream(), []
        self.up.wait_stream(main)
        for chunk in chunks:
            with torch.cuda.stream(self.up):
                x = chunk.to("cuda", non_blocking=True)
            main.wait_stream(self.up)
            x.record_stream(main)
            y = compute(x, weights)
            self.down.wait_stream(main)
            y.record_stream(self.down)
            with torch.cuda.stream(self.down):
                results.append(y.to("cpu", non_blocking=True))
        main.wait_stream(self.down)
        return results


def workload(rows: int = ROWS, width: int = WIDTH) -> Workload:
    chunks, (weight, *_) = example(rows, width).args
    resident, landing = chunks[0].cuda(), torch.empty_like(chunks[0]).pin_memory()
    balance = median_seconds(lambda: resident.copy_(chunks[0], non_blocking=True)) / median_seconds(
        lambda: resident @ weight
    )
    weights, by_hand = [weight.clone() for _ in range(min(max(round(balance), 1), 8))], ThreeStreams()
    return Workload(
        f"{CHUNKS} chunks of {rows}x{width} bf16, {len(weights)} matmuls each",
        compiled_variants(model, chunks, weights) | {"by hand": lambda: by_hand(chunks, weights)},
        {
            "upload": lambda: [resident.copy_(chunk, non_blocking=True) for chunk in chunks],
            "compute": lambda: [compute(resident, weights).shape for _ in chunks],
            "download": lambda: [landing.copy_(resident, non_blocking=True) for _ in chunks],
        },
    )
