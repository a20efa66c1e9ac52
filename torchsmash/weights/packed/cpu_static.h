// Layers with statically quantized inputs on the CPU. Their inputs are bytes, which the layer
// before them can write in its epilogue.
#pragma once

#include <atomic>

#include "torchsmash/weights/packed/cpu_convolution.h"

namespace torchsmash {

/// Returns uninitialized codes, after which the kernels may read a few bytes more.
at::Tensor empty_codes(at::IntArrayRef sizes);

/// Converts between floats and the codes of one layer's inputs. Tensors are contiguous, with their
/// channels last.
class StaticQuantizer {
 public:
  /// Whether each code depends on one float alone, which this class needs.
  static bool suits(const InputTransform& transform);

  StaticQuantizer(const InputTransform& transform, int64_t channels);

  /// Converts only `some` of the layer's channels.
  StaticQuantizer(const InputTransform& transform, Range some);

  /// Makes a kernel write `codes`. This object must outlive the result.
  kernels::CodeOutput output(uint8_t* codes);

  /// Whether any of the floats so far was NaN, for which there is no code.
  bool has_nan() const { return has_nan_; }
  void forget_nan() { has_nan_ = false; }

  /// Returns the value of one code in each channel.
  std::vector<float> steps() const;

  at::Tensor quantize(const at::Tensor& x);
  at::Tensor dequantize(const at::Tensor& codes) const;

 private:
  InputRange range_;
  std::vector<float> factors_;
  std::atomic<bool> has_nan_ = false;
};

/// Transforms and quantizes the floats `x` for `matmul`, which needs its static kernel. The result
/// is undefined if they have a NaN.
at::Tensor static_codes(const CpuMatmul& matmul, const InputTransform& transform,
                        const at::Tensor& x);

/// Runs the static GEMM on LibTorch's threads. The inputs must have no tables.
void multiply_static(const kernels::Panels& weight, const kernels::StaticInputs& inputs,
                     const kernels::Output& out);

/// Multiplies `count` consecutive inputs that are quantized to the range of `matmul`.
void multiply_codes(const CpuMatmul& matmul, const uint8_t* x, int64_t count,
                    const kernels::Output& out);

/// Returns such a product with the inputs from `x` on, which one thread computes piece by piece. A
/// small weight is unpacked only for the first piece, so their epilogues must be the same.
PartialConvolution start_repeated_matmul(const CpuMatmul& matmul, const uint8_t* x);

/// Is `start_convolution` for an image of codes.
PartialConvolution start_static_convolution(const CpuConvolution& layer, const at::Tensor& codes);

/// Max pooling of codes, which keep the order of their floats if all input scales are positive.
at::Tensor max_pool_codes(const at::Tensor& codes, at::IntArrayRef kernel,
                          const ConvolutionGeometry& geometry);

}  // namespace torchsmash
