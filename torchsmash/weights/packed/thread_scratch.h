#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/panels.h"

namespace torchsmash {

/// Memory for a `thread_local` variable to keep from call to call. It stays in that core's cache,
/// whereas a fresh block may first have to be taken out of another's.
class ThreadScratch {
 public:
  /// Returns memory that is aligned to a cache line, and valid until the next call.
  template <typename T>
  std::span<T> take(int64_t count) {
    const auto lines = kernels::divide_up(count * int64_t{sizeof(T)}, kernels::kLineBytes);
    if (std::ssize(lines_) < lines) lines_.resize(lines);
    return {reinterpret_cast<T*>(lines_.data()), static_cast<size_t>(count)};
  }

 private:
  struct alignas(kernels::kLineBytes) Line {
    std::array<std::byte, kernels::kLineBytes> bytes;
  };

  std::vector<Line> lines_;
};

}  // namespace torchsmash
