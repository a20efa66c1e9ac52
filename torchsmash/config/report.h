#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/config/plan.h"
#include "torchsmash/graph/role.h"

namespace torchsmash {

/// The report on one parameter or buffer.
struct WeightReport {
  std::string name;
  std::vector<std::string> tied;  ///< Its other names.
  std::vector<int64_t> shape;
  Role role = Role::kOther;

  std::string algorithm;  ///< Such as "magnitude+rtn"; empty if none was applied.
  std::string skipped;    ///< Why no algorithm was applied.
  std::string remark;     ///< A guess or a substitute that was made for it.
  std::string safeguard;  ///< What the default recipe did to protect the model's quality, and why.

  std::string format;  ///< Such as "q4_0", or "f32" if it is not compressed.
  std::string kernel;  ///< Such as "avx2/int8_w4"; "dense" if each call dequantizes it.

  int64_t original_bytes = 0;
  int64_t bytes = 0;           ///< In the file, with scales and all other parts.
  int64_t resident_bytes = 0;  ///< In memory, in the kernels' layout.

  int64_t fused_calls = 0;      ///< Uses so far that ran on the packed weight.
  int64_t dense_fallbacks = 0;  ///< Uses so far that dequantized it first.

  /// The number of zeros in a pruned weight before quantization, which may add more.
  std::optional<int64_t> zeros;

  /// The relative error: the norm of what the last `smash` changed in the values, divided by the
  /// norm of those values.
  std::optional<double> error;

  int64_t elements() const;

  /// The effective bits per element in the file.
  double bits() const;

  /// `zeros` as a fraction of the elements.
  double sparsity() const;
};

/// What the search of `mixed_precision` found, besides its plan.
struct SearchReport {
  struct Point {
    double file_bytes = 0;
    double loss = 0;  ///< The predicted loss, which is the sum of the per-layer losses.
  };

  std::string distance;     ///< The measure of loss: "kl", "error" or "custom".
  std::string sensitivity;  ///< "measured" or "estimated".
  Point chosen;
  std::vector<Point> curve;  ///< The best plans for a range of sizes.
  Utilization utilization;
  std::optional<double> milliseconds;  ///< The measured latency, under a latency budget.
  nlohmann::json quality;              ///< Under `max_drop`: the metric before and after, held out.
};

/// What `distill` achieved on the batches that it held out.
struct RecoveryReport {
  std::string distance;  ///< The measure of distance from the original's outputs: "kl" or "error".
  double before = 0;
  double after = 0;
  int64_t steps = 0;
  int64_t best_step = 0;  ///< The step whose weights were kept; zero if training did not help.
};

/// The multiply-accumulates (MACs) of one call, before and after `structured`.
struct SlimmingReport {
  int64_t macs_before = 0;
  int64_t macs_after = 0;
};

/// How far one of the compressed model's outputs is from the original's.
struct OutputLoss {
  /// The default recipe keeps logits within the first bound, and any other output within the
  /// second.
  static constexpr double kMaxKlDivergence = 0.05;
  static constexpr double kMinSqnr = 20;

  std::string output;  ///< As for `Model::select_output`; empty if the model returns one tensor.
  double sqnr = 0;     ///< In dB. It is infinite for an equal output, and NaN for a broken one.
  std::optional<double> kl_divergence = {};  ///< In nats, if the output is known to be logits.
  bool is_integer = false;  ///< If true, the noise in `sqnr` is the number of values that differ.

  /// The loss divided by the most that the bound allows. On this scale, small losses add up.
  double share_of_bound() const;
};

/// The result of the self-check, in which `smash` compares its outputs with the original's.
struct QualityCheck {
  std::vector<OutputLoss> outputs;
  int64_t samples = 0;
  bool is_held_out = true;  ///< False if there was so little data that it calibrated on them too.

  /// The `OutputLoss::share_of_bound` of the worst output.
  double share_of_bound() const;
  bool is_within_bound() const { return share_of_bound() <= 1; }
};

struct SmashReport {
  std::vector<WeightReport> weights;
  std::vector<std::string> warnings;  ///< About the model as a whole.
  std::optional<Plan> plan = {};      ///< From `mixed_precision`.
  std::optional<SearchReport> search = {};
  std::optional<SlimmingReport> slimming = {};
  std::optional<RecoveryReport> recovery = {};
  std::optional<QualityCheck> quality = {};  ///< If there were data or example inputs.

  /// From `inspect`: how often the optimized executor fuses each run of ops, such as "linear+gelu".
  std::map<std::string, int64_t> fused_ops = {};

  /// Looks up a weight by any of its names.
  const WeightReport& operator[](const std::string& name) const;

  /// These sum over all weights.
  int64_t original_bytes() const;
  int64_t bytes() const;
  int64_t resident_bytes() const;
  int64_t dense_fallbacks() const;
  double bits() const;

  /// The fraction of zeros in the weights that are pruned.
  double sparsity() const;

  /// The formats of the packed weights' codes, such as "q4_0,q8_0", or else of their floats.
  std::string format() const;

  nlohmann::json to_json() const;
};

/// Prints a table and the totals. Weights that differ only in a layer number share a row.
std::ostream& operator<<(std::ostream& out, const SmashReport& report);

/// Describes the worst output's loss and its bound.
std::string loss_text(const QualityCheck& quality);

/// Returns a one-screen summary: the size, the loss, dense fallbacks, and the main remarks.
std::string summary_of(const SmashReport& report);

}  // namespace torchsmash
