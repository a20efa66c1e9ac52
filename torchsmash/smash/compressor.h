// Takes each weight through its pruner and its quantizer, wherever the weights come from.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "torchsmash/algorithms/algorithm.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/smash/config.h"
#include "torchsmash/smash/report.h"

namespace torchsmash {

SmashConfig with_default_algorithm(SmashConfig config);

/// Throws if `values`, of the parameter `name`, hold NaN, or with `must_be_finite` infinity.
void check_values(const std::string& name, const at::Tensor& values, bool must_be_finite);

class Compressor {
 public:
  /// Gets a weight's rows from `first` on, in order. Row 0 may come again, and starts it anew.
  /// Only a piece with all rows has the weight's shape and axes; the others are matrices.
  using Sink = std::function<void(size_t weight, int64_t first, const CompressedWeight& piece)>;

  /// Gives the weights their algorithms. The vectors run in parallel, and must outlive this.
  Compressor(const SmashConfig& config, const std::vector<Layer>& layers,
             const std::vector<WeightRows>& weights);

  bool takes(size_t weight) const {
    return pruners_[weight] != nullptr || quantizers_[weight] != nullptr;
  }

  /// Updates `report`, and returns which weights were compressed; the pieces of others are void.
  /// Throws if none was.
  std::vector<bool> run(SmashReport& report, const Sink& sink, const ProgressCallback& progress);

 private:
  /// An algorithm with all its options, and the weights that it takes.
  struct Job {
    const Algorithm* algorithm = nullptr;
    nlohmann::json options;
    bool has_include = false;  ///< Whether the user named the weights to take.
    std::vector<const WeightRows*> weights;
    std::unique_ptr<Pruner> pruner;
  };

  void add_job(const SmashConfig& config, const SmashConfig::Step& step);
  std::string algorithms_of(size_t index) const;
  bool compress(size_t index, WeightReport& weight, const Sink& sink) const;

  const std::vector<Layer>& layers_;
  const std::vector<WeightRows>& weights_;
  bool strict_;
  std::vector<std::unique_ptr<Job>> jobs_;
  std::vector<Job*> pruners_;  ///< For each weight; null for none.
  std::vector<Job*> quantizers_;
};

}  // namespace torchsmash
