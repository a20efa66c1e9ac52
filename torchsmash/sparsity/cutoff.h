#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <random>

namespace torchsmash {

/// Finds an exact pruning threshold for any number of scores, in two passes and constant memory.
/// Scores are non-negative float32.
class Cutoff {
 public:
  using Visit = std::function<void(const at::Tensor& scores)>;

  /// `scan` must visit the same scores each time. The fraction `share` of them, from 0 to 1, is
  /// pruned; their number is rounded half to even.
  Cutoff(double share, const std::function<void(const Visit&)>& scan);

  /// Returns the mask, which is false for pruned scores. Every score must be passed exactly once,
  /// since ties with the threshold are broken at random, so that no row, column or layer bears the
  /// loss alone.
  at::Tensor keep(const at::Tensor& scores);

 private:
  uint32_t key_ = 0;  ///< The bits of the highest score that is dropped.
  int64_t ties_ = 1;
  int64_t dropped_ties_ = 0;
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the same scores must give the same mask.
  std::mt19937_64 random_{0};
};

}  // namespace torchsmash
