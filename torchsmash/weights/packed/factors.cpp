#include "torchsmash/weights/packed/factors.h"

#include <ATen/ATen.h>

#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/sparse_encoding.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

std::array<CompressedWeight, 2> factors_as_weights(const CompressedWeight& weight) {
  CompressedWeight down = float_weight(weight.low_rank_down);
  down.shape = weight.shape;
  down.axes = weight.axes;
  down.shape[down.axes[0]] = weight.low_rank_down.size(0);
  return {down, float_weight(weight.low_rank_up)};
}

Factors::Factors(const CompressedWeight& weight) {
  const auto [down, up] = factors_as_weights(weight);
  down_ = std::make_shared<PackedWeight>(down);
  up_ = std::make_shared<PackedWeight>(up);
}

Factors Factors::on(at::Device device) const {
  Factors moved = *this;
  moved.down_ = PackedWeight::on(down_, device);
  moved.up_ = PackedWeight::on(up_, device);
  return moved;
}

void Factors::store_in(CompressedWeight& weight) const {
  weight.low_rank_down = down_->unpack().values;
  weight.low_rank_up = up_->unpack().values;
}

int64_t Factors::resident_bytes() const { return down_->resident_bytes() + up_->resident_bytes(); }

at::Tensor Factors::multiply(const at::Tensor& x, Range rows, const at::Tensor& bias) const {
  return up_->multiply(down_->multiply(x, {0, down_->rows()}, {}), rows, bias);
}

at::Tensor Factors::gather(const at::Tensor& indices) const {
  return up_->gather(indices, at::kFloat).matmul(down_->decode({0, down_->rows()}, at::kFloat));
}

at::Tensor Factors::convolve(const at::Tensor& image, const ConvolutionGeometry& geometry) const {
  const at::NoGradGuard no_grad;
  const at::Tensor x = image.movedim(-1, 1);
  if (geometry.groups == 1) {
    const at::Tensor thin = down_->convolve(x, {}, geometry, /*channels_last=*/true);
    return up_->multiply(thin.movedim(1, -1), {0, up_->rows()}, {});
  }
  // Each group would need the lower factor for itself, which saves no work.
  std::vector<int64_t> shape = down_->shape();
  shape[0] = up_->rows();
  const at::Tensor weight = from_matrix(gather(at::arange(shape[0])), shape, down_->axes());
  return at::convolution(x, weight, {}, geometry.stride, geometry.padding, geometry.dilation,
                         /*transposed=*/false, {0}, geometry.groups)
      .movedim(1, -1)
      .contiguous();
}

}  // namespace torchsmash
