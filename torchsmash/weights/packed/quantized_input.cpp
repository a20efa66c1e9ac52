#include "torchsmash/weights/packed/quantized_input.h"

#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_static.h"
#include "torchsmash/weights/packed/grid.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {

at::Tensor QuantizedInput::codes_for(const CpuMatmul& matmul, const InputTransform& transform,
                                     const at::Tensor& x) {
  if (!codes_) codes_.emplace(Form{matmul, transform, static_codes(matmul, transform, x)});
  return transform == codes_->transform ? codes_->bytes : at::Tensor();
}

at::Tensor QuantizedInput::blocks_for(const CpuMatmul& matmul, const InputTransform& transform,
                                      const at::Tensor& x) {
  if (!matmul.quantizes_inputs()) return {};
  if (blocks_) {
    return matmul.prepares_like(blocks_->matmul) && transform == blocks_->transform ? blocks_->bytes
                                                                                    : at::Tensor();
  }
  const int64_t columns = x.size(-1);
  at::Tensor bytes = empty_output({x.numel() / columns, matmul.input_bytes()}, at::kByte);
  for_rows(bytes.size(0), 2 * columns, [&](int64_t first, int64_t end) {
    matmul.prepare(transform, x.data_ptr<float>() + first * columns, end - first,
                   row_of<std::byte>(bytes, first));
  });
  blocks_.emplace(Form{matmul, transform, bytes});
  return bytes;
}

bool QuantizedInput::multiply(const CpuMatmul& matmul, const InputTransform& transform,
                              const at::Tensor& x, const kernels::Output& out) {
  const int64_t count = x.numel() / x.size(-1);
  if (count == 1) return false;
  const at::Tensor bytes =
      matmul.is_static() ? codes_for(matmul, transform, x) : blocks_for(matmul, transform, x);
  if (!bytes.defined()) return false;
  if (matmul.is_static()) {
    multiply_codes(matmul, bytes.data_ptr<uint8_t>(), count, out);
  } else {
    matmul.run({row_of<std::byte>(bytes, 0), count}, out);
  }
  return true;
}

void QuantizedInput::multiply_tokens(const CpuMatmul& matmul, const InputTransform& transform,
                                     const at::Tensor& x, const kernels::Output& out) {
  if (!tokens_) tokens_.emplace(transform, x);
  if (tokens_->transform() == transform) return tokens_->multiply(matmul, out);
  TokenCodes(transform, x).multiply(matmul, out);
}

bool QuantizedInput::convolve_pixels(const CpuConvolution& layer, const at::Tensor& image) {
  if (layer.is_pointwise()) return multiply(layer.matmul, layer.transform, image, layer.out);
  // A strided layer reads too few of the pixels to be the one that quantizes them all.
  if (!blocks_ || layer.geometry.groups > 1 || c10::multiply_integers(layer.kernel()) > 1)
    return false;
  Grid grid(image.sizes(), layer.kernel(), layer.geometry);
  const at::Tensor bytes = blocks_for(layer.matmul, layer.transform, image);
  if (!bytes.defined() || grid.has_padding()) return false;
  const int64_t blocks = layer.matmul.panels().layout.blocks();
  grid.scale_by(blocks);
  extend_places(grid.taps, blocks, 1);
  layer.matmul.run({.x = row_of<std::byte>(bytes, 0),
                    .count = std::ssize(grid.starts),
                    .starts = grid.starts.data(),
                    .blocks = grid.taps.data()},
                   layer.out);
  return true;
}

void QuantizedInput::convolve(const CpuConvolution& layer, const at::Tensor& image) {
  layer.transform.check_width(image.size(-1));
  if (layer.matmul.is_static() && !layer.is_depthwise()) {
    const at::Tensor codes = codes_for(layer.matmul, layer.transform, image);
    return convolve_on_cpu(layer, codes.defined() ? codes : image);
  }
  if (!convolve_pixels(layer, image)) convolve_on_cpu(layer, image);
}

}  // namespace torchsmash
