#include "torchsmash/weights/packed/cpu_convolution.h"

#include <ATen/ATen.h>

#include <cstring>

#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_static.h"
#include "torchsmash/weights/packed/cpu_windows.h"
#include "torchsmash/weights/packed/grid.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

using kernels::kPanelRows;

/// Returns `image`, transformed and padded. `convert(floats, to)` writes pixels, each in
/// `pixel_bytes`.
template <typename Convert>
at::Tensor padded(const at::Tensor& image, const InputTransform& transform, const Grid& grid,
                  int64_t pixel_bytes, const Convert& convert) {
  at::Tensor result = empty_output({grid.pixels * pixel_bytes}, at::kByte);
  auto* const to = static_cast<std::byte*>(result.data_ptr());
  const int64_t channels = image.size(-1);
  std::vector<std::byte> blank(pixel_bytes);
  convert(std::vector<float>(channels), blank.data());
  const auto clear = [&](int64_t pixel, int64_t end) {
    for (; pixel < end; ++pixel) std::ranges::copy(blank, to + pixel * pixel_bytes);
  };
  const float* const from = image.data_ptr<float>();
  const int64_t line_floats = grid.width * channels;
  // Converting a float costs several times as much as copying it.
  for_rows(std::ssize(grid.lines), 2 * line_floats, [&](int64_t line, int64_t end) {
    std::vector<float> transformed(transform.is_identity() ? 0 : line_floats);
    for (; line < end; ++line) {
      clear(line == 0 ? 0 : grid.lines[line - 1] + grid.width, grid.lines[line]);
      const float* x = from + line * line_floats;
      if (!transformed.empty())
        transform.apply(std::exchange(x, transformed.data()), grid.width, channels,
                        transformed.data());
      convert(std::span(x, line_floats), to + grid.lines[line] * pixel_bytes);
    }
  });
  clear(grid.lines.back() + grid.width, grid.pixels);
  return result;
}

/// Copies a short run without a call, in pieces of which the last may overlap.
std::byte* copy_run(const std::byte* from, int64_t bytes, std::byte* to) {
  constexpr int64_t kPiece = 32;
  if (bytes < kPiece || bytes > 3 * kPiece) return std::copy_n(from, bytes, to);
  for (const int64_t at : {int64_t{0}, (bytes - kPiece) / 2, bytes - kPiece})
    std::memcpy(to + at, from + at, kPiece);
  return to + bytes;
}

/// Performs im2col: copies one group's part of each patch out of a padded image.
class Im2col {
 public:
  Im2col(const at::Tensor& image, Grid grid, int64_t pixel_bytes, int64_t groups)
      : image_(static_cast<const std::byte*>(image.const_data_ptr())),
        group_bytes_(pixel_bytes / groups) {
    grid.scale_by(pixel_bytes);
    runs_ = grid.runs(group_bytes_);
    starts_ = std::move(grid.starts);
  }

  void copy(int64_t position, int64_t group, std::byte* to) const {
    const std::byte* const from = image_ + starts_[position] + group * group_bytes_;
    for (const Range& run : runs_) to = copy_run(from + run.begin, run.end - run.begin, to);
  }

 private:
  const std::byte* image_;
  std::vector<int64_t> starts_;
  int64_t group_bytes_;
  std::vector<Range> runs_;  ///< Byte ranges that are contiguous in the image.
};

/// Prepares float patches for the kernel, a few at a time. If only their ends are padded, the zeros
/// are inserted here, so that all their blocks are quantized in one call.
void prepare_patches(const CpuMatmul& matmul, const Im2col& patches, int64_t group, Range positions,
                     std::byte* prepared) {
  constexpr int64_t kAtOnce = 16;
  const kernels::PanelLayout& layout = matmul.panels().layout;
  if (!matmul.quantizes_inputs() && layout.groups() == 1 &&
      layout.padded_columns() - layout.columns < kernels::kShortBlock) {
    constexpr int64_t kLast = kernels::kShortBlock * sizeof(float);
    const int64_t bytes = layout.padded_columns() * int64_t{sizeof(float)};
    for (int64_t i = positions.begin; i < positions.end; ++i, prepared += matmul.input_bytes()) {
      std::memset(prepared + bytes - kLast, 0, kLast);
      patches.copy(i, group, prepared);
    }
    return;
  }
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

/// Convolves with a kernel of one tap and no padding, whose inputs are whole pixels.
PartialConvolution strided_pixels(const CpuConvolution& layer, const at::Tensor& image, Grid grid) {
  return [&layer, image, starts = std::move(grid.starts)](Range all, const kernels::Output& out) {
    const float* const x = image.data_ptr<float>();
    const auto fill = [&](Range some, std::byte* prepared) {
      for (int64_t i = some.begin; i < some.end; ++i, prepared += layer.matmul.input_bytes())
        layer.matmul.prepare(layer.transform, x + starts[all.begin + i] * layer.shape[1], 1,
                             prepared);
    };
    layer.matmul.run(all.end - all.begin, fill, out);
  };
}

/// Quantizes the image once, and lets the kernel read each patch in place. Activation blocks must
/// lie within pixels.
PartialConvolution indirect(const CpuConvolution& layer, const at::Tensor& image, Grid grid) {
  const CpuMatmul& matmul = layer.matmul;
  const int64_t groups = layer.geometry.groups;
  const int64_t pixel_blocks = image.size(-1) / matmul.panels().layout.block();
  const int64_t pixel_bytes = pixel_blocks * rounded_block_bytes(matmul.panels().layout);
  const at::Tensor source =
      padded(image, layer.transform, grid, pixel_bytes,
             [&](std::span<const float> x, std::byte* to) { matmul.quantize_blocks(x, to); });
  grid.scale_by(pixel_blocks);
  extend_places(grid.taps, pixel_blocks / groups, 1);
  return [=, &layer, &matmul, grid = std::move(grid)](Range positions, const kernels::Output& out) {
    const auto* const x = static_cast<const std::byte*>(source.const_data_ptr());
    for (int64_t group = 0; group < groups; ++group) {
      matmul.run({.x = x + group * (pixel_bytes / groups),
                  .count = positions.end - positions.begin,
                  .starts = grid.starts.data() + positions.begin,
                  .blocks = grid.taps.data()},
                 layer.group_of(out, group));
    }
  };
}

at::Tensor padded_floats(const at::Tensor& image, const InputTransform& transform,
                         const Grid& grid) {
  if (!grid.has_padding() && transform.is_identity()) return image;
  const auto copy = [](std::span<const float> x, std::byte* to) {
    std::memcpy(to, x.data(), x.size_bytes());
  };
  return padded(image, transform, grid, image.size(-1) * int64_t{sizeof(float)}, copy);
}

/// Whether the layer multiplies floats, by a weight that stays in the L1 cache once it is decoded.
bool suits_direct(const CpuConvolution& layer, const at::Tensor& image) {
  constexpr int64_t kMaxColumns = 64;
  constexpr int64_t kMaxElements = 6144;
  constexpr int64_t kMinPixels = 64;
  const kernels::PanelLayout& layout = layer.matmul.panels().layout;
  if (layer.geometry.groups > 1) {
    return layer.matmul.range().bits == 0 &&
           has_narrow_groups(layer.shape, layer.geometry.groups) &&
           layout.padded_columns() <= kernels::kMaxDecodedColumns;
  }
  return !layer.matmul.quantizes_inputs() && layout.padded_columns() <= kMaxColumns &&
         layout.rows * layout.columns <= kMaxElements &&
         image.numel() >= kMinPixels * image.size(-1);
}

PartialConvolution direct(const CpuConvolution& layer, const at::Tensor& image) {
  Grid grid(image.sizes(), layer.kernel(), layer.geometry);
  const at::Tensor source = padded_floats(image, layer.transform, grid);
  grid.scale_by(image.size(-1));
  extend_places(grid.taps, layer.shape[1], 1);
  kernels::FloatPatches patches = {static_cast<const float*>(source.const_data_ptr())};
  if (layer.geometry.groups > 1) {
    patches.group_rows = layer.shape[0] / layer.geometry.groups;
    patches.group_channels = layer.shape[1];
  }
  return [source, patches, taps = layer.taps(), grid = std::move(grid)](
             Range all, const kernels::Output& out) {
    const kernels::Rows<const float> columns = {taps.data_ptr<float>(), taps.size(1)};
    const int64_t cost = std::ssize(grid.taps) * columns.stride / 4;
    for_rows(all.end - all.begin, cost, [&](int64_t first, int64_t end) {
      kernels::FloatPatches some = patches;
      some.starts = std::span(grid.starts).subspan(all.begin + first, end - first);
      some.places = grid.taps;
      active_kernels().matmul_direct(columns, some, out.narrowed(out.rows, first));
    });
  };
}

PartialConvolution by_im2col(const CpuConvolution& layer, const at::Tensor& image, Grid grid) {
  const int64_t groups = layer.geometry.groups;
  const int64_t pixel_bytes = image.size(-1) * int64_t{sizeof(float)};
  const at::Tensor source = padded_floats(image, layer.transform, grid);
  return [&layer, groups, source, patches = Im2col(source, std::move(grid), pixel_bytes, groups)](
             Range all, const kernels::Output& out) {
    for (int64_t group = 0; group < groups; ++group) {
      const auto fill = [&](Range some, std::byte* prepared) {
        prepare_patches(layer.matmul, patches, group,
                        {all.begin + some.begin, all.begin + some.end}, prepared);
      };
      layer.matmul.run(all.end - all.begin, fill, layer.group_of(out, group));
    }
  };
}

/// Each sample of the contiguous `x`, seen as a matrix with so many rows, transposed.
at::Tensor transposed(const at::Tensor& x, int64_t rows, at::IntArrayRef sizes) {
  constexpr int64_t kTile = 64;
  at::Tensor result = empty_output(sizes);
  const int64_t columns = x.numel() / x.size(0) / rows;
  const int64_t width = kTile * (kTile / std::min(kTile, rows));
  const int64_t across = kernels::divide_up(columns, width);
  const int64_t tiles = across * kernels::divide_up(rows, kTile);
  const float* const from = x.data_ptr<float>();
  auto* const to = result.data_ptr<float>();
  for_rows(x.size(0) * tiles, kTile * kTile, [&](int64_t tile, int64_t end) {
    for (; tile < end; ++tile) {
      const int64_t sample = tile / tiles * rows * columns;
      const int64_t row = tile % tiles / across * kTile;
      const int64_t column = tile % across * width;
      active_kernels().transpose(from + sample + row * columns + column, columns,
                                 std::min(kTile, rows - row), std::min(width, columns - column),
                                 to + sample + column * rows + row, rows);
    }
  });
  return result;
}

}  // namespace

bool is_depthwise(at::IntArrayRef weight_shape, int64_t groups) {
  return groups > 1 && groups == weight_shape[0] && weight_shape[1] == 1 &&
         c10::multiply_integers(weight_shape.slice(2)) <= kernels::kMaxTaps;
}

bool has_narrow_groups(at::IntArrayRef weight_shape, int64_t groups) {
  return groups > 1 && weight_shape[0] / groups < kPanelRows &&
         c10::multiply_integers(weight_shape.slice(1)) <= kernels::kMaxDecodedColumns;
}

bool suits_cpu_kernels(at::IntArrayRef weight_shape, int64_t groups) {
  return groups == 1 || is_depthwise(weight_shape, groups) ||
         weight_shape[0] / groups >= (has_narrow_groups(weight_shape, groups) ? 4 : kPanelRows / 2);
}

bool runs_depthwise(const kernels::PanelLayout& layout, at::IntArrayRef weight_shape,
                    int64_t groups) {
  return is_depthwise(weight_shape, groups) && layout.padded_columns() <= kernels::kMaxTaps;
}

bool CpuConvolution::is_pointwise() const {
  return geometry.groups == 1 && c10::multiply_integers(kernel()) == 1 &&
         c10::multiply_integers(geometry.stride) == 1 && c10::sum_integers(geometry.padding) == 0 &&
         geometry.overhang.empty();
}

kernels::Output CpuConvolution::group_of(const kernels::Output& all, int64_t group) const {
  const int64_t rows = all.rows.end / geometry.groups;
  return all.narrowed({group * rows, (group + 1) * rows});
}

at::Tensor CpuConvolution::taps() const {
  const int64_t columns = matmul.panels().layout.columns;
  at::Tensor values = empty_output({columns + kernels::divide_up(kPanelRows, shape[0]), shape[0]});
  std::fill_n(row_of<float>(values, columns), kPanelRows, 0.0F);
  active_kernels().decode_taps(matmul.panels(), values.data_ptr<float>());
  return values;
}

PartialConvolution start_convolution(const CpuConvolution& layer, const at::Tensor& image) {
  layer.transform.check_width(image.size(-1));
  if (layer.matmul.is_static()) {
    const at::Tensor codes =
        image.is_floating_point() ? static_codes(layer.matmul, layer.transform, image) : image;
    if (codes.defined()) return start_static_convolution(layer, codes);
  }
  if (suits_direct(layer, image)) return direct(layer, image);
  if (layer.is_pointwise()) {
    return [&layer, image](Range positions, const kernels::Output& out) {
      layer.matmul.run(layer.transform, image.data_ptr<float>() + positions.begin * layer.shape[1],
                       positions.end - positions.begin, out);
    };
  }
  const kernels::PanelLayout& layout = layer.matmul.panels().layout;
  Grid grid(image.sizes(), layer.kernel(), layer.geometry);
  if (layer.geometry.groups == 1 && grid.taps.size() == 1 && !grid.has_padding())
    return strided_pixels(layer, image, std::move(grid));
  if (layer.matmul.quantizes_inputs() && layer.shape[1] % layout.block() == 0 &&
      layout.padded_columns() == layout.columns)
    return indirect(layer, image, std::move(grid));
  return by_im2col(layer, image, std::move(grid));
}

void convolve_on_cpu(const CpuConvolution& layer, const at::Tensor& image) {
  if (layer.is_depthwise()) {
    return convolve_depthwise(layer.transform.is_identity() ? image : layer.transform.apply(image),
                              layer.taps().data_ptr<float>(), layer.kernel(), layer.geometry,
                              layer.out);
  }
  const at::DimVector sizes = window_sizes(image.sizes(), layer.kernel(), layer.geometry, 1);
  start_convolution(layer, image)({0, c10::multiply_integers(sizes)}, layer.out);
}

void convolve_gated(const CpuConvolution& layer, const at::Tensor& image,
                    const at::Tensor& factors) {
  constexpr int64_t kFloatsAtOnce = 4096;
  const int64_t channels = image.size(-1);
  layer.transform.check_width(channels);
  const int64_t step = kernels::divide_up(kFloatsAtOnce, channels);
  const auto fill = [&](Range some, std::byte* prepared) {
    const at::Tensor gated = empty_output({step, channels});
    auto* const floats = gated.data_ptr<float>();
    for (int64_t first = some.begin; first < some.end; first += step) {
      const int64_t count = std::min(step, some.end - first);
      scale_pixels(image, factors, {first, first + count},
                   {.rows = {0, channels}, .y = floats, .stride = channels});
      layer.matmul.prepare(layer.transform, floats, count,
                           prepared + (first - some.begin) * layer.matmul.input_bytes());
    }
  };
  layer.matmul.run(image.numel() / channels, fill, layer.out);
}

CpuConvolution CpuConvolution::of_floats(const at::Tensor& weight,
                                         const ConvolutionGeometry& geometry,
                                         const kernels::Output& out) {
  const at::Tensor matrix = to_channels_last(weight);
  const int64_t columns = weight.numel() / weight.size(0);
  const kernels::PanelLayout layout = {.cell = kernels::Cell::kFloat32,
                                       .rows = weight.size(0),
                                       .columns = columns,
                                       .group_size = columns};
  const at::Tensor memory = empty_output({layout.total_bytes()}, at::kByte);
  const kernels::Panels panels = {layout, static_cast<std::byte*>(memory.data_ptr())};
  std::memset(panels.data, 0, layout.total_bytes());
  for (int64_t row = 0; row < layout.rows; ++row)
    pack_row(panels, row, matrix.data_ptr<float>() + row * columns);
  return {CpuMatmul(panels, Activations::kFloat, {}),
          {},
          at::DimVector(weight.sizes()),
          geometry,
          out,
          memory};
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
