// Assigns the per-weight algorithms to the weights.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/config/config.h"
#include "torchsmash/config/registry.h"
#include "torchsmash/config/report.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

/// A per-weight algorithm with all its options.
struct Job {
  const Algorithm* algorithm = nullptr;
  nlohmann::json given;  ///< The options that the user named.
  nlohmann::json options = complete_options(*algorithm, given);  ///< All options, with defaults.
  Needs needs = needs_of(*algorithm, options);
  bool has_include = false;
  std::vector<at::Tensor> collected;  ///< Each layer's values, if the algorithm reads a file.
  std::unique_ptr<Pruner> pruner;
};

/// All that the pipeline knows of one weight.
struct WeightSlot {
  size_t index;  ///< The index among the model's layers.
  const Layer& layer;
  WeightRows rows;
  WeightReport report;
  std::vector<Job*> jobs = {};  ///< In the order in which they run.
  /// Why an algorithm that targets the weight does not take it.
  std::string passed_over = {};
  bool is_compressed = false;  ///< If not, any pieces that were emitted for it are void.
  bool counts_zeros = false;   ///< Its zeros are part of the model's reported sparsity.

  /// The most that any of its algorithms needs of the data.
  Needs needs() const;
  bool is_loss_aware() const;

  /// Returns the job at that stage, or null if there is none.
  Job* at(Stage stage) const;

  /// The job that decides how values are stored, which need not be at `Stage::kQuantize`.
  const Job* quantizer() const;
};

/// The layers that both the config's `target_modules` and an algorithm's own choose.
struct Targeted {
  Targeted(const SmashConfig& config, const nlohmann::json& options,
           const std::vector<Layer>& layers);

  std::vector<bool> chosen;
  bool has_include = false;  ///< In either of them.
};

/// Returns a slot for each layer, with its jobs, which `jobs` owns. `rows` and the report's weights
/// have an item for each layer. Throws if two algorithms of one stage take the same weight, or if
/// an algorithm takes none.
std::vector<WeightSlot> assign(const SmashConfig& config, const std::vector<Layer>& layers,
                               std::vector<WeightRows> rows, const SmashReport& report,
                               std::deque<Job>& jobs);

/// Gives each weight in the mixed-precision plan jobs with its own options. This may leave a job
/// without any weight.
void follow_plan(const SmashConfig& config, const std::vector<Layer>& layers,
                 std::vector<WeightSlot>& slots, std::deque<Job>& jobs);

}  // namespace torchsmash
