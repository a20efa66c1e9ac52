#pragma once

#include <array>
#include <memory>

#include "torchsmash/weights/format/compressed_weight.h"
#include "torchsmash/weights/packed/cpu_matmul.h"
#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

class PackedWeight;

/// Returns the down and up factors, each as a weight of its own. The down factor keeps the input
/// axes.
std::array<CompressedWeight, 2> factors_as_weights(const CompressedWeight& weight);

/// The low-rank part of a packed weight, which runs as two thin layers.
class Factors {
 public:
  explicit Factors(const CompressedWeight& weight);

  Factors on(at::Device device) const;
  void store_in(CompressedWeight& weight) const;

  const PackedWeight& down() const { return *down_; }
  int64_t resident_bytes() const;

  /// These work like the members of `PackedWeight`, on inputs that have been through its transform.
  at::Tensor multiply(const at::Tensor& x, Range rows, const at::Tensor& bias) const;
  at::Tensor gather(const at::Tensor& indices) const;

  /// `image` and the result are float32 [batch, positions..., channels].
  at::Tensor convolve(const at::Tensor& image, const ConvolutionGeometry& geometry) const;

 private:
  std::shared_ptr<const PackedWeight> down_;
  std::shared_ptr<const PackedWeight> up_;
};

}  // namespace torchsmash
