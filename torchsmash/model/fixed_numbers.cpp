#include "torchsmash/model/fixed_numbers.h"

#include <ATen/TensorOperators.h>

namespace torchsmash {
namespace {

/// In a wave or a ramp, the sum of an element's two neighbours is one multiple of that element.
/// For learned weights, the best multiple leaves nearly all of that sum unexplained.
bool are_waves(const at::Tensor& matrix) {
  constexpr int64_t kShortest = 8;
  constexpr int64_t kLongest = 1024;
  constexpr int64_t kMaxLines = 32;
  constexpr double kMaxUnexplained = 0.01;
  if (matrix.size(1) < kShortest) return false;
  const at::Tensor lines = matrix.slice(0, 0, std::nullopt, (matrix.size(0) / kMaxLines) | 1)
                               .slice(1, 0, kLongest)
                               .to(at::kCPU, at::kDouble);
  const at::Tensor middle = lines.slice(1, 1, -1);
  const at::Tensor sides = lines.slice(1, 0, -2) + lines.slice(1, 2);
  const at::Tensor energy = middle.square().sum(1);
  const at::Tensor unexplained = sides.square().sum(1) - (sides * middle).sum(1).square() / energy;
  const at::Tensor shares = (unexplained / energy).masked_select(energy.gt(0));
  return shares.numel() > 0 && shares.median().item<double>() < kMaxUnexplained;
}

bool has_one_sign(const at::Tensor& matrix) {
  constexpr int64_t kMinElements = 16;  // Fewer may agree by chance.
  const auto agrees = [](const at::Tensor& values) {
    return values.min().item<double>() >= 0 || values.max().item<double>() <= 0;
  };
  return matrix.numel() >= kMinElements && agrees(matrix[0]) && agrees(matrix) &&
         matrix.any().item<bool>();
}

}  // namespace

bool looks_fixed(const at::Tensor& matrix, bool is_trained) {
  return (!is_trained && has_one_sign(matrix)) || are_waves(matrix) || are_waves(matrix.t());
}

bool is_large_embedding(int64_t elements, const Usage& usage) {
  return usage.is_embedding() && elements > (1 << 18);
}

}  // namespace torchsmash
