#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "kernels/cpu/matmul.h"
#include "kernels/cuda/kernels.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// The matrix of a `CompressedWeight` on a GPU: as tiles if a fused kernel takes it, and otherwise
/// as it is stored. All work goes to LibTorch's current stream.
class CudaWeight {
 public:
  CudaWeight(const CompressedWeight& weight, at::Device device);

  int64_t bytes() const;

  /// Whether a fused kernel runs a matmul with this many input rows.
  bool fuses(at::ScalarType type, int64_t inputs) const;

  /// Returns the name of the kernel for a small batch of that type, such as "cuda/mma_w4".
  std::string kernel(at::ScalarType type) const;

  /// Computes `x W[rows]^T + bias` in the type of `x`. `bias` may be undefined.
  at::Tensor multiply(const at::Tensor& x, kernels::Range rows, const at::Tensor& bias) const;

  at::Tensor decode(kernels::Range rows, at::ScalarType type) const;

  /// Looks up rows. `indices` must be contiguous int64 on the device.
  at::Tensor gather(const at::Tensor& indices, at::ScalarType type) const;

 private:
  at::Tensor multiply_fused(const at::Tensor& x, kernels::Range rows, const at::Tensor& bias) const;
  at::Tensor look_up(kernels::cuda::Lookup lookup, at::ScalarType type) const;

  at::Device device_;
  bool may_quantize_inputs_;
  int64_t columns_;
  int64_t most_fused_inputs_ = 0;
  std::vector<at::Tensor> memory_;
  kernels::cuda::StoredWeight stored_;
  std::optional<kernels::cuda::TiledWeight> tiled_;
};

/// The result of 2:4 pruning, on the matrix's device. `values` and `positions` are as in a
/// `CompressedWeight`, apart from their shapes.
struct Pruned2of4 {
  at::Tensor kept;
  at::Tensor values;
  at::Tensor positions;
};

/// Keeps the two largest magnitudes of every four in the rows of an f32, f16 or bf16 matrix on a
/// GPU.
Pruned2of4 prune_2of4(const at::Tensor& matrix);

}  // namespace torchsmash
