// The resident memory (RSS) of this process, as Linux reports it.
#pragma once

#include <cstdint>
#include <functional>

namespace torchsmash {

/// Returns the peak RSS so far, which is the figure that `/usr/bin/time -v` prints at exit.
int64_t peak_resident_bytes();

/// Whether the RSS could grow by a quarter and by `bytes`, and stay below its peak so far. It is
/// false where the system does not tell.
bool is_far_below_peak(int64_t bytes);

/// Returns the peak growth of anonymous resident memory during `work`. A second thread samples it,
/// so that the process's own high-water mark need not be reset.
int64_t resident_growth(const std::function<void()>& work);

}  // namespace torchsmash
