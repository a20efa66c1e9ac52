// glibc keeps much of what calibration frees. With another C library, these do nothing.
#pragma once

namespace torchsmash {

/// Returns free pages to the system, except those at the end of other threads' arenas.
void release_free_memory();

/// Returns those too, for threads that have ended. Each of their arenas may keep 64 MB.
void release_idle_arenas();

}  // namespace torchsmash
