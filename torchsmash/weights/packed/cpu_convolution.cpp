#include "torchsmash/weights/packed/cpu_convolution.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

using kernels::kPanelRows;

bool is_depthwise(at::IntArrayRef weight_shape, int64_t groups) {
  return groups > 1 && groups == weight_shape[0] && weight_shape[1] == 1 &&
         c10::multiply_integers(weight_shape.slice(2)) <= kernels::kMaxTaps;
}

/// Replaces each of `places` by `count` of them, from `first` after it and `step` apart.
void extend(std::vector<int64_t>& places, int64_t count, int64_t step, int64_t first = 0) {
  std::vector<int64_t> extended(places.size() * count);
  auto next = extended.begin();
  for (const int64_t place : places) {
    for (int64_t i = 0; i < count; ++i) *next++ = place + first + i * step;
  }
  places = std::move(extended);
}

/// The pixel offsets of a convolution in its padded image.
struct Grid {
  Grid(at::IntArrayRef image, at::IntArrayRef kernel, const ConvolutionGeometry& geometry)
      : width(image[kernel.size()]), output_sizes({image[0]}) {
    int64_t stride = 1;
    for (size_t axis = 0; axis < kernel.size(); ++axis)
      stride *= image[1 + axis] + 2 * geometry.padding[axis];
    pixels = image[0] * stride;
    extend(starts, image[0], stride);
    lines = starts;
    for (size_t axis = 0; axis < kernel.size(); ++axis) {
      const int64_t padded = image[1 + axis] + 2 * geometry.padding[axis];
      const int64_t reach = (kernel[axis] - 1) * geometry.dilation[axis] + 1;
      stride /= padded;
      output_sizes.push_back((padded - reach) / geometry.stride[axis] + 1);
      extend(starts, output_sizes.back(), geometry.stride[axis] * stride);
      extend(taps, kernel[axis], geometry.dilation[axis] * stride);
      extend(lines, axis + 1 < kernel.size() ? image[1 + axis] : 1, stride,
             geometry.padding[axis] * stride);
    }
  }

  bool has_padding() const { return pixels != std::ssize(lines) * width; }

  int64_t width;  ///< The unpadded length of a line, which runs along the last axis.
  int64_t pixels = 0;
  at::DimVector output_sizes;
  std::vector<int64_t> starts = {0};  ///< The first pixel of each output's patch.
  std::vector<int64_t> taps = {0};    ///< Offsets from the start of a patch.
  std::vector<int64_t> lines;         ///< Where each line of the image goes.
};

/// `image` with its padding. `convert(floats, to)` writes pixels, each in `pixel_bytes`.
template <typename Convert>
at::Tensor padded(const at::Tensor& image, const Grid& grid, int64_t pixel_bytes,
                  const Convert& convert) {
  constexpr int64_t kSpare = kPanelRows * sizeof(float);  // The depthwise kernel reads them.
  at::Tensor result = at::detail::empty_cpu({grid.pixels * pixel_bytes + kSpare}, at::kByte);
  auto* const to = static_cast<std::byte*>(result.data_ptr());
  std::memset(to + grid.pixels * pixel_bytes, 0, kSpare);
  std::vector<std::byte> blank(pixel_bytes);
  convert(std::vector<float>(image.size(-1)), blank.data());
  const auto clear = [&](int64_t pixel, int64_t end) {
    for (; pixel < end; ++pixel) std::ranges::copy(blank, to + pixel * pixel_bytes);
  };
  const float* const from = image.data_ptr<float>();
  const int64_t line_floats = grid.width * image.size(-1);
  for_rows(std::ssize(grid.lines), line_floats, [&](int64_t line, int64_t end) {
    for (; line < end; ++line) {
      clear(line == 0 ? 0 : grid.lines[line - 1] + grid.width, grid.lines[line]);
      convert(std::span(from + line * line_floats, line_floats),
              to + grid.lines[line] * pixel_bytes);
    }
  });
  clear(grid.lines.back() + grid.width, grid.pixels);
  return result;
}

at::Tensor padded_floats(const at::Tensor& image, const Grid& grid) {
  return padded(
      image, grid, image.size(-1) * int64_t{sizeof(float)},
      [](std::span<const float> x, std::byte* to) { std::memcpy(to, x.data(), x.size_bytes()); });
}

/// Performs im2col: copies one group's part of each patch out of a padded image.
class Im2col {
 public:
  Im2col(const at::Tensor& image, const Grid& grid, int64_t pixel_bytes, int64_t groups)
      : image_(static_cast<const std::byte*>(image.const_data_ptr())),
        grid_(grid),
        pixel_bytes_(pixel_bytes),
        group_bytes_(pixel_bytes / groups) {
    for (const int64_t tap : grid.taps) {
      const int64_t offset = tap * pixel_bytes;
      if (runs_.empty() || runs_.back().end != offset) runs_.push_back({offset, offset});
      runs_.back().end += group_bytes_;
    }
  }

  void copy(int64_t position, int64_t group, std::byte* to) const {
    const std::byte* const from =
        image_ + grid_.starts[position] * pixel_bytes_ + group * group_bytes_;
    for (const Range& run : runs_) to = std::copy(from + run.begin, from + run.end, to);
  }

 private:
  const std::byte* image_;
  const Grid& grid_;
  int64_t pixel_bytes_;
  int64_t group_bytes_;
  std::vector<Range> runs_;  ///< Byte ranges that are contiguous in the image.
};

/// Prepares float patches for the kernel, a few at a time. If only their ends are padded, the zeros
/// are inserted here, so that all their blocks are quantized in one call.
void prepare_patches(const CpuMatmul& matmul, const Im2col& patches, int64_t group, Range positions,
                     std::byte* prepared) {
  constexpr int64_t kAtOnce = 16;
  const kernels::PanelLayout& layout = matmul.panels().layout;
  const bool pads = matmul.quantizes_padded_inputs();
  const int64_t stride = pads ? layout.padded_columns() : layout.columns;
  std::vector<float> floats(std::min(kAtOnce, positions.end - positions.begin) * stride);
  for (int64_t first = positions.begin; first < positions.end; first += kAtOnce) {
    const int64_t count = std::min(kAtOnce, positions.end - first);
    for (int64_t i = 0; i < count; ++i)
      patches.copy(first + i, group, reinterpret_cast<std::byte*>(&floats[i * stride]));
    std::byte* const to = prepared + (first - positions.begin) * matmul.input_bytes();
    if (pads) {
      matmul.quantize_blocks(std::span(floats).first(count * stride), to);
    } else {
      matmul.prepare(floats.data(), count, to);
    }
  }
}

/// Convolves by im2col and GEMM. If activation blocks lie within pixels, the image is quantized
/// once, and not once per tap.
void convolve_by_im2col(const CpuMatmul& matmul, const at::Tensor& image, const Grid& grid,
                        int64_t groups, const kernels::Output& out) {
  const kernels::PanelLayout& layout = matmul.panels().layout;
  const int64_t channels = image.size(-1);
  const bool quantizes_pixels = matmul.quantizes_inputs() && grid.taps.size() > 1 &&
                                channels / groups % layout.block() == 0 &&
                                layout.padded_columns() == layout.columns;
  const int64_t pixel_bytes = quantizes_pixels
                                  ? channels / layout.block() * rounded_block_bytes(layout)
                                  : channels * int64_t{sizeof(float)};
  const auto quantize = [&](std::span<const float> x, std::byte* to) {
    matmul.quantize_blocks(x, to);
  };
  const at::Tensor source = quantizes_pixels     ? padded(image, grid, pixel_bytes, quantize)
                            : grid.has_padding() ? padded_floats(image, grid)
                                                 : image;
  const Im2col patches(source, grid, pixel_bytes, groups);
  const int64_t rows = layout.rows / groups;
  const bool is_pointwise = groups == 1 && grid.taps.size() == 1 && !grid.has_padding() &&
                            std::ssize(grid.starts) == grid.pixels;
  for (int64_t group = 0; group < groups; ++group) {
    const auto fill = [&](Range positions, std::byte* prepared) {
      const int64_t count = positions.end - positions.begin;
      if (is_pointwise)
        return matmul.prepare(image.data_ptr<float>() + positions.begin * channels, count,
                              prepared);
      if (!quantizes_pixels) return prepare_patches(matmul, patches, group, positions, prepared);
      for (int64_t i = 0; i < count; ++i)
        patches.copy(positions.begin + i, group, prepared + i * matmul.input_bytes());
    };
    matmul.run(std::ssize(grid.starts), fill, out.narrowed({group * rows, (group + 1) * rows}));
  }
}

void convolve_depthwise(const kernels::Panels& panels, const at::Tensor& image, Grid grid,
                        const kernels::Output& out) {
  const at::Tensor source = padded_floats(image, grid);
  for (auto* places : {&grid.starts, &grid.taps}) {
    for (int64_t& place : *places) place *= image.size(-1);
  }
  // The kernel takes all its positions through each panel, so they should stay in the L2 cache.
  const int64_t pass = std::max<int64_t>(256, kGrain / out.stride);
  for_rows(std::ssize(grid.starts), out.stride * std::ssize(grid.taps),
           [&](int64_t first, int64_t end) {
             for (; first < end; first += pass) {
               const kernels::Windows patches = {
                   static_cast<const float*>(source.const_data_ptr()),
                   std::span(grid.starts).subspan(first, std::min(pass, end - first)), grid.taps};
               active_kernels().depthwise(panels, patches, out.narrowed(out.rows, first));
             }
           });
}

/// Each sample of the contiguous `x`, seen as a matrix with so many rows, transposed.
at::Tensor transposed(const at::Tensor& x, int64_t rows, at::IntArrayRef sizes) {
  constexpr int64_t kTile = 64;
  at::Tensor result = empty_output(sizes);
  const int64_t columns = x.numel() / x.size(0) / rows;
  const int64_t across = kernels::divide_up(columns, kTile);
  const int64_t tiles = across * kernels::divide_up(rows, kTile);
  const float* const from = x.data_ptr<float>();
  auto* const to = result.data_ptr<float>();
  for_rows(x.size(0) * tiles, kTile * kTile, [&](int64_t tile, int64_t end) {
    for (; tile < end; ++tile) {
      const int64_t sample = tile / tiles * rows * columns;
      const int64_t row = tile % tiles / across * kTile;
      const int64_t column = tile % across * kTile;
      active_kernels().transpose(from + sample + row * columns + column, columns,
                                 std::min(kTile, rows - row), std::min(kTile, columns - column),
                                 to + sample + column * rows + row, rows);
    }
  });
  return result;
}

}  // namespace

bool suits_cpu_kernels(at::IntArrayRef weight_shape, int64_t groups) {
  return groups == 1 || is_depthwise(weight_shape, groups) ||
         weight_shape[0] / groups >= kPanelRows / 2;
}

bool runs_depthwise(const kernels::PanelLayout& layout, at::IntArrayRef weight_shape,
                    int64_t groups) {
  return is_depthwise(weight_shape, groups) && layout.padded_columns() <= kernels::kMaxTaps;
}

at::Tensor convolve_on_cpu(const CpuMatmul& matmul, at::IntArrayRef weight_shape,
                           const at::Tensor& image, const float* bias,
                           const ConvolutionGeometry& geometry) {
  Grid grid(image.sizes(), weight_shape.slice(2), geometry);
  const int64_t rows = weight_shape[0];
  grid.output_sizes.push_back(rows);
  at::Tensor y = empty_output(grid.output_sizes);
  const kernels::Output out = {{0, rows}, bias, y.data_ptr<float>(), rows};
  if (runs_depthwise(matmul.panels().layout, weight_shape, geometry.groups)) {
    convolve_depthwise(matmul.panels(), image, std::move(grid), out);
  } else {
    convolve_by_im2col(matmul, image, grid, geometry.groups, out);
  }
  return y;
}

at::Tensor to_channels_last(const at::Tensor& x) {
  const at::Tensor moved = x.movedim(1, -1);
  if (moved.is_contiguous() || !x.is_contiguous()) return moved.contiguous();
  return transposed(x, x.size(1), moved.sizes());
}

at::Tensor to_channels_first(const at::Tensor& x) {
  const at::Tensor moved = x.movedim(-1, 1);
  if (moved.is_contiguous() || !x.is_contiguous()) return moved.contiguous();
  return transposed(x, x.numel() / x.size(0) / x.size(-1), moved.sizes());
}

}  // namespace torchsmash
