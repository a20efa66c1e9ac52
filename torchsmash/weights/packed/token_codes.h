#pragma once

#include "torchsmash/weights/packed/cpu_matmul.h"

namespace torchsmash {

/// Lets this thread's linear layers quantize per token while it lives. Programs and TorchScript run
/// under one, also in the quality check. Module trees do not, so that a language model's prefill
/// rounds as its decode does.
class PerTokenMode {
 public:
  PerTokenMode();
  PerTokenMode(const PerTokenMode&) = delete;
  PerTokenMode& operator=(const PerTokenMode&) = delete;
  ~PerTokenMode();
};

/// Within a `PerTokenMode`, makes this thread round few tokens as it would many. A check on small
/// batches then holds for large ones.
class ManyTokensMode {
 public:
  ManyTokensMode();
  ManyTokensMode(const ManyTokensMode&) = delete;
  ManyTokensMode& operator=(const ManyTokensMode&) = delete;
  ~ManyTokensMode();
};

/// A linear layer's inputs with dynamic per-token quantization to int8. As each has one scale, the
/// static GEMM multiplies them.
class TokenCodes {
 public:
  /// Whether so many inputs multiply faster this way than in blocks, and lose little more. It is
  /// false outside a `PerTokenMode`.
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
