#include "torchsmash/evaluation/resident_memory.h"

#include <malloc.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <thread>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

struct Status {
  int64_t peak = -1;
  int64_t resident = 0;
  int64_t anonymous = 0;
};

Status read_status() {
  Status status;
  std::ifstream file("/proc/self/status");
  for (std::string line; std::getline(file, line);) {
    const auto read = [&](std::string_view key, int64_t& bytes) {
      if (line.starts_with(key)) bytes = 1024 * std::stoll(line.substr(key.size()));
    };
    read("VmHWM:", status.peak);
    read("VmRSS:", status.resident);
    read("RssAnon:", status.anonymous);
  }
  return status;
}

Status checked_status() {
  const Status status = read_status();
  if (status.peak < 0)
    fail_system("memory is measured through /proc/self/status, which is not here");
  return status;
}

}  // namespace

int64_t peak_resident_bytes() { return checked_status().peak; }

int64_t resident_growth(const std::function<void()>& work) {
  release_spare_outputs();
#ifdef __GLIBC__
  ::malloc_trim(0);  // Otherwise `work` would reuse freed memory that is still resident.
#endif
  const Status before = checked_status();
  int64_t highest = before.anonymous;
  {
    const std::jthread watcher([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        highest = std::max(highest, read_status().anonymous);
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    });
    work();
  }
  const Status after = read_status();
  // A new high-water mark is exact, whereas the sampling thread may have missed the peak.
  if (after.peak > before.peak)
    highest = std::max(highest, after.peak - (after.resident - after.anonymous));
  return std::max(highest, after.anonymous) - before.anonymous;
}

}  // namespace torchsmash
