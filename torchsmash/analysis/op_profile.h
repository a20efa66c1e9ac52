#pragma once

#include <functional>
#include <string>
#include <vector>

namespace torchsmash {

struct OpTime {
  std::string op;  ///< An ATen op without its namespace, or a fused node such as "linear+gelu".
  int64_t calls = 0;
  double seconds = 0;
};

/// Runs `work`, and times the outermost ops that this thread calls meanwhile. The slowest is first.
std::vector<OpTime> profile_ops(const std::function<void()>& work);

}  // namespace torchsmash
