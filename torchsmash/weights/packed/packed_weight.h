#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/weights/format/compressed_weight.h"
#include "torchsmash/weights/format/input_transform.h"
#include "torchsmash/weights/format/sparse_encoding.h"
#include "torchsmash/weights/packed/cpu_convolution.h"
#include "torchsmash/weights/packed/cuda_weight.h"
#include "torchsmash/weights/packed/factors.h"
#include "torchsmash/weights/packed/patches.h"
#include "torchsmash/weights/packed/quantized_input.h"

namespace torchsmash {

/// Names the kernel that will run `weight` by instruction set, activation type and weight type, as
/// in "avx2/int8_w4".
std::string kernel_for(const CompressedWeight& weight);

/// Whether the weight is pruned floats, with no other compression.
bool is_only_pruned(const CompressedWeight& weight);

/// Whether the weight is unquantized floats with activation thresholds.
bool has_only_thresholds(const CompressedWeight& weight);

/// The memory that `weight` takes once it is packed.
int64_t resident_bytes_of(const CompressedWeight& weight);

/// A `CompressedWeight` in the layout of the CPU kernels, which is its only copy in the host's
/// memory. One that is on a GPU has that layout too, from which it is saved and moved.
/// It never changes, so any number of tensors and threads may share it.
class PackedWeight {
 public:
  explicit PackedWeight(const CompressedWeight& weight);

  /// Returns the weight's copy on `device`. All callers share one copy per device, for as long as
  /// any holds it.
  static std::shared_ptr<const PackedWeight> on(const std::shared_ptr<const PackedWeight>& weight,
                                                at::Device device);

  at::Device device() const { return device_; }

  /// Returns null on the CPU. For a purely low-rank weight, it returns that of the down factor.
  const CudaWeight* cuda() const { return matmul_ ? cuda_.get() : factors_->down().cuda(); }

  /// The weight that this was made from, less any zeros that its bitmask stored.
  CompressedWeight unpack() const;

  const std::vector<int64_t>& shape() const { return outline_.shape; }
  const std::vector<int64_t>& axes() const { return outline_.axes; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int bits() const { return outline_.bits; }
  bool quantizes_inputs() const {
    return matmul_ && (matmul_->quantizes_inputs() || matmul_->is_static());
  }

  /// Whether it is a convolution that can take its inputs as the codes of a `StaticQuantizer`.
  bool reads_codes() const;

  int64_t resident_bytes() const;
  const InputTransform& transform() const { return transform_; }
  const at::Tensor& output_bias() const { return output_bias_; }

  /// Whether the dequantized values alone reproduce the layer, but for its rounding inputs to int8.
  bool is_linear() const {
    return !transform_.thresholds.defined() && transform_.range.bits % 8 == 0 &&
           !output_bias_.defined();
  }

  bool is_only_pruned() const { return is_only_pruned_; }
  bool has_only_thresholds() const { return has_only_thresholds_; }

  /// Computes `x W[rows]^T + bias` for floats `x` [..., columns], in their type, with the transform
  /// and the output bias. `bias` may be undefined. Autograd does not see it.
  at::Tensor multiply(const at::Tensor& x, Range rows, const at::Tensor& bias) const;

  /// Convolves a batch on the CPU, with the transform and the output bias, outside autograd. The
  /// convolution cannot be transposed. The axes must be `matrix_axes(rank, 0)`. The result is
  /// channels-last, or else contiguous.
  at::Tensor convolve(const at::Tensor& x, const at::Tensor& bias,
                      const ConvolutionGeometry& geometry, bool channels_last) const;

  /// These two are `multiply` and `convolve` for contiguous float32 on the CPU, with an epilogue
  /// and into the caller's memory. An image is channels-last: [batch, positions..., channels].
  /// Neither input may be empty.
  void multiply_into(const at::Tensor& x, kernels::Output out,
                     QuantizedInput* shared = nullptr) const;
  void convolve_into(const at::Tensor& image, const ConvolutionGeometry& geometry,
                     kernels::Output out) const;

  /// Returns what `multiply_into` runs for one input, if `CpuMatmul::run_jointly` can do that.
  std::optional<CpuMatmul::Matvec> as_matvec(const kernels::Output& out) const;

  /// Returns what `convolve_into` runs, or nothing for a weight with low-rank factors.
  std::optional<CpuConvolution> as_convolution(const ConvolutionGeometry& geometry,
                                               const kernels::Output& out) const;

  /// Dequantizes rows into consecutive CPU memory, without the transform.
  void read_rows(std::span<const int64_t> indices, float* values) const;

  /// The rows that the integers `indices` name, as [..., columns], with the transform folded in.
  at::Tensor gather(const at::Tensor& indices, at::ScalarType type) const;
  at::Tensor decode(Range rows, at::ScalarType type) const;

  /// Dequantizes the whole weight, in `shape()`.
  at::Tensor dequantize(at::ScalarType type = at::kFloat) const;

  /// How the weight has been read, for the report.
  struct Calls {
    std::atomic<int64_t> fused = 0;
    std::atomic<int64_t> dense = 0;
  };
  Calls& calls() const;

 private:
  struct Family;

  at::Tensor multiply_on_gpu(const at::Tensor& x, Range rows, const at::Tensor& bias) const;
  at::ScalarType type_to_fold_in(at::ScalarType type) const;
  void check_rows(std::span<const int64_t> indices) const;
  at::Tensor gather_values(const at::Tensor& indices, at::ScalarType type) const;

  CompressedWeight outline_;  ///< What `unpack` cannot tell from the parts. It has no tensors.
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  at::Device device_ = at::kCPU;
  Encoding encoding_;
  std::shared_ptr<std::byte> memory_;
  std::optional<CpuMatmul> matmul_;  ///< Runs the values. This, `factors_` or both are set.
  std::optional<Factors> factors_;
  InputTransform transform_;
  at::Tensor output_bias_;
  at::Tensor constant_outputs_;  ///< The output bias and what `matmul_` leaves out, if any.
  int64_t host_bytes_ = 0;
  bool is_only_pruned_ = false;
  bool has_only_thresholds_ = false;
  std::shared_ptr<const CudaWeight> cuda_;
  std::shared_ptr<Family> family_;
};

}  // namespace torchsmash
