#include "torchsmash/weights/packed/cpu_static.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <cstring>
#include <numeric>

#include "torchsmash/base/parallel.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_windows.h"
#include "torchsmash/weights/packed/grid.h"
#include "torchsmash/weights/packed/output_memory.h"
#include "torchsmash/weights/packed/thread_scratch.h"

namespace torchsmash {
namespace {

using kernels::divide_up;

/// Short runs of codes are copied in whole pieces of this size, which may pass their ends.
constexpr int64_t kCodePiece = 32;

void copy_codes(const uint8_t* from, int64_t count, uint8_t* to) {
#pragma GCC unroll 1
  for (int64_t i = 0; i < count; i += kCodePiece) {
    std::memcpy(to + i, from + i, kCodePiece);
    asm("");  // Keeps the loop from becoming a call.
  }
}

/// Returns how many tiles stay in the L2 cache.
int64_t tiles_in_cache(const kernels::PanelLayout& layout) {
  constexpr int64_t kBytes = 128 << 10;
  return std::max<int64_t>(1, kBytes / kernels::kStaticTileRows / layout.padded_columns());
}

/// Runs the static GEMM in the calling thread.
void multiply_here(const kernels::Panels& weight, const kernels::StaticInputs& inputs,
                   const kernels::Output& out) {
  thread_local ThreadScratch tiles;
  const int64_t bytes = tiles_in_cache(weight.layout) * static_tile_bytes(weight.layout);
  active_kernels().matmul_static(weight, inputs, out, {tiles.take<std::byte>(bytes)});
}

/// Gives each thread one rectangle of the output, and calls `work(inputs, part)` for it. A thread
/// unpacks all its rows of the weight, so few inputs are better split by rows.
template <typename Work>
void share_output(int64_t count, int64_t columns, const kernels::Output& out, const Work& work) {
  constexpr int64_t kMacsPerThread = 1 << 19;
  constexpr int64_t kUnpackingInInputs = 16;
  constexpr int64_t kReadingInRows = 16;
  constexpr int64_t kUnit = 16;  // In rows: a whole vector on any CPU.
  const int64_t rows = out.rows.end - out.rows.begin;
  const int64_t threads =
      at::in_parallel_region()
          ? 1
          : std::clamp<int64_t>(count * rows * columns / kMacsPerThread, 1, at::get_num_threads());
  if (threads == 1) return work(Range{0, count}, out);
  const int64_t units = divide_up(rows, kUnit);
  const auto cost = [&](int64_t across) {
    return (std::min(rows, divide_up(units, across) * kUnit) + kReadingInRows) *
           (divide_up(count, threads / across) + kUnpackingInInputs);
  };
  int64_t across = 1;
  for (int64_t tried = 2; tried <= std::min(threads, units); ++tried)
    across = cost(tried) < cost(across) ? tried : across;
  const int64_t down = std::min(count, threads / across);
  parallel_for(0, across * down, 1, [&](int64_t part, int64_t end) {
    for (; part < end; ++part) {
      const auto row = [&](int64_t i) {
        return std::min(out.rows.end, out.rows.begin + units * i / across * kUnit);
      };
      const Range inputs = {count * (part / across) / down, count * (part / across + 1) / down};
      work(inputs, out.narrowed({row(part % across), row(part % across + 1)}, inputs.begin));
    }
  });
}

kernels::StaticInputs in_range_of(const CpuMatmul& matmul, kernels::StaticInputs inputs) {
  inputs.step = matmul.range().step;
  inputs.zero_point = matmul.code_of_zero();
  return inputs;
}

void run_static(const CpuMatmul& matmul, const kernels::StaticInputs& inputs,
                const kernels::Output& out) {
  multiply_here(matmul.panels(), in_range_of(matmul, inputs), out);
}

at::Tensor padded_codes(const at::Tensor& codes, const Grid& grid, int zero_point) {
  const int64_t channels = codes.size(-1);
  const at::Tensor result = empty_codes({grid.pixels, channels});
  const uint8_t* const from = codes.data_ptr<uint8_t>();
  auto* const to = result.data_ptr<uint8_t>();
  const int64_t line_bytes = grid.width * channels;
  const auto clear = [&](int64_t pixel, int64_t end) {
    std::memset(to + pixel * channels, zero_point, (end - pixel) * channels);
  };
  for_rows(std::ssize(grid.lines), divide_up(line_bytes, 4), [&](int64_t line, int64_t end) {
    for (; line < end; ++line) {
      clear(line == 0 ? 0 : grid.lines[line - 1] + grid.width, grid.lines[line]);
      std::memcpy(to + grid.lines[line] * channels, from + line * line_bytes, line_bytes);
    }
  });
  clear(grid.lines.back() + grid.width, grid.pixels);
  return result;
}

/// Performs im2col, a few patches at a time. It serves images whose quads would straddle pixels.
void multiply_copies(const CpuMatmul& matmul, const uint8_t* image, std::span<const int64_t> starts,
                     std::span<const Range> runs, const kernels::Output& out) {
  const int64_t stride = kernels::round_up(matmul.panels().layout.columns, 4);
  const int64_t at_once = kernels::round_up(divide_up(32 << 10, stride), 4 * kernels::kStaticBatch);
  std::vector<uint8_t> patches(at_once * stride + kCodePiece);
  for (int64_t first = 0; first < std::ssize(starts); first += at_once) {
    const int64_t count = std::min(at_once, std::ssize(starts) - first);
    for (int64_t i = 0; i < count; ++i) {
      const uint8_t* const patch = image + starts[first + i];
      uint8_t* to = patches.data() + i * stride;
      for (const auto [begin, end] : runs) {
        copy_codes(patch + begin, end - begin, to);
        to += end - begin;
      }
    }
    run_static(matmul, {patches.data(), count, stride}, out.narrowed(out.rows, first));
  }
}

}  // namespace

at::Tensor empty_codes(at::IntArrayRef sizes) {
  at::Tensor codes = empty_output({c10::multiply_integers(sizes) + kCodePiece}, at::kByte);
  codes.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return codes;
}

bool StaticQuantizer::suits(const InputTransform& transform) {
  return transform.range.bits > 0 && transform.rotation == 0 && !transform.thresholds.defined();
}

StaticQuantizer::StaticQuantizer(const InputTransform& transform, int64_t channels)
    : StaticQuantizer(transform, Range{0, channels}) {
  transform.check_width(channels);
}

StaticQuantizer::StaticQuantizer(const InputTransform& transform, Range some)
    : range_(transform.range), factors_(some.end - some.begin, 1 / range_.step) {
  if (!transform.scales.defined()) return;
  const std::span scales(transform.scales.data_ptr<float>(), transform.scales.numel());
  auto scale = scales.begin() + some.begin % std::ssize(scales);
  for (auto factor = factors_.begin(); factor != factors_.end(); scale = scales.begin()) {
    const int64_t count = std::min(scales.end() - scale, factors_.end() - factor);
    factor = std::transform(scale, scale + count, factor, factor, std::multiplies());
  }
}

kernels::CodeOutput StaticQuantizer::output(uint8_t* codes) {
  return {codes, factors_.data(), range_.zero_point, (1 << range_.bits) - 1, &has_nan_};
}

std::vector<float> StaticQuantizer::steps() const {
  std::vector<float> steps = factors_;
  for (float& step : steps) step = 1 / step;
  return steps;
}

at::Tensor StaticQuantizer::quantize(const at::Tensor& x) {
  // Narrow pixels are taken several at a time, so that they fill whole vectors.
  constexpr int64_t kUnit = 64;
  const int64_t channels = std::ssize(factors_);
  const int64_t width = channels < 4 * kUnit ? std::lcm(channels, kUnit) : channels;
  std::vector<float> factors;
  while (std::ssize(factors) < width)
    factors.insert(factors.end(), factors_.begin(), factors_.end());
  at::Tensor codes = empty_codes(x.sizes());
  kernels::Output out = {.rows = {0, width}, .stride = width};
  out.codes = output(codes.data_ptr<uint8_t>());
  out.codes.factors = factors.data();
  const float* const from = x.data_ptr<float>();
  const auto convert = [&](int64_t first, int64_t count, int64_t length) {
    active_kernels().apply_epilogue({from + first * width, width}, count,
                                    out.narrowed({0, length}, first));
  };
  for_rows(x.numel() / width, width / 2,
           [&](int64_t first, int64_t end) { convert(first, end - first, width); });
  if (x.numel() % width > 0) convert(x.numel() / width, 1, x.numel() % width);
  return codes;
}

at::Tensor StaticQuantizer::dequantize(const at::Tensor& codes) const {
  return codes.to(at::kFloat).sub_(range_.zero_point).mul_(at::tensor(steps()));
}

at::Tensor static_codes(const CpuMatmul& matmul, const InputTransform& transform,
                        const at::Tensor& x) {
  const bool is_direct = StaticQuantizer::suits(transform);
  StaticQuantizer quantizer(is_direct ? transform : InputTransform{.range = matmul.range()},
                            x.size(-1));
  at::Tensor codes =
      quantizer.quantize(is_direct || transform.is_identity() ? x : transform.apply(x));
  return quantizer.has_nan() ? at::Tensor() : codes;
}

void multiply_static(const kernels::Panels& weight, const kernels::StaticInputs& inputs,
                     const kernels::Output& out) {
  const auto multiply = [&](Range some, const kernels::Output& part) {
    kernels::StaticInputs own = inputs;
    own.x += some.begin * inputs.stride;
    own.count = some.end - some.begin;
    if (own.steps != nullptr) own.steps += some.begin;
    multiply_here(weight, own, part);
  };
  share_output(inputs.count, weight.layout.columns, out, multiply);
}

void multiply_codes(const CpuMatmul& matmul, const uint8_t* x, int64_t count,
                    const kernels::Output& out) {
  multiply_static(matmul.panels(), in_range_of(matmul, {x, count, matmul.panels().layout.columns}),
                  out);
}

PartialConvolution start_repeated_matmul(const CpuMatmul& matmul, const uint8_t* x) {
  const kernels::PanelLayout& layout = matmul.panels().layout;
  const int64_t needed = divide_up(layout.rows, kernels::kStaticTileRows);
  const int64_t tiles = std::min(needed, tiles_in_cache(layout));
  const at::Tensor memory = empty_output({tiles * static_tile_bytes(layout)}, at::kByte);
  return [=, &matmul, columns = layout.columns, are_filled = false](
             Range some, const kernels::Output& out) mutable {
    active_kernels().matmul_static(
        matmul.panels(),
        in_range_of(matmul, {x + some.begin * columns, some.end - some.begin, columns}), out,
        {{static_cast<std::byte*>(memory.data_ptr()), memory.nbytes()},
         std::exchange(are_filled, tiles == needed)});
  };
}

PartialConvolution start_static_convolution(const CpuConvolution& layer, const at::Tensor& codes) {
  const CpuMatmul& matmul = layer.matmul;
  const int64_t channels = codes.size(-1);
  if (layer.is_pointwise()) {
    return [&matmul, codes, channels](Range positions, const kernels::Output& out) {
      multiply_codes(matmul, codes.data_ptr<uint8_t>() + positions.begin * channels,
                     positions.end - positions.begin, out);
    };
  }
  Grid grid(codes.sizes(), layer.kernel(), layer.geometry);
  const at::Tensor image =
      grid.has_padding() ? padded_codes(codes, grid, matmul.range().zero_point) : codes;
  grid.scale_by(channels);
  const int64_t width = layer.shape[1];
  const std::vector<Range> runs = width % 4 == 0 ? std::vector<Range>() : grid.runs(width);
  if (runs.empty()) extend_places(grid.taps, width / 4, 4);
  return [=, &layer, grid = std::move(grid)](Range positions, const kernels::Output& out) {
    for (int64_t group = 0; group < layer.geometry.groups; ++group) {
      const uint8_t* const x = image.data_ptr<uint8_t>() + group * width;
      const auto multiply = [&](Range some, const kernels::Output& part) {
        const std::span starts(grid.starts.data() + positions.begin + some.begin,
                               some.end - some.begin);
        if (!runs.empty()) return multiply_copies(layer.matmul, x, starts, runs, part);
        run_static(layer.matmul, {x, std::ssize(starts), 0, starts.data(), grid.taps.data()}, part);
      };
      share_output(positions.end - positions.begin, layer.matmul.panels().layout.columns,
                   layer.group_of(out, group), multiply);
    }
  };
}

at::Tensor max_pool_codes(const at::Tensor& codes, at::IntArrayRef kernel,
                          const ConvolutionGeometry& geometry) {
  const int64_t channels = codes.size(-1);
  Grid grid(codes.sizes(), kernel, geometry);
  const at::Tensor image = grid.has_padding() ? padded_codes(codes, grid, 0) : codes;
  grid.scale_by(channels);
  at::Tensor result = empty_codes(window_sizes(codes.sizes(), kernel, geometry, channels));
  const uint8_t* const x = image.data_ptr<uint8_t>();
  auto* const y = result.data_ptr<uint8_t>();
  for_rows(std::ssize(grid.starts), channels, [&](int64_t first, int64_t end) {
    active_kernels().max_of_codes(x, std::span(grid.starts).subspan(first, end - first), grid.taps,
                                  channels, y + first * channels);
  });
  return result;
}

}  // namespace torchsmash
