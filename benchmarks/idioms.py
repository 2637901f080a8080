"""fxpasses against stock on common ways to move data around a model, with pinned and with pageable inputs.

    fxpasses simulate --time -m benchmarks.idioms [name ...]

Each takes a width `n`, and a maker of host tensors.
"""

import functools
import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .harness import Example, Workload, measure, whole_call

WIDTHS = (64, 512, 2048)
Host = Callable[..., Tensor]
IDIOMS: dict[str, Callable[[int, Host], Example]] = {}


def idiom(make: Callable[[int, Host], Example]) -> Callable[[int, Host], Example]:
    IDIOMS[make.__name__] = make
    return make


def _gpu(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.ones(shape, dtype=dtype, device="cuda")


@idiom
def predict(n: int, host: Host) -> Example:
    a, b = _gpu(n, n), _gpu(n, n)
    return Example(lambda x: ((x.cuda() @ a).relu() @ b).argmax(-1).cpu(), (host(n, n),))


@idiom
def batch_of_tokens(n: int, host: Host) -> Example:
    table, head = _gpu(1000, n), _gpu(n, 1000)

    def loss(batch: dict[str, Tensor]) -> Tensor:
        ids, mask, labels = (tensor.to("cuda", non_blocking=True) for tensor in batch.values())
        return F.cross_entropy((table[ids] * mask[..., None]).flatten(0, 1) @ head, labels.flatten())

    return Example(loss, ({name: host(8, n // 8, dtype=torch.long) for name in ("ids", "mask", "labels")},))


@idiom
def images(n: int, host: Host) -> Example:
    kernel = _gpu(32, 3, 3, 3)

    def stem(pixels: Tensor) -> Tensor:
        return F.conv2d(pixels.cuda(non_blocking=True).permute(0, 3, 1, 2).bfloat16() / 255, kernel).relu()

    return Example(stem, (host(8, n // 4, n // 4, 3, dtype=torch.uint8),))


@idiom
def into_a_static_buffer(n: int, host: Host) -> Example:
    static, weight = _gpu(n, n), _gpu(n, n)
    return Example(lambda x: static.copy_(x, non_blocking=True) @ weight, (host(n, n),))


@idiom
def into_a_host_buffer(n: int, host: Host) -> Example:
    x, weight = _gpu(n, n), _gpu(n, n)

    def step(out: Tensor) -> Tensor:
        hidden = x @ weight
        out.copy_(hidden, non_blocking=True)
        return hidden @ weight

    return Example(step, (host(n, n),))


@idiom
def average_on_the_host(n: int, host: Host) -> Example:
    weights = [_gpu(n // 2, n // 2, dtype=torch.float32) for _ in range(6)]

    def update(averages: list[Tensor]) -> None:
        for average, weight in zip(averages, weights, strict=True):
            average.lerp_(weight.cpu(), 0.01)

    return Example(update, ([host(n // 2, n // 2, dtype=torch.float32) for _ in weights],))


@idiom
def cache_on_the_host(n: int, host: Host) -> Example:
    token, weight = _gpu(1, n), _gpu(n, n)

    def decode(caches: list[Tensor]) -> Tensor:
        x = token
        for cache in caches:
            cache[-1:] = key = x @ weight
            x = key @ cache.to("cuda", non_blocking=True)
        return x

    return Example(decode, ([host(n, n) for _ in range(4)],))


@idiom
def table_on_the_host(n: int, host: Host) -> Example:
    weight = _gpu(n, n)

    def look_up(table: Tensor, ids: Tensor) -> Tensor:
        return table[ids].to("cuda", non_blocking=True) @ weight

    return Example(look_up, (host(4096, n), host(n // 4, dtype=torch.long)))


@idiom
def columns_of_a_batch(n: int, host: Host) -> Example:
    weight = _gpu(n, n)
    return Example(
        lambda rows: F.mse_loss(rows[:, :n].cuda() @ weight, rows[:, n:].cuda()), (host(n, 2 * n),)
    )


@idiom
def sum_of_uploads(n: int, host: Host) -> Example:
    return Example(
        lambda parts: sum(part.cuda() for part in parts), ([host(n // 2, n // 2) for _ in range(12)],)
    )


@idiom
def hidden_states(n: int, host: Host) -> Example:
    weight = _gpu(n, n)

    def layers(x: Tensor) -> list[Tensor]:
        return [(x := (x @ weight).relu()).cpu() for _ in range(6)]

    return Example(layers, (_gpu(n, n),))


@idiom
def elementwise_chunks(n: int, host: Host) -> Example:
    def scale(chunks: list[Tensor]) -> list[Tensor]:
        return [(chunk.cuda(non_blocking=True) * 2).to("cpu", non_blocking=True) for chunk in chunks]

    return Example(scale, ([host(n, n) for _ in range(4)],))


@idiom
def casts_on_the_way(n: int, host: Host) -> Example:
    weight = _gpu(n, n)

    def step(x: Tensor) -> Tensor:
        return (x.to("cuda", torch.bfloat16) @ weight).to("cpu", torch.float32)

    return Example(step, (host(n, n, dtype=torch.float32),))


@idiom
def top_k_results(n: int, host: Host) -> Example:
    keys = _gpu(n, 4 * n)

    def search(queries: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = (queries.cuda() @ keys).topk(4)
        return scores.cpu(), ids.cpu()

    return Example(search, (host(16, n),))


@idiom
def two_towers(n: int, host: Host) -> Example:
    a, b = _gpu(n, n), _gpu(n, n)

    def scores(left: Tensor, right: Tensor) -> Tensor:
        return (left.cuda(non_blocking=True) @ a) @ (right.cuda(non_blocking=True) @ b).t()

    return Example(scores, (host(n, n), host(n, n)))


@idiom
def policy_step(n: int, host: Host) -> Example:
    weight = _gpu(n, n)

    def act(observation: Tensor, reward: Tensor, done: Tensor) -> list[Tensor]:
        hidden = (observation.cuda() @ weight) * ~done.cuda()[:, None] + reward.cuda()[:, None]
        return [result.cpu() for result in (hidden.argmax(-1), hidden.logsumexp(-1), hidden[:, 0])]

    return Example(act, (host(64, n), host(64), host(64, dtype=torch.bool)))


@idiom
def loss_as_a_number(n: int, host: Host) -> Example:
    weight = _gpu(n, n)
    return Example(lambda x, y: F.mse_loss(x.cuda() @ weight, y.cuda()).item(), (host(n, n), host(n, n)))


@idiom
def trained_on_a_host_batch(n: int, host: Host) -> Example:
    a, b = (_gpu(n, n).requires_grad_() for _ in range(2))
    return Example(lambda x, y: F.mse_loss((x.cuda() @ a).relu() @ b, y.cuda()), (host(n, n), host(n, n)))


@idiom
def trained_host_parameter(n: int, host: Host) -> Example:
    x = _gpu(n, n)
    return Example(
        lambda a, b: (x @ a.cuda() @ b.cuda()).sum(), tuple(host(n, n).requires_grad_() for _ in "ab")
    )


@idiom
def weights_cast_on_the_host(n: int, host: Host) -> Example:
    def layers(x: Tensor, weights: list[Tensor]) -> Tensor:
        for weight in weights:
            x = x @ weight.bfloat16().to("cuda", non_blocking=True)
        return x

    return Example(layers, (_gpu(8 * n, n), [host(n, n, dtype=torch.float32) for _ in range(4)]))


@idiom
def weights_on_the_host(n: int, host: Host) -> Example:
    def layers(x: Tensor, weights: list[Tensor]) -> Tensor:
        for weight in weights:
            x = F.gelu(x @ weight.cuda())
        return x

    return Example(layers, (_gpu(2 * n, n), [host(n, n) for _ in range(3)]))


@idiom
def mask_made_on_the_host(n: int, host: Host) -> Example:
    x = _gpu(n, n)
    return Example(
        lambda lengths: (x @ x) * (torch.arange(n) < lengths[:, None]).cuda(), (host(n, dtype=torch.long),)
    )


def times_stock(name: str, width: int, is_pinned: bool) -> float:
    host = functools.partial(torch.ones, dtype=torch.bfloat16, pin_memory=is_pinned)
    variants = IDIOMS[name](width, host).variants()
    calls = {variant: whole_call(variants[variant]) for variant in ("stock", "fxpasses")}
    figures = measure(Workload(name, calls, [], calls_per_sample=4), rounds=15, least_seconds=0.5)
    return figures["fxpasses"]["times_stock"]


def main(names: list[str]) -> None:
    print(f"times stock, pinned and then pageable, at widths of {', '.join(map(str, WIDTHS))}")
    speeds = []
    for name in names:
        torch.compiler.reset()
        row = [times_stock(name, width, is_pinned) for width in WIDTHS for is_pinned in (True, False)]
        print(f"  {name:26}", *(f"{speed:5.2f}" for speed in row), flush=True)
        speeds += row
    print(f"  {'geometric mean':26} {statistics.geometric_mean(speeds):5.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(IDIOMS))
