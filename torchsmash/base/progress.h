#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace torchsmash {

/// The progress of a long-running stage.
struct Progress {
  std::string_view stage;
  int64_t done = 0;
  int64_t total = 0;  ///< Zero while unknown. A stage ends with `done == total`.
};

/// The callback runs on the caller's thread. It can cancel the work by throwing.
using ProgressCallback = std::function<void(const Progress&)>;

}  // namespace torchsmash
