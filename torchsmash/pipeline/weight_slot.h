// Which algorithms each weight goes through.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/config/config.h"
#include "torchsmash/config/report.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

/// A per-weight algorithm with all its options.
struct Job {
  const Algorithm* algorithm = nullptr;
  nlohmann::json given;    ///< The options that the user named.
  nlohmann::json options;  ///< All of them.
  Needs needs = needs_of(*algorithm, options);
  bool has_include = false;
  std::vector<at::Tensor> collected;  ///< For each layer, if it reads a file.
  std::unique_ptr<Pruner> pruner;
};

/// All that the pipeline knows of one weight.
struct WeightSlot {
  size_t index;  ///< Among the model's layers.
  const Layer& layer;
  WeightRows rows;
  WeightReport report;
  std::vector<Job*> jobs = {};  ///< In the order in which they run.
  std::string passed_over =
      {};                      ///< Why an algorithm that was aimed at the weight does not take it.
  bool is_compressed = false;  ///< If not, any pieces that were emitted for it are void.
  bool counts_zeros = false;   ///< Its zeros are part of the model's reported sparsity.

  /// The most that any of its algorithms needs of the data.
  Needs needs() const;

  /// Null if there is none.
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

/// A slot for each layer, with its jobs, which `jobs` owns. `rows` and the report's weights have an
/// item for each layer. Throws if two algorithms of one stage take a weight, or one takes none.
std::vector<WeightSlot> assign(const SmashConfig& config, const std::vector<Layer>& layers,
                               std::vector<WeightRows> rows, const SmashReport& report,
                               std::deque<Job>& jobs);

/// Gives each weight in the config's plan jobs with its own options. A job may be left with none.
void follow_plan(const SmashConfig& config, const std::vector<Layer>& layers,
                 std::vector<WeightSlot>& slots, std::deque<Job>& jobs);

}  // namespace torchsmash
