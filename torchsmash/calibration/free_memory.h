// glibc keeps much of what calibration frees. With another C library, these do nothing.
#pragma once

#include <cstdint>

namespace torchsmash {

/// Returns free pages to the system, except those at the end of other threads' arenas.
void release_free_memory();

/// Returns those too, for threads that have ended. Each of their arenas may keep 64 MB.
void release_idle_arenas();

/// Releases free memory between the steps of a loop, but only once the process holds a tenth more
/// than a step has needed. Faulting all pages in again would take a tenth of calibration's time.
class FreeMemoryLimit {
 public:
  void after_step();

 private:
  int64_t needed_ = 0;  ///< The most that was resident one step after a release.
  bool has_just_released_ = false;
};

}  // namespace torchsmash
