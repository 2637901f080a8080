// Under `fxpasses check`, sees the host touch pinned memory that a copy or a kernel is using, whatever code does so.
//
// While either is in flight its pages are protected. A fault on its bytes goes to the trace, and ends the
// guard. A fault on other bytes of the page is let through for one instruction.
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <set>
#include <unordered_map>
#include <utility>

#include "card.h"

namespace card {
namespace {

using Range = std::pair<uintptr_t, uintptr_t>;

struct Page {
  // How many copies in flight read, and write, each range that reaches into the page.
  std::map<Range, int> copies[2];
  int lifts = 0;

  bool is_unused() const { return !lifts && copies[false].empty() && copies[true].empty(); }
  int protection() const {
    return lifts || is_unused() ? PROT_READ | PROT_WRITE : copies[true].empty() ? PROT_READ : PROT_NONE;
  }
};
using Pages = std::unordered_map<uintptr_t, Page>;

const uintptr_t PAGE_BYTES = sysconf(_SC_PAGESIZE);
// A thread with no Python gives one that has this long to fault too, and to name its line.
constexpr int LINE_WAIT_MICROSECONDS = 100'000;

std::atomic<bool> has_guards{false};
struct sigaction earlier_fault_handler;
// Those that the one instruction has faulted on. A gather can reach this many.
thread_local struct { const void* addresses[32]; size_t count; } stepping;

Range range_of(Access access) { return {uintptr_t(access.start), uintptr_t(access.start) + access.size}; }

// Registered memory may share its first and last page with the heap, so those are left alone.
Range guardable_pages(Access access) {
  const Block* block = access.size ? block_at(access.start) : nullptr;
  if (!block || block->is_on_device) return {};
  auto down = [](uintptr_t address) { return address / PAGE_BYTES * PAGE_BYTES; };
  auto up = [&](uintptr_t address) { return down(address + PAGE_BYTES - 1); };
  auto [start, stop] = range_of(access);
  uintptr_t end = block->start + block->size;
  return {std::max(down(start), up(block->start)), std::min(up(stop), block->is_registered ? down(end) : up(end))};
}

template <class Change> void change_pages(Access access, Change change) {
  Locked locked;
  Pages& pages = immortal<Pages>();
  auto [first, last] = guardable_pages(access);
  // Neighbours that get the same protection take one call.
  uintptr_t start = first;
  int protection = PROT_NONE;
  bool is_changed = false;
  auto protect_up_to = [&](uintptr_t stop) {
    if (std::exchange(is_changed, false)) mprotect(reinterpret_cast<void*>(start), stop - start, protection);
    start = stop;
  };
  for (uintptr_t address = first; address < last; address += PAGE_BYTES) {
    Page& page = pages[address];
    int before = page.protection();
    change(page);
    if (page.protection() != protection) protect_up_to(address);
    protection = page.protection();
    is_changed |= protection != before;
    if (page.is_unused()) pages.erase(address);
  }
  protect_up_to(last);
  has_guards = !pages.empty();
}

void lift(Access access, int count) {
  change_pages(access, [&](Page& page) { page.lifts = std::max(page.lifts + count, 0); });
}

// The ranges of the copies that the access conflicts with, and whether each is written.
std::set<std::pair<Range, bool>> conflicts(Access access) {
  Locked locked;
  std::set<std::pair<Range, bool>> found;
  auto [start, stop] = range_of(access);
  auto [first, last] = guardable_pages(access);
  for (uintptr_t address = first; address < last; address += PAGE_BYTES) {
    auto page = immortal<Pages>().find(address);
    for (bool is_written : {false, true}) {
      if (page == immortal<Pages>().end() || !(is_written || access.is_write)) continue;
      for (auto& [range, count] : page->second.copies[is_written]) {
        if (range.first < stop && start < range.second) found.insert({range, is_written});
      }
    }
  }
  return found;
}

void on_fault(int, siginfo_t* fault, void* context) {
  int saved_errno = errno;
  Access access = faulting_access(fault->si_addr, context);
  const Block* block = block_at(access.start);
  if (!block || block->is_on_device) {
    // A real crash, which happens again on return.
    sigaction(SIGSEGV, &earlier_fault_handler, nullptr);
    earlier_fault_handler.sa_handler = SIG_DFL;
  } else if (!report_host_access(access)) {
    lift({access.start, 1}, 1);
    if (stepping.count < std::size(stepping.addresses) && set_single_step(context, true)) {
      stepping.addresses[stepping.count++] = access.start;
    }
  }
  errno = saved_errno;
}

void on_step(int, siginfo_t*, void* context) {
  int saved_errno = errno;
  while (stepping.count) lift({stepping.addresses[--stepping.count], 1}, -1);
  set_single_step(context, false);
  errno = saved_errno;
}

// Each time, since Python's faulthandler may have taken the signal meanwhile.
void handle_faults() {
  struct sigaction ours = {}, earlier;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER;
  ours.sa_sigaction = on_fault;
  sigaction(SIGSEGV, &ours, &earlier);
  if (earlier.sa_sigaction == on_fault) return;
  earlier_fault_handler = earlier;
  ours.sa_sigaction = on_step;
  sigaction(SIGTRAP, &ours, nullptr);
}

// A forked child, such as a DataLoader's worker, has a copy of the memory that nothing else uses.
const int unguard_on_fork = pthread_atfork(nullptr, nullptr, [] {
  for (auto& [address, page] : immortal<Pages>()) mprotect(reinterpret_cast<void*>(address), PAGE_BYTES, PROT_READ | PROT_WRITE);
  immortal<Pages>().clear();
  has_guards = false;
});

}  // namespace

void add_guard(Access access) {
  if (auto [first, last] = guardable_pages(access); first < last) handle_faults();
  change_pages(access, [&](Page& page) { page.copies[access.is_write][range_of(access)]++; });
}

void remove_guard(Access access) {
  change_pages(access, [&](Page& page) {
    auto& copies = page.copies[access.is_write];
    if (--copies[range_of(access)] <= 0) copies.erase(range_of(access));
  });
}

bool report_host_access(Access access) {
  if (!has_guards || is_kernel_thread() || conflicts(access).empty()) return false;
  if (!is_python_thread()) usleep(LINE_WAIT_MICROSECONDS);
  int line = is_python_thread() ? program_line() : NO_LINE;
  for (auto [range, is_written] : conflicts(access)) {
    trace("run_on_host", line, "[" + as_json(access) + "]");
    Access copied = {reinterpret_cast<void*>(range.first), range.second - range.first};
    change_pages(copied, [&](Page& page) { page.copies[is_written].erase(range); });
  }
  return true;
}

Unguarded::Unguarded(Access access) : access_(has_guards ? access : Access{}) {
  if (access_.size) lift(access_, 1);
}

Unguarded::~Unguarded() {
  int saved_errno = errno;
  if (access_.size) lift(access_, -1);
  errno = saved_errno;
}

}  // namespace card
