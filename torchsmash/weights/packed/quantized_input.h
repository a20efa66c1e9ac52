#pragma once

#include <optional>

#include "torchsmash/weights/packed/cpu_convolution.h"
#include "torchsmash/weights/packed/token_codes.h"

namespace torchsmash {

/// The quantized forms of one tensor, which the layers that read it share if they would quantize it
/// alike. The first layer that needs a form makes it. Every call must get the same contiguous
/// float32 values.
class QuantizedInput {
 public:
  /// Returns false, and does nothing, if the layer cannot share its input.
  bool multiply(const CpuMatmul& matmul, const InputTransform& transform, const at::Tensor& x,
                const kernels::Output& out);

  /// Multiplies with per-token quantization.
  void multiply_tokens(const CpuMatmul& matmul, const InputTransform& transform,
                       const at::Tensor& x, const kernels::Output& out);

  /// Does what `convolve_on_cpu` does. Static layers share their codes, and those with a kernel of
  /// one tap their blocks.
  void convolve(const CpuConvolution& layer, const at::Tensor& image);

 private:
  struct Form {
    CpuMatmul matmul;
    InputTransform transform;
    at::Tensor bytes;
  };

  /// Each returns an undefined tensor if the layer cannot use the shared form.
  at::Tensor codes_for(const CpuMatmul& matmul, const InputTransform& transform,
                       const at::Tensor& x);
  at::Tensor blocks_for(const CpuMatmul& matmul, const InputTransform& transform,
                        const at::Tensor& x);

  /// Returns false, and does nothing, unless the layer reads whole pixels of the shared blocks.
  bool convolve_pixels(const CpuConvolution& layer, const at::Tensor& image);

  std::optional<Form> codes_;
  std::optional<Form> blocks_;
  std::optional<TokenCodes> tokens_;
};

}  // namespace torchsmash
