#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "torchsmash/base/progress.h"

namespace torchsmash::hub {

/// The `kv_bits` of a KV cache that keeps the compute dtype.
inline constexpr int kFloatCache = 32;

struct LoadOptions {
  /// The compute dtype. `std::nullopt` keeps the checkpoint's own, so that tensors which stay
  /// uncompressed are saved at their original size.
  std::optional<at::ScalarType> dtype = at::kFloat;
  ProgressCallback progress = {};
  at::Device device = at::kCPU;
  /// Memory-maps the weights that already have the compute dtype, so that they need not fit in
  /// memory. The checkpoint's files must then not change while the model exists.
  bool mapped = false;
  /// 8 or 4 quantizes the KV cache, on the CPU. The default is `kFloatCache`, and 8 for a speech
  /// model with quantized weights.
  std::optional<int> kv_bits = {};
};

}  // namespace torchsmash::hub
