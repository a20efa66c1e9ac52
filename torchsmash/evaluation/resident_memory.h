// The resident memory (RSS) of this process, as Linux reports it.
#pragma once

#include <cstdint>
#include <functional>

namespace torchsmash {

/// Returns the peak RSS so far, which is the figure that `/usr/bin/time -v` prints at exit.
int64_t peak_resident_bytes();

/// Returns the peak growth of anonymous resident memory during `work`. A second thread samples it,
/// so that the process's own high-water mark need not be reset.
int64_t resident_growth(const std::function<void()>& work);

}  // namespace torchsmash
