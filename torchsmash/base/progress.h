#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace torchsmash {

/// How far a long stage of work has come.
struct Progress {
  std::string_view stage;
  int64_t done = 0;
  int64_t total = 0;  ///< Zero while unknown. A stage ends with `done == total`.
};

/// Called on the caller's thread. An exception that it throws cancels the work.
using ProgressCallback = std::function<void(const Progress&)>;

}  // namespace torchsmash
