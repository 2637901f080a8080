"""The Triton kernel of `unknown_reads`."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["address"])
def copy_changes(
    before: tl.tensor, after: tl.tensor, address: tl.int64, count: tl.tensor, WORDS: tl.constexpr
) -> None:
    """Writes to the address only the words that differ, so that usually nothing crosses the link."""
    at = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    old, new = tl.load(before + at, at < count), tl.load(after + at, at < count)
    target = address.to(tl.int64).to(tl.pointer_type(new.dtype))
    tl.store(target + at, new, (at < count) & (old != new))
