// The order in which work runs, in computing mode: the least kind one that CUDA allows.
//
// A step runs only when the host needs it, and of the steps that may run, the last one issued goes first.
// A delay (torch.cuda._sleep) lets every other stream run as far as it can.
#include <atomic>
#include <set>

#include "card.h"

// Absent in a process that is not Python.
extern "C" {
__attribute__((weak)) int PyGILState_Check();
__attribute__((weak)) void* PyGILState_GetThisThreadState();
__attribute__((weak)) void* PyEval_SaveThread();
__attribute__((weak)) void PyEval_RestoreThread(void*);
}

namespace card {
namespace {

struct Order {
  std::set<Stream*> unfinished;
  size_t issued = 0;
  // Held while steps run, by one host thread at a time.
  std::mutex running;
  std::atomic<bool> is_stopped{false};
};

// Kernels are computed on a Python thread, which needs the GIL.
struct WithoutTheGil {
  void* state = holds_the_gil() ? PyEval_SaveThread() : nullptr;
  ~WithoutTheGil() { if (state) PyEval_RestoreThread(state); }
};

template <class Filter> Stream* latest_ready(Filter is_wanted) {
  Stream* latest = nullptr;
  for (Stream* stream : immortal<Order>().unfinished) {
    const Step& step = stream->pending.front();
    bool is_later = !latest || step.issue_number > latest->pending.front().issue_number;
    if (is_later && is_wanted(stream) && has_run(step.awaited)) latest = stream;
  }
  return latest;
}

Stream* next_to_run(const Clock& clock) {
  Locked locked;
  auto is_needed = [&](Stream* stream) { return clock.count(stream) && stream->finished < clock.at(stream); };
  auto is_prompt = [](Stream* stream) { return !stream->pending.front().work.is_delay; };
  if (Stream* needed = latest_ready([&](Stream* each) { return is_needed(each) && is_prompt(each); })) return needed;
  Stream* delayed = latest_ready(is_needed);
  Stream* other = delayed ? latest_ready(is_prompt) : nullptr;
  return other ? other : delayed;
}

void run_first_step(Stream& stream) {
  Locked locked;
  std::function<void()> run = std::move(stream.pending.front().work.run);
  locked.unlock();
  if (run) run();
  run = nullptr;
  locked.lock();
  stream.pending.pop_front();
  stream.finished++;
  if (stream.pending.empty()) immortal<Order>().unfinished.erase(&stream);
}

}  // namespace

void enqueue(Stream& stream, Work work, Clock awaited) {
  Order& order = immortal<Order>();
  for (auto [other, steps] : awaited) stream.tail.clock[other] = std::max(stream.tail.clock[other], steps);
  stream.pending.push_back({order.issued++, std::move(work), std::move(awaited)});
  stream.tail.clock[&stream] = stream.finished + stream.pending.size();
  order.unfinished.insert(&stream);
}

bool has_run(const Clock& clock) {
  Locked locked;
  for (auto [stream, steps] : clock) {
    if (stream->finished < steps) return false;
  }
  return true;
}

void run_up_to(const Clock& clock) {
  if (has_run(clock)) return;
  run_alone([&] { while (Stream* stream = next_to_run(clock)) run_first_step(*stream); });
}

void run_alone(const std::function<void()>& run) {
  if (is_stopped()) return;
  WithoutTheGil released;
  std::lock_guard<std::mutex> one_at_a_time(immortal<Order>().running);
  run();
}

bool is_stopped() { return immortal<Order>().is_stopped; }
bool is_python_thread() { return PyGILState_GetThisThreadState && PyGILState_GetThisThreadState(); }
bool holds_the_gil() { return PyGILState_Check && PyGILState_Check(); }

// For when Python shuts down, and can compute no more kernels.
extern "C" void card_stop() { immortal<Order>().is_stopped = true; }

}  // namespace card
