// Copies and fills.
#include <cstring>
#include <memory>

#include "card.h"

namespace card {
namespace {

// The CUDA programming guide lists uploads of up to this size as not holding the host.
constexpr size_t SMALL_COPY_BYTES = 64 << 10;
constexpr size_t MOST_ZEROED_BYTES = 4 << 20;

Work on_a_copy_engine(Engine engine, size_t size, double rate, std::function<void()> run, Traffic traffic) {
  Work work = {engine, figures().copy_latency + size / rate, std::move(run)};
  work.traffic = traffic;
  return work;
}

void submit_copy(Stream& stream, Work work, const void* target, const void* source, size_t size) {
  work.source = {source, source ? size : 0, false};
  work.target = {target, size, true};
  work.line = rehearsal().is_on ? NO_LINE : program_line();
  submit(stream, std::move(work));
}

// The source may change as soon as the call returns, but the call orders nothing.
cudaError_t upload_pageable(void* target, const void* source, size_t size, Stream& stream, Traffic traffic) {
  const Figures& card = figures();
  if (!card.is_timing) {
    auto staged = std::make_shared<std::string>(static_cast<const char*>(source), size);
    auto run = [=] { memcpy(target, staged->data(), size); };
    submit_copy(stream, on_a_copy_engine(UPLOAD, size, card.link_bytes_per_second, run, traffic), target, nullptr, size);
    return cudaSuccess;
  }
  if (size <= SMALL_COPY_BYTES) {
    spend(size / card.pageable_bytes_per_second);
    submit(stream, on_a_copy_engine(UPLOAD, size, card.link_bytes_per_second, nullptr, traffic));
    return cudaSuccess;
  }
  submit(stream, on_a_copy_engine(UPLOAD, size, card.pageable_bytes_per_second, nullptr, traffic));
  return wait_on_host(tail_of(stream));
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t handle) {
  const Figures& card = figures();
  spend(card.copy_call_time);
  if (!size) return cudaSuccess;
  Stream& stream = stream_of(handle);
  const Block *to = block_at(target), *from = block_at(source);
  bool is_to_device = to && to->is_on_device, is_from_device = from && from->is_on_device;
  // torch takes mapped host memory for the device's own.
  bool is_read_back = !is_to_device && kind != cudaMemcpyDeviceToDevice;
  Traffic traffic = {is_to_device && !is_from_device ? double(size) : 0, is_from_device && !is_to_device ? double(size) : 0};
  if (rehearsal().is_on && is_read_back) {
    rehearsal().is_cut_short = true;
    return fail(cudaErrorNotPermitted, "a rehearsal has no values to read");
  }
  if (stream.capture && !(to && from)) return refuse_in_capture(stream, "a copy of pageable memory");
  if (!rehearsal().is_on) usage().copies++;
  // With no values, a size or a flag that the program reads back is at least always the same.
  if (card.is_timing && is_read_back && size <= SMALL_COPY_BYTES) memset(target, 0, size);

  auto run = [=] { memmove(target, source, size); };
  if (!to) {
    submit_copy(stream, on_a_copy_engine(DOWNLOAD, size, card.pageable_bytes_per_second, run, traffic), target, source, size);
    // CUDA may hold the host here, but promises no order.
    if (is_checking()) return cudaSuccess;
    // The host is held anyway. Indices that it reads back are then in range.
    if (card.is_timing && size <= MOST_ZEROED_BYTES) memset(target, 0, size);
    return wait_on_host(tail_of(stream));
  }
  if (!from) return upload_pageable(target, source, size, stream, traffic);
  if (card.is_timing && !is_to_device && !is_from_device && !stream.capture) {
    // CUDA's manual, "API synchronization behavior": a copy from host to host is fully synchronous.
    submit(stream, on_a_copy_engine(NONE, size, card.pageable_bytes_per_second, nullptr, traffic));
    return wait_on_host(tail_of(stream));
  }
  bool is_within_a_device = is_to_device && is_from_device && to->device == from->device;
  Work work = is_within_a_device ? Work{COMPUTE, card.kernel_latency + 2 * size / card.memory_bytes_per_second, run}
                                 : on_a_copy_engine(is_from_device ? DOWNLOAD : UPLOAD, size, card.link_bytes_per_second, run, traffic);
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
  Work work = {COMPUTE, figures().kernel_latency + size / figures().memory_bytes_per_second, [=] { memset(target, value, size); }};
  work.traffic.down = is_host_memory(target) ? size : 0;
  submit_copy(stream_of(stream), std::move(work), target, nullptr, size);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* target, int value, size_t size) { return cudaMemsetAsync(target, value, size, nullptr); }

}  // extern "C"
}  // namespace card
