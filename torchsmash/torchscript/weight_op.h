// The class and the op that TorchScript files of the runtime flavour use.
#pragma once

#include <ATen/core/ivalue.h>

#include <mutex>

#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// `torch.classes.torchsmash.Weight`. It is pickled as a `CompressedWeight`, and packed on loading.
struct ScriptWeight : torch::CustomClassHolder {
  explicit ScriptWeight(std::shared_ptr<const PackedWeight> weight) : packed(std::move(weight)) {}

  std::shared_ptr<const PackedWeight> packed;

  /// Keeps the weight's copy alive on the GPU where it was last used.
  std::shared_ptr<const PackedWeight> on_gpu;
  std::mutex mutex;
};

/// Wraps a packed weight in a new contiguous virtual tensor of `type`, on the weight's device.
at::Tensor packed_tensor(const std::shared_ptr<const PackedWeight>& packed, at::ScalarType type);

}  // namespace torchsmash
