#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// The parts of a `CompressedWeight` that transform a layer's input activations. The last axis of
/// every tensor argument is a multiple of the channels, and the tensor is on the transform's
/// device.
struct InputTransform {
  static InputTransform of(const CompressedWeight& weight);
  void store_in(CompressedWeight& weight) const;

  InputTransform to(at::Device device) const;

  /// Whether the whole transform can be folded into a dense weight.
  bool is_linear() const { return !thresholds.defined() && range.bits == 0; }
  bool is_identity() const { return is_linear() && !scales.defined() && rotation == 0; }

  /// Applies all steps to contiguous float32, or on a GPU also to f16 or bf16. Autograd does not
  /// see it.
  at::Tensor apply(const at::Tensor& x) const;

  /// Applies all steps to `count` vectors of `width` floats on the CPU, in the calling thread.
  void apply(const float* x, int64_t count, int64_t width, float* y) const;

  /// Throws unless the transform takes vectors of this width.
  void check_width(int64_t width) const;

  /// Compares two transforms that are on the CPU.
  bool operator==(const InputTransform& other) const;

  /// `mix` applies only the scales and the rotation, to f32 or f64. `unmix` is its inverse.
  at::Tensor mix(const at::Tensor& x) const;
  at::Tensor unmix(const at::Tensor& x) const;

  /// `fold` folds the scales and the rotation into `matrix`, so that it takes untransformed inputs.
  /// `unfold` is its inverse.
  at::Tensor fold(const at::Tensor& matrix) const;
  at::Tensor unfold(const at::Tensor& matrix) const;

  at::Tensor thresholds;
  at::Tensor scales;  ///< float32, with values that f16 holds.
  int64_t rotation = 0;
  InputRange range;
  at::Tensor signs = {};  ///< Only on a GPU: a Hadamard matrix, with which `mix` rotates.
  /// Only on a GPU: the bytes of all parts, to identify equal transforms.
  std::string content = {};
};

}  // namespace torchsmash
