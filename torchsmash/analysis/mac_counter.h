#pragma once

#include <cstdint>
#include <functional>

namespace torchsmash {

/// Counts the multiply-accumulates (MACs) of the matmuls, convolutions, attention and recurrent
/// layers that `work` runs. A packed or pruned weight counts as a dense one.
int64_t count_macs(const std::function<void()>& work);

}  // namespace torchsmash
