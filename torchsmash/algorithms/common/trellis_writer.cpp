#include "torchsmash/algorithms/common/trellis_writer.h"

#include <ATen/ATen.h>

#include <cmath>

#include "torchsmash/device/cpu_kernels.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/trellis.h"

namespace torchsmash {
namespace {

using kernels::kTrellisRows;

/// Tables for a normal distribution. They come from Lloyd's algorithm with the trellis search in
/// the place of rounding, as the best of some fifty random starts.
struct TrainedTrellis {
  kernels::Trellis trellis;
  double deviation;  ///< Of that distribution, in levels.
  double noise;      ///< The mean squared error, relative to its variance.
};

/// For 2 to 5 bits.
constexpr std::array<TrainedTrellis, 4> kTrained = {{
    {{{-6, 4, -24, -14}, {7, 20, 0, 13}}, 11.6, 0.0796},
    {{{-18, -2, -11, -22, -31, -7, 6, -14}, {12, 9, 19, 1, 16, 6, 13, 24}}, 11.0, 0.0200},
    {{{-24, -7, -21, -15, -12, 2, -5, -19, -3, -17, -1, -13, -10, 9, -31, -9},
      {11, 4, 7, 0, 12, 14, 6, 18, 10, 9, 11, 22, 13, 8, 16, 13}},
     9.45,
     0.00505},
    {{{20, 9, 11, 23, 0, 5, 44, 17, -1, 3, -3, 30, 1, 14, -4, 7},
      {4, 4, 8, 8, 19, 2, 3, 6, 0, 6, 12, 5, 6, 4, 1, 10}},
     17.8,
     0.00148},
}};

/// Starts from the scale for a normal distribution, and raises it while that saves more error on
/// outliers, which are clipped, than it adds to the other values.
float trellis_scale(std::span<const float> values, const TrainedTrellis& trained, double growth) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  const auto count = static_cast<double>(values.size());
  // Few states lead to the outermost levels.
  const double reach =
      0.9 * (std::ranges::max(trained.trellis.mixed) + std::ranges::max(trained.trellis.previous));
  const auto error_at = [&](double scale) {
    double error = count * trained.noise * std::pow(scale * trained.deviation, 2);
    for (const double value : values) {
      const double clipped = std::max(0.0, std::abs(value) - reach * scale);
      error += clipped * clipped;
    }
    return error;
  };
  constexpr double kStep = 1.07;
  double scale = std::sqrt(growth * squares / count) / trained.deviation;
  for (double error = error_at(scale);; scale *= kStep) {
    const double next = error_at(scale * kStep);
    if (!std::isless(next, error)) return static_cast<float>(scale);
    error = next;
  }
}

at::Tensor trellis_scales(const at::Tensor& matrix, int64_t group_size,
                          const TrainedTrellis& trained, double growth) {
  const int64_t columns = matrix.size(1);
  const at::Tensor scales =
      at::empty({matrix.size(0), kernels::divide_up(columns, group_size)}, at::kFloat);
  for_rows(matrix.size(0), columns, [&](int64_t row, int64_t end) {
    for (auto* scale = row_of<float>(scales, row); row < end; ++row) {
      const float* const values = row_of<float>(matrix, row);
      for (int64_t first = 0; first < columns; first += group_size) {
        *scale++ = trellis_scale({values + first, values + std::min(first + group_size, columns)},
                                 trained, growth);
      }
    }
  });
  return scales.to(scale_type(scales, Grid::kTrellis));
}

/// The search moves error from costly rows to their cheap neighbours. It goes only part of the way,
/// as other data will have other costs.
at::Tensor trellis_costs(const at::Tensor& scales, const at::Tensor& importance) {
  constexpr double kTrust = 0.75;
  constexpr double kMostOverTypical = 8;
  at::Tensor costs = scales.gt(0).to(at::kFloat);
  if (!importance.defined()) return costs;
  const at::Tensor logs = kTrust * (importance.log() + 2 * scales.log());
  for (int64_t first = 0; first < scales.size(1); first += kTrellisRows) {
    const at::Tensor run = logs.slice(1, first, first + kTrellisRows);
    const at::Tensor typical = run.nan_to_num(NAN, NAN, NAN).nanmean(1, /*keepdim=*/true);
    costs.slice(1, first, first + kTrellisRows) *=
        (run - typical).exp().nan_to_num(1).clamp(1 / kMostOverTypical, kMostOverTypical);
  }
  return costs;
}

}  // namespace

TrellisWriter::TrellisWriter(const at::Tensor& matrix, const QuantScheme& format,
                             const at::Tensor& importance, double feedback)
    : outline_{.shape = matrix.sizes().vec(),
               .axes = {0, 1},
               .bits = format.bits,
               .group_size = std::min(format.group_size, matrix.size(1)),
               .codec = kTrellisCodec},
      codes_(at::zeros({matrix.size(1), matrix.size(0)}, at::kByte)) {
  check_trellis_bits(format.bits);
  constexpr double kMaxGrowth = 1.5;
  const TrainedTrellis& trained = kTrained.at(format.bits - 2);
  trellis_ = trained.trellis;
  outline_.codebook = codebook_of(trellis_, format.bits);
  outline_.scales = trellis_scales(matrix, outline_.group_size, trained,
                                   std::min(kMaxGrowth, 1 + feedback * trained.noise));
  scales_ = outline_.scales.to(at::kFloat).t().contiguous();
  costs_ = trellis_costs(scales_, importance).contiguous();
}

void TrellisWriter::for_each_run(c10::function_ref<void(kernels::Range)> visit) const {
  const int64_t rows = outline_.rows();
  for_rows(kernels::divide_up(rows, kTrellisRows), kGrain, [&](int64_t run, int64_t end) {
    for (; run < end; ++run) visit({run * kTrellisRows, std::min((run + 1) * kTrellisRows, rows)});
  });
}

void TrellisWriter::put(kernels::Range run, int64_t column, std::span<float> values) {
  const int bits = outline_.bits;
  const int64_t group = column / outline_.group_size;
  const float* const scales = row_of<float>(scales_, group) + run.begin;
  // A value far beyond the levels would drown the others' errors in the search's sums.
  const auto limit = static_cast<float>(2 * kernels::trellis_center(bits));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = scales[i] > 0 ? std::min(limit, std::max(-limit, values[i] / scales[i])) : 0;
  thread_local std::vector<float> scratch;
  scratch.resize(kernels::trellis_scratch_floats(bits));
  uint8_t* const codes = row_of<uint8_t>(codes_, column) + run.begin;
  active_kernels().search_trellis(trellis_, bits, values, row_of<float>(costs_, group) + run.begin,
                                  scratch.data(), codes);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const auto above = [&](int lag) { return i < lag ? 0U : codes[i - lag]; };
    const int level = trellis_.level(codes[i] ^ above(kernels::trellis_lag(bits)), above(1));
    values[i] = scales[i] * static_cast<float>(level);
  }
}

CompressedWeight TrellisWriter::finish() const {
  CompressedWeight weight = outline_;
  weight.values = pack_rows(codes_.t().contiguous(), weight.bits);
  return weight;
}

CompressedWeight quantize_with_trellis(const at::Tensor& matrix, const QuantScheme& format) {
  const at::Tensor floats = matrix.to(at::kFloat).contiguous();
  const float* const all = floats.data_ptr<float>();
  const int64_t columns = floats.size(1);
  TrellisWriter writer(floats, format);
  writer.for_each_run([&](kernels::Range run) {
    std::vector<float> values(run.end - run.begin);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = run.begin; row < run.end; ++row)
        values[row - run.begin] = all[row * columns + column];
      writer.put(run, column, values);
    }
  });
  return writer.finish();
}

}  // namespace torchsmash
