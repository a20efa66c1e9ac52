#pragma once

#include "kernels/cpu/panels.h"
#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// Replaces each of `places` by `count` of them, from `first` after it and `step` apart.
void extend_places(std::vector<int64_t>& places, int64_t count, int64_t step, int64_t first = 0);

/// The pixel offsets of a convolution in its padded, channels-last image.
struct Grid {
  Grid(at::IntArrayRef image, at::IntArrayRef kernel, const ConvolutionGeometry& geometry);

  bool has_padding() const { return pixels != std::ssize(lines) * width; }

  /// Counts `starts` and `taps` in a unit of which a pixel has so many.
  void scale_by(int64_t units);

  /// Returns the ranges that a patch reads, if each tap takes `length` units. Ranges that touch are
  /// merged.
  std::vector<kernels::Range> runs(int64_t length) const;

  int64_t width;  ///< The unpadded length of a line, which runs along the last axis.
  int64_t pixels = 0;

  std::vector<int64_t> starts = {0};  ///< The first pixel of each output's patch.
  std::vector<int64_t> taps = {0};    ///< Offsets from the start of a patch.
  std::vector<int64_t> lines;         ///< Where each line of the image goes.
};

}  // namespace torchsmash
