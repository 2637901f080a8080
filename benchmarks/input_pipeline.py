"""An epoch of image batches into a small network, with each prefetcher that is installed."""

import importlib.util
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import fxpasses

from .harness import Step, Workload

BATCHES, IMAGES, SIDE = 24, 256, 224


@dataclass
class Batch:
    """With the two methods that TorchRec asks of a batch."""

    images: Tensor
    labels: Tensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return Batch(*(part.to(device, non_blocking=non_blocking) for part in (self.images, self.labels)))

    def record_stream(self, stream: torch.Stream) -> None:
        fxpasses.record_stream(self, stream)


class Classifier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = [nn.Conv2d(3, width, 16, 16), *(nn.Conv2d(width, width, 1) for _ in range(4))]
        self.layers = nn.Sequential(*layers).cuda().half().requires_grad_(False)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # timm's loader has scaled the images already, on its own stream.
        images = batch.images if batch.images.is_floating_point() else batch.images.half().sub_(0).div_(255)
        loss = nn.functional.cross_entropy(self.layers(images).mean((2, 3)).float(), batch.labels)
        return loss, loss


def workload(shrink: int = 1, is_pinned: bool = True) -> Workload:
    count, side, width = (IMAGES, SIDE, 1024) if shrink == 1 else (2, 16, 8)
    tensors = [torch.randint(256, (count, 3, side, side), dtype=torch.uint8), torch.randint(width, (count,))]
    images, labels = [tensor.pin_memory() for tensor in tensors] if is_pinned else tensors
    loader, gpu = [Batch(images, labels)] * (BATCHES if shrink == 1 else 3), torch.device("cuda", 0)
    model = Classifier(width).eval()

    def epoch(batches: Iterable[Batch]) -> Tensor:
        return torch.stack([model(batch)[0] for batch in batches])

    def plain() -> Tensor:
        return epoch(batch.to(gpu, non_blocking=True) for batch in loader)

    variants: dict[str, Step] = {
        "eager": plain,
        "stock": plain,
        "fxpasses": lambda: epoch(fxpasses.prefetch(loader)),
    }
    if importlib.util.find_spec("timm"):
        from timm.data.loader import PrefetchLoader

        scaled = PrefetchLoader([(images, labels)] * len(loader), (0,) * 3, (1,) * 3, img_dtype=torch.half)
        variants["timm"] = lambda: epoch(Batch(*pair) for pair in scaled)
    if importlib.util.find_spec("torchrec"):
        variants["torchrec"] = lambda: torch.stack(list(_by_torchrec(model, loader, gpu)))
    resident = loader[0].to(gpu)
    return Workload(
        f"{len(loader)} {'pinned' if is_pinned else 'pageable'} batches of {count} images, not compiled",
        variants,
        [images],
        {"compute": lambda: epoch([resident] * len(loader))},
    )


def _by_torchrec(model: nn.Module, loader: list[Batch], gpu: torch.device) -> Iterator[Tensor]:
    from torchrec.distributed.train_pipeline import TrainPipelineBase
    from torchrec.streamable import Pipelineable

    Pipelineable.register(Batch)
    unused: Any = None
    pipeline, batches = TrainPipelineBase(model, unused, gpu), iter(loader)
    return (pipeline.progress(batches) for _ in loader)
