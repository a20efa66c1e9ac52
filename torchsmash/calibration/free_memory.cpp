#include "torchsmash/calibration/free_memory.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "torchsmash/calibration/pausable_call.h"

#ifdef __GLIBC__
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace torchsmash {

void release_free_memory() {
#ifdef __GLIBC__
  ::malloc_trim(0);
#endif
}

// No function does that. So new threads take over the arenas, allocate their free space, and drop
// its pages.
void release_idle_arenas() {
#ifdef __GLIBC__
  constexpr size_t kBlockBytes = size_t{1} << 20U;
  const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  const auto sweep = [page] {
    std::vector<std::unique_ptr<std::byte[]>> blocks(128);
    for (auto& block : blocks) {
      block = std::make_unique_for_overwrite<std::byte[]>(kBlockBytes);
      const size_t skipped = page - reinterpret_cast<uintptr_t>(block.get()) % page;
      ::madvise(block.get() + skipped, kBlockBytes - page, MADV_DONTNEED);
    }
  };
  // There are at most eight arenas for each core. A paused call keeps its own from the next one.
  const unsigned arenas = std::min(8 * std::thread::hardware_concurrency(), 256U);
  std::deque<PausableCall> calls;
  while (calls.size() < arenas) {
    calls
        .emplace_back([&] {
          sweep();
          calls.back().pause();
        })
        .resume();
  }
  release_free_memory();
#endif
}

}  // namespace torchsmash
