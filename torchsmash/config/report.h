#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/config/plan.h"
#include "torchsmash/model/role.h"

namespace torchsmash {

/// One parameter or buffer.
struct WeightReport {
  std::string name;
  std::vector<std::string> tied;  ///< Its other names.
  std::vector<int64_t> shape;
  Role role = Role::kOther;

  std::string algorithm;  ///< Such as "magnitude+rtn"; empty if none was applied.
  std::string skipped;    ///< Why none was.
  std::string remark;     ///< A guess or a substitute that was made for it.
  std::string safeguard;  ///< What the default did to keep it from harming the model, and why.

  std::string format;  ///< Such as "q4_0", or "f32" if it is not compressed.
  std::string kernel;  ///< Such as "avx2/int8_w4"; "dense" if each call dequantizes it.

  int64_t original_bytes = 0;
  int64_t bytes = 0;           ///< In the file, with scales and all other parts.
  int64_t resident_bytes = 0;  ///< In memory, in the kernels' layout.

  int64_t fused_calls = 0;      ///< Uses so far that ran on the packed weight.
  int64_t dense_fallbacks = 0;  ///< Uses so far that dequantized it first.

  /// For a pruned weight, its zeros before any rounding, which may add more.
  std::optional<int64_t> zeros;

  /// The norm of what the last `smash` changed in its values, over the norm of those values.
  std::optional<double> error;

  int64_t elements() const;

  /// True bits for each element in the file.
  double bits() const;

  /// The share of `zeros`.
  double sparsity() const;
};

/// What the search of `mixed_precision` found, besides its plan.
struct SearchReport {
  struct Point {
    double file_bytes = 0;
    double loss = 0;  ///< Predicted, as the sum of the layers' own.
  };

  std::string distance;     ///< What a loss is: "kl", "error" or "custom".
  std::string sensitivity;  ///< "measured" or "estimated".
  Point chosen;
  std::vector<Point> curve;  ///< The best plans for a range of sizes.
  Utilization utilization;
  std::optional<double> milliseconds;  ///< Measured, under a latency budget.
  nlohmann::json quality;              ///< Under `max_drop`: the metric before and after, held out.
};

/// What `distill` achieved on the batches that it held out.
struct RecoveryReport {
  std::string distance;  ///< From the original's outputs: "kl" or "error".
  double before = 0;
  double after = 0;
  int64_t steps = 0;
  int64_t best_step = 0;  ///< Whose weights were kept; zero if training did not help.
};

/// The multiply-accumulates of one call, around `structured`.
struct SlimmingReport {
  int64_t macs_before = 0;
  int64_t macs_after = 0;
};

/// How far one of the compressed model's outputs is from the original's.
struct OutputLoss {
  /// The default keeps logits within the first bound, and any other output within the second.
  static constexpr double kMaxKlDivergence = 0.05;
  static constexpr double kMinSqnr = 20;

  std::string output;  ///< As for `Model::select_output`; empty if the model returns one tensor.
  double sqnr = 0;     ///< In dB. It is infinite for an equal output, and NaN for a broken one.
  std::optional<double> kl_divergence = {};  ///< In nats, if the output is known to be logits.
  bool is_integer = false;  ///< Then the noise of `sqnr` is the number of values that differ.

  /// The loss over the most that the bound allows, in which sums of small losses add up.
  double share_of_bound() const;
};

/// What `smash` measured of its own result.
struct QualityCheck {
  std::vector<OutputLoss> outputs;
  int64_t samples = 0;
  bool is_held_out = true;  ///< False if there was so little data that it calibrated on them too.

  /// That of the worst output.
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

  /// By any of its names.
  const WeightReport& operator[](const std::string& name) const;

  /// Sums over all weights.
  int64_t original_bytes() const;
  int64_t bytes() const;
  int64_t resident_bytes() const;
  int64_t dense_fallbacks() const;
  double bits() const;

  /// The share of zeros in the weights that are pruned.
  double sparsity() const;

  /// The formats of the packed weights' codes, such as "q4_0,q8_0", or else of their floats.
  std::string format() const;

  nlohmann::json to_json() const;
};

/// A table, in which weights that differ only in a layer number share a row, and the totals.
std::ostream& operator<<(std::ostream& out, const SmashReport& report);

/// The worst output's loss, beside its bound.
std::string loss_text(const QualityCheck& quality);

/// One screen: the size, the loss, dense fallbacks, and the remarks that matter.
std::string summary_of(const SmashReport& report);

}  // namespace torchsmash
