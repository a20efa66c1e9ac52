#pragma once

#include <cstdint>
#include <functional>

namespace torchsmash {

/// The multiply-accumulates that `work` asks of LibTorch in products, convolutions, attention and
/// recurrent layers. A packed or pruned weight counts as a dense one.
int64_t count_macs(const std::function<void()>& work);

}  // namespace torchsmash
