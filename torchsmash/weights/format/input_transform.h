#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// The parts of a `CompressedWeight` that change a layer's inputs. Every tensor that this takes has
/// whole sets of channels along its last axis, and is on the same device.
struct InputTransform {
  static InputTransform of(const CompressedWeight& weight);
  void store_in(CompressedWeight& weight) const;

  InputTransform to(at::Device device) const;

  /// Whether a dense weight can stand for all of it.
  bool is_linear() const { return !thresholds.defined() && range.bits == 0; }
  bool is_identity() const { return is_linear() && !scales.defined() && rotation == 0; }

  /// All steps, on contiguous float32, or on a GPU also f16 or bf16. Autograd does not see it.
  at::Tensor apply(const at::Tensor& x) const;

  /// The scales and the rotation alone, on f32 or f64, and their inverse.
  at::Tensor mix(const at::Tensor& x) const;
  at::Tensor unmix(const at::Tensor& x) const;

  /// The matrix that does to plain inputs what `matrix` does to mixed ones, and the inverse.
  at::Tensor fold(const at::Tensor& matrix) const;
  at::Tensor unfold(const at::Tensor& matrix) const;

  at::Tensor thresholds;
  at::Tensor scales;  ///< float32, with values that f16 holds.
  int64_t rotation = 0;
  InputRange range;
  at::Tensor signs = {};  ///< Only on a GPU: a Hadamard matrix, with which `mix` rotates.
  std::string content =
      {};  ///< Only on a GPU: the bytes of all parts, by which equal ones are known.
};

}  // namespace torchsmash
