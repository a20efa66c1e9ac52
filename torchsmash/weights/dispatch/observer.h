#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string_view>

#include "torchsmash/weights/packed/packed_weight.h"
#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// One use of an observed weight.
struct WeightUse {
  enum class Kind { kMatmul, kConvolution, kLookup, kWrite, kOther };

  Kind kind = Kind::kOther;
  std::string_view op;
  at::Tensor input;         ///< A matmul's input, an image, or indices.
  int64_t output_axis = 0;  ///< The weight's output axis, 0 or 1. The other is its input axis.
  bool fusable = false;     ///< Whether a kernel takes this use once the weight is packed.
  const ConvolutionGeometry* geometry = nullptr;  ///< Set for a convolution with valid arguments.
  int64_t outputs = 0;  ///< A matmul's outputs, which may be only some of the weight's.

  /// An observer may set this, so that a matmul, convolution or lookup runs on it instead.
  mutable std::shared_ptr<const PackedWeight> stand_in = nullptr;

  /// Or it may set this, to compute a fusable matmul itself, for those rows and with no bias.
  mutable std::function<at::Tensor(Range rows)> product = nullptr;

  /// Or this, to replace the result of a convolution with a weight that is not packed.
  mutable std::function<at::Tensor(const at::Tensor& result)> finish = nullptr;
};

using Observer = std::function<void(const WeightUse&)>;

/// Reports each use of a weight, which may be masked, packed or observed already, while it lives.
/// Observers of one weight must end in the reverse order of their start.
class ScopedObserver {
 public:
  ScopedObserver(at::Tensor weight, Observer observer);
  ScopedObserver(const ScopedObserver&) = delete;
  ScopedObserver& operator=(const ScopedObserver&) = delete;
  ~ScopedObserver();

 private:
  at::Tensor weight_;
  std::weak_ptr<const Observer> outer_;
  std::shared_ptr<const Observer> observer_;
};

}  // namespace torchsmash
