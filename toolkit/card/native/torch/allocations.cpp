// Passes the work of torch's caching allocator on to the trace of `fxpasses check`.
#include <c10/cuda/CUDACachingAllocator.h>

extern "C" {

void card_trace_allocation(void* address, size_t size, void* stream);
void card_trace_free(void* address);

void card_trace_allocations() {
  // Another allocator's memory is still checked for races, one cudaMalloc at a time.
  if (c10::cuda::CUDACachingAllocator::name() != "native") return;
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
    // So is a CUDA graph's pool, whose blocks each replay uses long after they were freed.
    if (entry.mempool_ != c10::MempoolId_t{0, 0}) return;
    void* address = reinterpret_cast<void*>(entry.addr_);
    if (entry.action_ == entry.ALLOC) card_trace_allocation(address, entry.size_, entry.stream_);
    // This comes only once the host has seen each recorded stream get past the block.
    if (entry.action_ == entry.FREE_COMPLETED) card_trace_free(address);
  });
}

}  // extern "C"
