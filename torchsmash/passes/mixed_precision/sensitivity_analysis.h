#pragma once

#include "torchsmash/analysis/call_trace.h"
#include "torchsmash/base/progress.h"
#include "torchsmash/passes/mixed_precision/candidates.h"
#include "torchsmash/passes/mixed_precision/costs.h"
#include "torchsmash/pipeline/compress_weights.h"

namespace torchsmash {

/// The inputs of one mixed-precision search.
struct SearchInputs {
  Model model;
  const PendingModel& blank;  ///< The model before this search compresses it.
  const SmashConfig& config;
  Request request;
  DataModule data;  ///< Used for calibration and to measure losses.
  std::function<int64_t(const PendingModel&)> file_bytes;
  ProgressCallback progress;
};

/// Finds the cost and the loss of each candidate in each layer. A sketch is a quick compression by
/// algorithms that need no data, which has the same sizes as the real result.
class SensitivityAnalysis {
 public:
  /// `inputs` must outlive this object.
  explicit SensitivityAnalysis(const SearchInputs& inputs);

  /// Adds the costs of the formats with the fewest bits, which minimize everything but latency. For
  /// a small model it adds all formats.
  void price_smallest();

  /// Adds the costs of the remaining formats, and then all losses. Returns warnings.
  std::vector<std::string> complete(SearchReport& report);

  /// Whether sketches take next to no time.
  bool is_small() const;

  const Problem& problem() const { return problem_; }
  Plan plan_of(const Choice& choice) const;

  /// Returns nothing if the plan has an option that is not, or no longer, a candidate.
  std::optional<Choice> choice_of(const Plan& plan) const;

  /// Gives the weights of `blank` the sizes that they have under the plan.
  PendingModel sketch(PendingModel blank, Plan plan) const;

  /// Returns the layers whose formats differ between two choices, or all if `other` is empty.
  std::vector<size_t> differences(const Choice& choice, const Choice& other) const;

  /// Replaces some of the layers of `pending` by their sketches.
  void sketch_into(PendingModel& pending, const Choice& choice,
                   const std::vector<size_t>& layers) const;

  /// Gives sketched layers the errors and notes of the real algorithms, as a file holds them too.
  void borrow_notes(PendingModel& pending, const Choice& choice,
                    const std::vector<size_t>& layers) const;

  /// Returns whether a sketch is identical to the real result.
  bool is_sketch_exact() const;

  /// Measures the latency on the first batch.
  double milliseconds(const PendingModel& pending) const;

 private:
  /// What is known of one layer's option, besides its cost.
  struct OptionInfo {
    LayerChoice choice;
    double error = 0;  ///< The relative error without calibration.
    std::optional<std::pair<std::string, std::string>> notes = {};  ///< Its algorithms and remark.
  };

  /// Compresses `blank` by the plan, with algorithms that need no data.
  PendingModel without_data(PendingModel blank, Plan plan, Purpose purpose) const;

  void price(const LayerChoice& format);
  void add_option(size_t layer, const OptionInfo& info, const Cost& cost);
  std::vector<LayerChoice> anchors(bool all) const;
  void measure(const LayerChoice& anchor, bool stands_for_others, const DataModule& calibration,
               const DataModule& held_out, std::optional<int64_t> class_axis);
  std::vector<std::string> drop_unscored();
  void guess_unseen(std::vector<std::string>& warnings);

  /// Moves the costs of each layer that must follow another to that leader's options.
  void merge_followers();

  const SearchInputs& inputs_;
  bool times_layers_;
  Candidates candidates_;
  SmashConfig sketch_config_;
  CallTrace trace_;
  KernelTimes times_;
  size_t priced_ = 0;
  Problem problem_;
  std::vector<std::vector<OptionInfo>>
      options_;  ///< Parallels `Problem::layers`, but is empty for a layer that is not searched.
  std::vector<std::vector<LayerChoice>> measured_;
  std::vector<size_t> leaders_;  ///< For each layer, the one whose option it takes.
};

}  // namespace torchsmash
