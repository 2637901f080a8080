// Under `fxpasses check`, tells the checker of each step, wait and allocation, as a line of JSON.
//
// Work then runs as soon as it is queued, so that a racy program keeps its values, and a kernel can tell
// what it touched. Only its guards stay in the stream, until the host has waited for it.
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <list>

#include "card.h"

namespace card {
namespace {

constexpr int UNCONNECTED = -1;
int connection = UNCONNECTED;
int (*line_finder)() = nullptr;
Stream* running_stream = nullptr;
// Of the kernel that is running: the host memory that is open to it, and what it has touched of that.
struct RunningKernel { std::list<Unguarded> opened; std::vector<Access> touched; };

// A forked child has a trace of its own.
const int disconnect_on_fork = pthread_atfork(nullptr, nullptr, [] {
  if (connection != UNCONNECTED) close(connection);
  connection = UNCONNECTED;
});

void connect_to_checker() {
  sockaddr_un address = {AF_UNIX, {}};
  strncpy(address.sun_path, figures().trace.c_str(), sizeof(address.sun_path) - 1);
  connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  // It fails for a process that outlives the command, and then nobody wants the trace.
  connect(connection, reinterpret_cast<sockaddr*>(&address), sizeof(address));
}

}  // namespace

bool is_checking() { return !figures().trace.empty(); }

int program_line() { return line_finder && !is_stopped() && !is_kernel_thread() ? line_finder() : NO_LINE; }

std::string as_json(const Stream& stream) {
  return "[" + as_json(&stream) + "," + as_json(stream.device) + "," + as_json(stream.is_default) + "]";
}

std::string as_json(Access access) {
  return "[" + as_json(access.start) + ",1,[" + as_json(access.size) + "],[1]," + as_json(access.is_write) + "]";
}

void write_to_trace(std::string message) {
  Locked locked;
  if (connection == UNCONNECTED) connect_to_checker();
  message += "\n";
  for (size_t done = 0; done < message.size();) {
    ssize_t sent = send(connection, message.data() + done, message.size() - done, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    done += std::max<ssize_t>(sent, 0);
  }
}

void run_and_trace(Stream& stream, const Work& work) {
  Access source = work.source, target = work.target;
  std::vector<Access> accesses = {source, target};
  run_alone([&] {
    running_stream = &stream;
    if (target.size) trace("run_copy", stream, work.line, "[" + as_json(source) + "," + as_json(target) + "]");
    Unguarded reading(source), writing(target);
    if (work.run) work.run();
    RunningKernel kernel = std::move(immortal<RunningKernel>());
    immortal<RunningKernel>() = {};
    accesses.insert(accesses.end(), kernel.touched.begin(), kernel.touched.end());
  });
  Locked locked;
  for (Access access : accesses) add_guard(access);
  enqueue(stream, {NONE, 0, [=] { for (Access access : accesses) remove_guard(access); }});
}

extern "C" {

void card_find_lines_with(int (*finder)()) { line_finder = finder; }
void card_trace(const char* message) { write_to_trace(message); }
void card_trace_kernel(int line, const char* extents) { trace("run_kernel", *running_stream, line, std::string(extents)); }
void card_open_to_kernel(void* start, size_t size) { immortal<RunningKernel>().opened.emplace_back(Access{start, size}); }
void card_guard_for_kernel(void* start, size_t size, bool is_write) { immortal<RunningKernel>().touched.push_back({start, size, is_write}); }
void card_trace_allocation(void* address, size_t size, void* stream) { trace("allocate", address, size, stream_of(stream)); }
void card_trace_free(void* address) { trace("free", address); }

}  // extern "C"
}  // namespace card
