#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>

namespace torchsmash {

/// Accumulates `WeightReport::error` from any pieces of a weight.
class RelativeError {
 public:
  /// Overwrites `stored`.
  void add(const at::Tensor& stored, const at::Tensor& original) {
    changed_ += squares(stored.sub_(original));
    whole_ += squares(original);
  }

  /// Rounds to four decimals, so that the order of summation does not show in the file.
  double value() const {
    return whole_ == 0 ? 0 : std::round(1e4 * std::sqrt(changed_ / whole_)) / 1e4;
  }

 private:
  static double squares(const at::Tensor& matrix) {
    double sum = 0;
    for (const at::Tensor& rows : matrix.split(256))
      sum += rows.to(at::kDouble).square().sum().item<double>();
    return sum;
  }

  double changed_ = 0;
  double whole_ = 0;
};

}  // namespace torchsmash
