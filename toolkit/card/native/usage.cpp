// What this process has used. It lives in a file, so that it is there however the process ends.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "card.h"

namespace card {
namespace {

Usage* map_usage_file() {
  std::string path = figures().usage_folder + "/" + std::to_string(getpid());
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  void* mapped = MAP_FAILED;
  if (file >= 0 && posix_fallocate(file, 0, sizeof(Usage)) == 0) {
    mapped = mmap(nullptr, sizeof(Usage), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  close(file);
  // The folder is gone for a process that outlives the command, and then nobody reads its usage.
  return mapped == MAP_FAILED ? new Usage() : static_cast<Usage*>(mapped);
}

}  // namespace

Usage& usage() {
  static Usage* counters = map_usage_file();
  return *counters;
}

void count(Traffic traffic) {
  Locked locked;
  usage().uploaded_bytes += traffic.up;
  usage().downloaded_bytes += traffic.down;
}

extern "C" const Usage* card_usage() { return &usage(); }
extern "C" void card_count_traffic(double up, double down) { count({up, down}); }

}  // namespace card
