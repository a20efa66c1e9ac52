#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "torchsmash/weights/format/quantize.h"

namespace torchsmash {

/// The quantization parameters of one group. A code dequantizes to
/// `scale * (level - zero) + offset`, where the level is the code itself or its entry in the
/// codebook.
struct GroupLevels {
  float scale = 0;
  float zero = 0;
  float offset = 0;
};

/// Builds a `CompressedWeight` of any grid but a trellis, one element at a time, for algorithms
/// that choose the quantization parameters and the values themselves. Threads may write different
/// rows.
class CodeWriter {
 public:
  /// `matrix` gives the shape, and shows whether f16 can hold the scales.
  CodeWriter(const at::Tensor& matrix, const QuantScheme& format);

  int64_t group_size() const { return group_size_; }
  int64_t groups() const { return groups_; }

  /// Returns the min-max parameters, whose levels reach the group's extremes.
  GroupLevels spanning(std::span<const float> values) const;

  /// Searches `kTrials` clipping ranges for the least squared error, weighted by `importance`.
  GroupLevels search(std::span<const float> values, const float* importance) const;

  /// Rounds the scale and the offset to the type in which the file stores them.
  GroupLevels stored(GroupLevels levels) const;

  void set_levels(int64_t row, int64_t group, const GroupLevels& levels) {
    levels_[row * groups_ + group] = levels;
  }

  /// Stores the nearest code and returns its dequantized value. The group's levels must be set.
  float put(int64_t row, int64_t column, float value);

  CompressedWeight finish() const;

 private:
  static constexpr int kTrials = 36;
  using Trials = std::array<GroupLevels, kTrials>;

  GroupLevels between(float low, float high) const;
  GroupLevels reaching(float peak) const;
  Trials trials_for(std::span<const float> values) const;
  std::array<float, kTrials> errors_of(const Trials& trials, std::span<const float> values,
                                       const float* importance) const;
  uint8_t nearest_entry(float level) const;

  QuantScheme format_;
  const CodebookLevels* codebook_;
  int64_t columns_;
  int64_t group_size_;
  int64_t groups_;
  float lowest_;  ///< The lowest code.
  float highest_;
  bool has_half_scales_;
  /// The nearest entry to each of many even steps across the codebook.
  std::vector<float> snapped_;
  std::vector<GroupLevels> levels_;
  at::Tensor codes_;
  uint8_t* first_code_;
};

/// Quantizes each group of a float32 matrix with the parameters that
/// `choose(writer, values, column)` returns.
using ChooseLevels = std::function<GroupLevels(const CodeWriter&, std::span<const float>, int64_t)>;
CompressedWeight quantize_by_groups(const at::Tensor& matrix, const QuantScheme& format,
                                    const ChooseLevels& choose);

/// Quantizes with the clipping search of `CodeWriter::search`. `importance` has a float32 for each
/// column, or is undefined.
CompressedWeight quantize_with_clipping(const at::Tensor& matrix, const QuantScheme& format,
                                        const at::Tensor& importance = {});

}  // namespace torchsmash
