#include "torchsmash/weights/packed/grid.h"

namespace torchsmash {

void extend_places(std::vector<int64_t>& places, int64_t count, int64_t step, int64_t first) {
  std::vector<int64_t> extended(places.size() * count);
  auto next = extended.begin();
  for (const int64_t place : places) {
    for (int64_t i = 0; i < count; ++i) *next++ = place + first + i * step;
  }
  places = std::move(extended);
}

Grid::Grid(at::IntArrayRef image, at::IntArrayRef kernel, const ConvolutionGeometry& geometry)
    : width(image[kernel.size()]) {
  int64_t stride = 1;
  for (size_t axis = 0; axis < kernel.size(); ++axis)
    stride *= geometry.padded(axis, image[1 + axis]);
  pixels = image[0] * stride;
  extend_places(starts, image[0], stride);
  lines = starts;
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const int64_t padded = geometry.padded(axis, image[1 + axis]);
    const int64_t reach = (kernel[axis] - 1) * geometry.dilation[axis] + 1;
    stride /= padded;
    extend_places(starts, (padded - reach) / geometry.stride[axis] + 1,
                  geometry.stride[axis] * stride);
    extend_places(taps, kernel[axis], geometry.dilation[axis] * stride);
    extend_places(lines, axis + 1 < kernel.size() ? image[1 + axis] : 1, stride,
                  geometry.padding[axis] * stride);
  }
}

void Grid::scale_by(int64_t units) {
  for (auto* places : {&starts, &taps}) {
    for (int64_t& place : *places) place *= units;
  }
}

std::vector<kernels::Range> Grid::runs(int64_t length) const {
  std::vector<kernels::Range> result;
  for (const int64_t tap : taps) {
    if (result.empty() || result.back().end != tap) result.push_back({tap, tap});
    result.back().end += length;
  }
  return result;
}

}  // namespace torchsmash
