#pragma once

#include <functional>
#include <optional>
#include <string>

#include "torchsmash/config/report.h"
#include "torchsmash/pipeline/weight_slot.h"

namespace torchsmash {

/// Returns the bits per element that the weight's quantizer will store, with scales and without
/// pruning. Returns nothing unless the quantizer writes integer codes.
std::optional<double> expected_bits(const WeightSlot& slot);

/// Receives a weight's rows from `first` on, in order. If row 0 comes again, the weight starts
/// over.
using WeightSink =
    std::function<void(const WeightSlot&, int64_t first, const CompressedWeight& piece)>;

/// One way to store a weight, and the report of it.
struct Attempt {
  WeightReport report;
  std::string remark;
  std::string advice;
  bool failed = false;  ///< `remark` says why.
  bool is_sparse = false;
  bool is_linear = true;  ///< As `PackedWeight::is_linear`.
  int bits = 0;
  CompressedWeight weight = {};  ///< Is set only if no sink took it.
};

/// Takes one weight through its algorithms, a block of rows at a time, and picks its sparse
/// encoding.
class WeightEncoder {
 public:
  /// Runs a pruner that needs no data. If `shared` is set, it gives the input scales and the static
  /// range. Both pointers may be null, and all three must outlive this.
  WeightEncoder(const WeightSlot& slot, const LayerInputs* inputs, const InputTransform* shared);

  /// If `quantizes` is false, it skips the quantizer and the algorithms that serve it, and keeps
  /// floats. `sink` may be null for a weight whose rows come all at once.
  Attempt encode_rows(bool quantizes, const WeightSink& sink) const;

 private:
  WeightWork start(const at::Tensor& values, int64_t first, bool quantizes) const;
  void apply_jobs(WeightWork& work, bool quantizes) const;

  const WeightSlot& slot_;
  const WeightRows& rows_;
  const LayerInputs* inputs_;
  const InputTransform* shared_;
  at::Tensor kept_;  ///< A bitmask; undefined unless some elements must stay zero.
};

}  // namespace torchsmash
