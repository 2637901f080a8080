// Copies and fills.
#include <cstring>
#include <memory>

#include "card.h"

namespace card {
namespace {

// The CUDA programming guide lists uploads of up to this size as not holding the host.
constexpr size_t SMALL_COPY_BYTES = 64 << 10;
constexpr size_t MOST_ZEROED_BYTES = 4 << 20;

Work over_the_link(Engine engine, size_t size, double rate, std::function<void()> run) {
  return {engine, figures().copy_latency + size / rate, std::move(run)};
}

void submit_copy(Stream& stream, Work work, const void* target, const void* source, size_t size) {
  work.source = {source, source ? size : 0, false};
  work.target = {target, size, true};
  work.line = rehearsal().is_on ? NO_LINE : program_line();
  submit(stream, std::move(work));
}

// The source may change as soon as the call returns, but the call orders nothing.
cudaError_t upload_pageable(void* target, const void* source, size_t size, Stream& stream) {
  const Figures& card = figures();
  if (!card.is_timing) {
    auto staged = std::make_shared<std::string>(static_cast<const char*>(source), size);
    submit_copy(stream, {UPLOAD, 0, [=] { memcpy(target, staged->data(), size); }}, target, nullptr, size);
    return cudaSuccess;
  }
  if (size <= SMALL_COPY_BYTES) {
    spend(size / card.pageable_bytes_per_second);
    submit(stream, over_the_link(UPLOAD, size, card.link_bytes_per_second, nullptr));
    return cudaSuccess;
  }
  submit(stream, over_the_link(UPLOAD, size, card.pageable_bytes_per_second, nullptr));
  return wait_on_host(tail_of(stream));
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t handle) {
  const Figures& card = figures();
  spend(card.copy_call_time);
  if (!size) return cudaSuccess;
  Stream& stream = stream_of(handle);
  const Block *to = block_at(target), *from = block_at(source);
  bool is_to_device = to && to->is_on_device, is_from_device = from && from->is_on_device;
  if (rehearsal().is_on && !is_to_device) {
    rehearsal().is_cut_short = true;
    return fail(cudaErrorNotPermitted, "a rehearsal has no values to read");
  }
  if (stream.capture && !(to && from)) return refuse_in_capture(stream, "a copy of pageable memory");
  if (!rehearsal().is_on) usage().copies++;
  // With no values, a size or a flag that the program reads back is at least always the same.
  if (card.is_timing && !is_to_device && size <= SMALL_COPY_BYTES) memset(target, 0, size);

  auto run = [=] { memmove(target, source, size); };
  if (!to) {
    submit_copy(stream, over_the_link(DOWNLOAD, size, card.pageable_bytes_per_second, run), target, source, size);
    // CUDA may hold the host here, but promises no order.
    if (is_checking()) return cudaSuccess;
    // The host is held anyway. Indices that it reads back are then in range.
    if (card.is_timing && size <= MOST_ZEROED_BYTES) memset(target, 0, size);
    return wait_on_host(tail_of(stream));
  }
  if (!from) return upload_pageable(target, source, size, stream);
  bool is_within_a_device = is_to_device && is_from_device && to->device == from->device;
  Work work = is_within_a_device ? Work{COMPUTE, card.kernel_latency + 2 * size / card.memory_bytes_per_second, run}
                                 : over_the_link(is_from_device ? DOWNLOAD : UPLOAD, size, card.link_bytes_per_second, run);
  submit_copy(stream, std::move(work), target, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(target, source, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  spend(figures().launch_call_time);
  double seconds = figures().kernel_latency + size / figures().memory_bytes_per_second;
  submit_copy(stream_of(stream), {COMPUTE, seconds, [=] { memset(target, value, size); }}, target, nullptr, size);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* target, int value, size_t size) { return cudaMemsetAsync(target, value, size, nullptr); }

}  // extern "C"
}  // namespace card
