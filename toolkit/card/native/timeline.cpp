// Time, in timing mode. The card keeps to the wall clock, so every clock, thread and process agrees with it.
#include <chrono>
#include <thread>

#include "card.h"

namespace card {
namespace {

// The start and the end of each period for which an engine is taken.
using Bookings = std::map<double, double>;
struct Engines { Bookings of[MAX_DEVICES][NONE]; };

// A sleep can overrun by about this much, so the end of a wait is spun.
constexpr double SPUN_SECONDS = 2e-3;

// The first gap that is long enough: work that is ready does not queue behind another stream's that is not.
double book(Bookings& bookings, double start, double seconds) {
  while (!bookings.empty() && bookings.begin()->second < now()) bookings.erase(bookings.begin());
  auto next = bookings.upper_bound(start);
  if (next != bookings.begin()) start = std::max(start, std::prev(next)->second);
  for (; next != bookings.end() && next->first < start + seconds; ++next) start = next->second;
  if (next != bookings.begin() && std::prev(next)->second == start) {
    std::prev(next)->second += seconds;
  } else {
    bookings[start] = start + seconds;
  }
  return start;
}

}  // namespace

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void sleep_until(double time) {
  std::this_thread::sleep_for(std::chrono::duration<double>(std::max(time - now() - SPUN_SECONDS, 0.0)));
  while (now() < time) {}
}

void spend(double seconds) {
  if (figures().is_timing) sleep_until(now() + seconds);
}

void occupy(Stream& stream, const Work& work) {
  double start = std::max(now(), stream.tail.time);
  double end = start + work.seconds;
  auto take = [&](Engine engine, double seconds) {
    double booked = book(immortal<Engines>().of[stream.device][engine], start, seconds);
    usage().busy_seconds[stream.device][engine] += seconds;
    end = std::max(end, booked + seconds);
    return booked;
  };
  if (work.engine != NONE) start = take(work.engine, work.seconds);
  // A kernel that touches host memory shares the link with the copies.
  if (work.engine == COMPUTE && work.traffic.up) take(UPLOAD, work.traffic.up / figures().link_bytes_per_second);
  if (work.engine == COMPUTE && work.traffic.down) take(DOWNLOAD, work.traffic.down / figures().link_bytes_per_second);
  stream.tail.time = end;
  if (!usage().first_start) usage().first_start = start;
  usage().last_end = std::max(usage().last_end, stream.tail.time);
}

}  // namespace card
