#pragma once

#include "torchsmash/weights/packed/cpu_matmul.h"

namespace torchsmash {

/// A linear layer's inputs with dynamic per-token quantization to int8. As each has one scale, the
/// static GEMM multiplies them.
class TokenCodes {
 public:
  /// Whether so many inputs multiply faster this way than in blocks, and lose little more. It is
  /// false without `ThreadMode::kPerToken`.
  static bool suits(const CpuMatmul& matmul, const InputTransform& transform, int64_t count);

  /// Transforms and quantizes contiguous float32 [..., columns].
  TokenCodes(InputTransform transform, const at::Tensor& x);

  const InputTransform& transform() const { return transform_; }

  void multiply(const CpuMatmul& matmul, const kernels::Output& out) const;

 private:
  InputTransform transform_;
  at::Tensor codes_;
  std::vector<float> steps_;
};

}  // namespace torchsmash
