// The memory of this process, as Linux counts it.
#pragma once

#include <cstdint>
#include <functional>

namespace torchsmash {

/// The most that has been resident at once, which is what `/usr/bin/time -v` shows at the end.
int64_t peak_resident_bytes();

/// How far `work` raises the resident memory that is not backed by files, at its highest. The
/// process's own record of its peak is left alone, so another thread watches meanwhile.
int64_t resident_growth(const std::function<void()>& work);

}  // namespace torchsmash
