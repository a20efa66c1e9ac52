// Takes each weight through its algorithms and reports on it, wherever the weights come from.
#pragma once

#include <deque>
#include <vector>

#include "torchsmash/config/report.h"
#include "torchsmash/pipeline/journal.h"
#include "torchsmash/pipeline/shared_ranges.h"
#include "torchsmash/pipeline/weight_encoder.h"

namespace torchsmash {

/// Throws if `values`, of the parameter `name`, hold NaN, or with `must_be_finite` infinity.
void check_values(const std::string& name, const at::Tensor& values, bool must_be_finite);

class Pipeline {
 public:
  /// Assigns the algorithms to the weights. `rows` and the report's weights have an item for each
  /// of `layers`. `layers` and `report` must outlive this object.
  Pipeline(const SmashConfig& config, const std::vector<Layer>& layers,
           std::vector<WeightRows> rows, SmashReport& report, WeightSink sink,
           ProgressCallback progress);

  const std::vector<WeightSlot>& slots() const { return slots_; }

  /// Prepares the pruners, and compresses the weights that need no data. It must be called first.
  void compress_without_data();

  /// Compresses a weight whose rows come all at once. `first_reader` is as in `Calibrator::Ready`.
  void compress(size_t index, const LayerInputs& inputs, size_t first_reader, Journal& journal);

  /// Writes the slots' reports into the model's.
  void finish();
  void check_any_compressed() const;

 private:
  std::string progress_label() const;
  void compress_by(WeightSlot& slot, c10::function_ref<Attempt()> encode);
  void record(WeightSlot& slot, Attempt attempt);

  SmashReport& report_;
  WeightSink sink_;
  ProgressCallback progress_;
  bool strict_;
  std::deque<Job> jobs_;
  std::vector<WeightSlot> slots_;
  SharedRanges shared_ranges_;
  std::string label_;
  Progress done_;
};

}  // namespace torchsmash
