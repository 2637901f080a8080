// The calls that CUDA forbids while a graph is being captured, on any stream and perhaps in any thread.
//
// A thread's own capture forbids them to it, and a capture in the global mode forbids them to all threads.
// A thread in the thread-local mode minds only its own captures, and one in the relaxed mode none.
#include <thread>
#include <utility>

#include "card.h"

namespace card {
namespace {

struct Capture { std::thread::id thread; cudaStreamCaptureMode mode; };
using Captures = std::map<Stream*, Capture>;

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool forbids(const Capture& capture) {
  if (capture.thread == std::this_thread::get_id()) return capture.mode != cudaStreamCaptureModeRelaxed;
  return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

}  // namespace

void begin_forbidding(Stream& stream, cudaStreamCaptureMode mode) {
  immortal<Captures>()[&stream] = {std::this_thread::get_id(), mode};
}

void end_forbidding(Stream& stream) { immortal<Captures>().erase(&stream); }

cudaError_t refuse_if_forbidden(const char* call) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  Locked locked;
  for (auto& [stream, capture] : immortal<Captures>()) {
    if (stream->capture && forbids(capture)) return refuse_in_capture(*stream, call);
  }
  return cudaSuccess;
}

extern "C" cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(thread_mode, *mode);
  return cudaSuccess;
}

}  // namespace card
