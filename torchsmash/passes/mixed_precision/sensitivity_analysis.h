#pragma once

#include "torchsmash/analysis/call_trace.h"
#include "torchsmash/passes/mixed_precision/candidates.h"
#include "torchsmash/passes/mixed_precision/kernel_times.h"
#include "torchsmash/passes/mixed_precision/search.h"
#include "torchsmash/pipeline/compress_weights.h"

namespace torchsmash {

/// Finds what each candidate costs and loses in each layer.
class SensitivityAnalysis {
 public:
  /// `data` is for calibration and for measuring. All must outlive this.
  SensitivityAnalysis(const SearchInputs& inputs, const Request& request, DataModule data);

  /// Adds the costs of the formats with the fewest bits, which hold the least of everything but
  /// time. For a small model it adds all.
  void price_smallest();

  /// Adds the others' costs, and then all losses. Returns warnings.
  std::vector<std::string> complete(SearchReport& report);

  /// Whether sketches take next to no time.
  bool is_small() const;

  const Problem& problem() const { return problem_; }
  Plan plan_of(const Choice& choice) const;

  /// Nothing if it has an option that is not, or no longer, a candidate.
  std::optional<Choice> choice_of(const Plan& plan) const;

  /// The plan through algorithms that need no data.
  PendingModel sketch(const Plan& plan) const;

  /// Replaces some of the layers of `pending` by their sketches.
  void sketch_into(PendingModel& pending, const Choice& choice,
                   const std::vector<size_t>& layers) const;

  /// Gives sketched layers the notes that the real algorithms leave, as a file holds them too.
  void borrow_notes(PendingModel& pending, const Choice& choice,
                    const std::vector<size_t>& layers) const;

  /// Whether a sketch is the very result.
  bool is_sketch_exact() const;

  /// Measured on the first batch.
  double milliseconds(const PendingModel& pending) const;

 private:
  /// What is known of one layer's option, besides its cost.
  struct Known {
    LayerChoice choice;
    double squared_error = 0;                                       ///< Of the sketched weight.
    std::optional<std::pair<std::string, std::string>> notes = {};  ///< Its algorithms and remark.
  };

  PendingModel sketch_of(PendingModel blank, Plan plan) const;
  void price(const LayerChoice& format);
  void add_option(size_t layer, const Known& known, const Cost& cost);
  std::vector<LayerChoice> anchors(bool all) const;
  void measure(const LayerChoice& anchor, bool stands_for_others, const DataModule& calibration,
               const std::vector<Batch>& batches, std::optional<int64_t> class_axis);
  std::vector<std::string> drop_unscored();
  void guess_unseen(std::vector<std::string>& warnings);

  const SearchInputs& inputs_;
  bool times_layers_;
  DataModule data_;
  Candidates candidates_;
  SmashConfig sketching_;
  CallTrace trace_;
  KernelTimes times_;
  size_t priced_ = 0;
  Problem problem_;
  std::vector<std::vector<Known>> known_;  ///< Like `Problem::layers`; empty if it is not searched.
  std::vector<std::vector<LayerChoice>> measured_;
};

}  // namespace torchsmash
