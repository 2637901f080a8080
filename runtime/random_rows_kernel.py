"""The Triton kernel of `random_rows`."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first", "run", "stride", "count"])
def draw(
    result: tl.tensor,
    seed: tl.tensor,
    first: tl.int64,
    run: tl.int64,
    stride: tl.int64,
    count: tl.int64,
    IS_NORMAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills the result with runs of the seed's numbers, which start at `first` and are `stride` apart."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    position = (first + at // run * stride + at % run).to(tl.uint32)
    values = tl.randn(tl.load(seed), position) if IS_NORMAL else tl.rand(tl.load(seed), position)
    tl.store(result + at, values, at < count)
